"""Bias and coverage of default meta-analyses under `standard`, on synthetic trials.

    python benchmarks/meta_coverage.py RUNS [DESIGN,... [METHOD,...]]

The operations, the gate's blurring and the analyses are the real ones. Keys, masks and ledgers are
left out for speed, and a masked total gets all sites' noise at once.
"""

import sys
from dataclasses import replace
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scipy.stats import lognorm

from trialweave.analyses.federation import Answers, Federation, Summed
from trialweave.analyses.meta import one_stage, two_stage
from trialweave.running import read_plan
from trialweave_numerics.derivations import derive
from trialweave_protocol.messages import Statement, Trial
from trialweave_protocol.noise import total_noise
from trialweave_protocol.operations.standing import Standing
from trialweave_protocol.policies import POLICIES
from trialweave_protocol.roster import Roster
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations import computation
from trialweave_site.release.admission import Admitted
from trialweave_site.release.answers import trial_total
from trialweave_site.release.blur import Blur
from trialweave_site.release.draws import Draws
from trialweave_site.release.exit import Exit
from trialweave_site.release.overview import overview
from trialweave_site.release.sums import SumDraws, with_noise

OUTCOMES = {
    "continuous": {},
    "binary": {"event": 1, "no_event": 0},
    "survival": {"status": "status", "event": 1, "no_event": 0},
    "ordinal": {"levels": list(range(7))},
    "count": {"exposure": "years"},
}


class Design(NamedTuple):
    outcome: str
    sizes: tuple[tuple[int, int, int], ...]  # so many trials, each of from and to so many people
    effect: float
    spread: float  # of the trials' true effects
    baseline: float = 0.0
    moderated: bool = False  # with a prognostic covariate, which in truth does not moderate
    overdispersion: float = 0.7  # of counts
    slope: float = 0.5  # of that covariate
    skew: float = 0.0  # the SD of its logarithm, if it is log-normal


ORDINARY, FIVES, MIXED = ((12, 100, 400),), ((40, 5, 5),), ((4, 60, 200), (24, 4, 8))
DESIGNS = {
    "numbers": Design("continuous", ORDINARY, 0.3, 0.15, moderated=True),
    "events": Design("binary", ORDINARY, 0.5, 0.3, moderated=True),
    "times": Design("survival", ORDINARY, 0.3, 0.2),
    "alike": Design("binary", ORDINARY, 0.5, 0),
    "rare": Design("binary", ((12, 200, 600),), -0.7, 0.3, -4),
    "rare-alike": Design("binary", ((12, 200, 600),), -0.7, 0, -4),
    "rare-times": Design("survival", ((12, 200, 600),), -0.7, 0.3, -4),
    "huge": Design("binary", ((10, 300, 800),), 5, 0.3, -4.2),
    "fives": Design("continuous", FIVES, 0.5, 0.4, moderated=True),
    "fives-events": Design("binary", FIVES, 0.8, 0.3),
    "fives-times": Design("survival", FIVES, 0.5, 0.3),
    "strong": Design("binary", ((20, 16, 16),), 1, 0.3, moderated=True, slope=1.5),
    "mixed": Design("binary", MIXED, 0.5, 0.4, moderated=True),
    "one-levels": Design("ordinal", ((1, 100, 100),), 0.8, 0),
    "levels": Design("ordinal", ((8, 80, 300),), 0.5, 0.4),
    "fives-levels": Design("ordinal", FIVES, 0.8, 0.3),
    "one-counts": Design("count", ((1, 100, 100),), -0.5, 0, 0.5),
    "one-poisson": Design("count", ((1, 100, 100),), -0.5, 0, 0.5, overdispersion=0),
    "counts": Design("count", ((8, 80, 300),), -0.3, 0.3),
    "fives-counts": Design("count", FIVES, -0.5, 0.2, 1),
}
THRESHOLDS = [-2.5, -1.3, -0.4, 0.4, 1.3, 2.2]


def plan_for(design, **options):
    return read_plan(
        {
            "treatment": {"column": "arm", "treated": 1, "control": 0},
            "outcome": {"column": "y", "type": design.outcome, **OUTCOMES[design.outcome]},
            "covariates": {"x": {"type": "number", "center": 0}},
            "analyses": {"only": {"moderators": ["x"] * design.moderated, **options}},
        }
    )


def simulate(design, rows, random, n):
    arm = (random.permutation(n) + random.integers(2)) % 2
    x = random.normal(random.normal(0, 0.3), 1, n)
    if design.skew:
        x = np.exp(design.skew * x) / lognorm.std(design.skew)
    effect, slope = random.normal([design.effect, 0], [design.spread, design.spread / 2])
    linear = design.baseline + random.normal(0, 0.3) + arm * effect
    linear = linear + design.moderated * x * (design.slope + arm * slope)
    latent, exposure = linear + random.logistic(size=n), None
    event = latent > 0
    outcome = event * 1.0 if design.outcome == "binary" else linear + random.normal(size=n)
    if design.outcome == "ordinal":
        outcome = 1.0 * np.searchsorted(THRESHOLDS, latent)
        event = outcome > 0
    if design.outcome == "count":
        exposure, alpha = np.minimum(random.uniform(0.05, 3, n), 1), design.overdispersion
        frailty = random.gamma(1 / alpha, alpha, n) if alpha else 1
        outcome = 1.0 * random.poisson(exposure * frailty * np.exp(linear.clip(max=15)))
        event = outcome > 0
    if design.outcome == "survival":
        time, censored = random.exponential(np.exp(-linear)), random.uniform(0, 2, n)
        outcome, event = np.minimum(time, censored), time < censored
    people, blank, covariates = np.arange(n), np.zeros(n), x[:, None][:, : len(rows.covariates)]
    columns = people, arm, outcome, covariates, event, people, 0 * people, blank, blank
    return Cohort(
        rows, *columns, competing=blank > 0, exposure=exposure, lost=(0, 0), incomplete=(0, 0)
    )


