"""Coverage of the default meta-analysis intervals, and bias of the small trials' one-round pool.

    python benchmarks/meta_coverage.py pool RUNS
    python benchmarks/meta_coverage.py intervals RUNS [OUTCOME,... [TRIALS,...]]

The sites' operations and the analyses are the real ones. Keys and ledgers are left out for speed.
"""

import sys
from itertools import product

import numpy as np

from trialweave.analyses import method_module
from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.local_models import solve_pool
from trialweave.running import read_plan
from trialweave_protocol.messages import Statement, Trial
from trialweave_protocol.operations.regress import Score
from trialweave_protocol.operations.standing import Standing, Withheld
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations import computation
from trialweave_site.operations.context import Context
from trialweave_site.release.policy import tightest

OUTCOMES = {
    "continuous": {},
    "binary": {"event": 1, "no_event": 0},
    "survival": {"status": "status", "event": 1, "no_event": 0},
}


def plan_for(kind, **options):
    return read_plan(
        {
            "treatment": {"column": "arm", "treated": 1, "control": 0},
            "outcome": {"column": "y", "type": kind, **OUTCOMES[kind]},
            "covariates": {"x": {"type": "number", "center": 0}},
            "analyses": {"only": options},
        }
    )


def simulate(rows, random, n, effect, slope=0.0, baseline=0.0, share=0.5, prognostic=0.5):
    arm = (random.permutation(n) < share * n) * 1.0
    x = random.normal(random.normal(0, 0.3), 1, n)
    linear = baseline + random.normal(0, 0.3) + prognostic * x + arm * (effect + slope * x)
    event = linear + random.logistic(size=n) > 0
    outcome = event * 1.0 if rows.binary else linear + random.normal(size=n)
    if rows.survival:
        time, censored = random.exponential(np.exp(-linear)), random.uniform(0, 2, n)
        outcome, event = np.minimum(time, censored), time < censored
    covariates = x[:, None][:, : len(rows.covariates)]
    return Cohort(rows, np.arange(n), arm, outcome, covariates, event, np.arange(n), (n, n))


def context_of(cohort, random, anchoring=False, policy="open"):
    return Context(cohort, tightest(policy), lambda _: random, {}, anchoring=anchoring)


def statement(name, answer):
    text = answer.to_bytes().decode()
    return Statement(contract="", trial=Trial(site=name), operation="", request="", answer=text)


def analyse(plan, cohorts, random):
    options, alone = plan.analyses["only"], Standing(policy="open", role="alone")
    federation = Federation(plan.contract(), [statement(name, alone) for name in cohorts])
    contexts = {name: context_of(cohort, random) for name, cohort in cohorts.items()}
    steps, replies = method_module(options.method).analyse(options, plan, federation), None
    try:
        while True:
            replies = [
                statement(name, computation(request.operation)(request, contexts[name]))
                for name, request in steps.send(replies)
            ]
    except StopIteration as stop:
        return stop.value


def coverage(plan, count, spread, runs):
    """By key, over `count` trials of 100 to 400 whose effects and interactions vary by `spread`."""
    rows, truths = plan.analyses["only"].rows(plan), {"overall": 0.3, "treatment": 0.3}
    truths |= {f"treatment:{name}": 0.0 for name in rows.moderators}
    random, covered = np.random.default_rng([count, round(100 * spread)]), []
    for _ in range(runs):
        cohorts = {
            f"t{trial}": simulate(
                rows, random, random.integers(100, 401), *random.normal([0.3, 0], spread)
            )
            for trial in range(count)
        }
        found = analyse(plan, cohorts, random).estimates
        covered.append(
            [found[key].lower < truth < found[key].upper for key, truth in truths.items()]
        )
    return dict(zip(truths, np.mean(covered, axis=0), strict=True))


def intervals(runs, kinds="continuous,binary,survival", counts="3,5,20"):
    print("outcome method trials: overall, treatment, treatment:x (low; high heterogeneity)")
    methods, counts = ("two-stage", "one-stage"), list(map(int, counts.split(",")))
    for kind, method, count in product(kinds.split(","), methods, counts):
        plan, se = plan_for(kind, method=method, moderators="x"), {"binary": 0.28}.get(kind, 0.15)
        shares = (coverage(plan, count, spread, runs).values() for spread in (0.5 * se, 2 * se))
        figures = "; ".join(" ".join(f"{100 * share:.1f}" for share in each) for each in shares)
        print(f"{kind} {method} {count}: {figures} ({runs} runs)", flush=True)


def pool(runs):
    """Thirty members of 10 to 40 people, and an anchor of 60."""
    print("outcome, log ratio, controls' log odds, treated share, adjusted: bias, SD, coverage")
    settings = [
        *product(["binary"], (0, 0.75, 1.5), (-0.7, -3), [0.5], [False]),
        *product(["binary"], (0, 1.5), [-3], [0.75], [False]),
        *product(["binary"], (0.75, 1.5), [-0.7], [0.5], [True]),
        ("binary", 1.5, -3, 0.5, True),
        ("survival", 0.75, -1, 0.5, True),
    ]
    for kind, effect, baseline, share, adjusted in settings:
        plan = plan_for(kind, method="two-stage", adjust=["x"] * adjusted)
        rows, random = plan.analyses["only"].rows(plan), np.random.default_rng(1)
        request, errors = Score.model_construct(rows=rows), []
        for _ in range(runs):
            sums = 0
            for position, n in enumerate([60, *random.integers(10, 41, 30)]):
                cohort = simulate(rows, random, n, effect, 0, baseline, share, 0.5 * adjusted)
                context = context_of(cohort, random, position == 0, "standard")
                sums += computation("score")(request, context).values
            fit = solve_pool(sums, rows, Withheld(), robust=True).overall
            errors.append([fit.coefficients[0] - effect, np.sqrt(fit.covariance[0, 0])])
        error, se = np.transpose(errors)
        figures = (
            f"{error.mean():+.3f} {error.std():.3f} {100 * np.mean(abs(error) < 1.96 * se):.1f}"
        )
        print(f"{kind} {effect} {baseline} {share} {adjusted}: {figures}", flush=True)


if __name__ == "__main__":
    {"intervals": intervals, "pool": pool}[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