class Shortcut(Federation):
    """It answers its own requests."""

    def __init__(self, plan, cohorts, random, policy):
        self.policy, self.blurs, self.totals = POLICIES[policy], {}, {}
        self.secret = Draws(random.bytes(32))
        statements, blank = [], dict.fromkeys(["contract", "operation", "request"], "")
        for name, cohort in cohorts.items():
            cohort = replace(cohort, trial=name, room=self.policy.room(len(cohort)))
            self.blurs[name] = Blur(cohort, Draws(random.bytes(32)), "")
            sizes = {cohort.rows.digest(): overview(Exit(self.blurs[name], self.policy), "", ())[0]}
            text = Standing(policy=policy, members=(), trials=1, cohorts=sizes).to_bytes().decode()
            trial = Trial(site=name)
            statements.append(Statement(**blank, trial=trial, answer=text))
        contract = plan.contract().model_copy(update={"policy": policy})
        super().__init__(Roster(contract, statements), "only")

    def answers(self, kind, permit=None, step=0):
        return self.given

    def total(self, permit, step=0):
        return self.totals[permit.operation, step]

    def ask(self, kind, permit=None, step=0):
        yield from ()
        request, self.given = derive(self, self.permit(kind)), {}
        for name in self.roster.answering(self.permit(kind)):
            blur = self.blurs[name]
            returned = computation(kind.operation)(request, blur.cohort)
            self.given[name] = Exit(blur, self.policy, request, blur.cohort.room).answer(returned)
        return Answers(self.given, {})

    def add_up(self, kind, permit=None, step=0):
        yield from ()
        permit = self.permit(kind)
        request = derive(self, permit, step)
        admitted = Admitted(request, permit, self.roster)
        total = sum(
            trial_total(admitted, blur.cohort, blur, self.policy, self.secret.about(name))
            for name, blur in self.blurs.items()
            if len(blur.cohort)
        )
        noise = total_noise(request, permit, self.roster)
        if self.policy.guarded:
            draws = SumDraws(self.secret.about("epoch"), self.secret.about("totals"))
            total = with_noise(total, noise, request, draws)
        self.totals[kind.operation, step] = total
        return Summed(total, noise)


# Predictions' risk differences and leaving each trial out take half the time, and are not measured.
@patch("trialweave_protocol.layout.has_differences", lambda rows: False)
@patch("trialweave.analyses.meta.pooling._MOST_LEFT_OUT", 0)
def analyse(plan, cohorts, random, policy):
    options = plan.analyses["only"]
    federation = Shortcut(plan, cohorts, random, policy)
    try:
        method = one_stage if options.method == "one-stage" else two_stage
        next(method.analyse(options, plan, federation))
    except StopIteration as stop:
        return stop.value


def errors(design, runs, policy="standard", seed=0, **options):
    """By key and run: the estimate's error, its standard error, and whether its interval covers."""
    plan, random = plan_for(design, **options), np.random.default_rng(seed)
    rows = plan.analyses["only"].rows(plan)
    truths = (
        {"overall": design.effect} | {"treatment:x": 0.0}
        if design.moderated
        else {"overall": design.effect}
    )
    found = {key: [] for key in truths}
    for _ in range(runs):
        sizes = [
            n for count, *ends in design.sizes for n in random.integers(*ends, count, endpoint=True)
        ]
        cohorts = {f"t{i}": simulate(design, rows, random, n) for i, n in enumerate(sizes)}
        estimates = analyse(plan, cohorts, random, policy).estimates
        for key, truth in truths.items():
            each = estimates[key]
            found[key].append([each.estimate - truth, each.se, each.lower < truth < each.upper])
    return {key: np.transpose(each) for key, each in found.items()}


def main(runs, designs="", methods="two-stage,one-stage", policy="standard", seed=0):
    print("| Design | Method | Key | Bias | SD | Mean SE | Coverage |\n" + "| --- " * 7 + "|")
    for name, method in product(designs.split(",") if designs else DESIGNS, methods.split(",")):
        found = errors(DESIGNS[name], int(runs), policy, int(seed), method=method)
        for key, (error, se, covers) in found.items():
            figures = f"{error.mean():+.3f} | {error.std():.3f} | {se.mean():.3f}"
            print(
                f"| {name} | {method} | {key} | {figures} | {100 * covers.mean():.1f} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
