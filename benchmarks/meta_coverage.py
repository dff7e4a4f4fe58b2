"""Coverage of the default meta-analysis intervals, and bias of the small trials' one-round pool.

    python benchmarks/meta_coverage.py intervals|pool [REPLICATES]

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


def intervals(replicates):
    """Trials of 100 to 400. The effect and the interaction vary by about 0.5 or 2 of their SEs."""
    print("outcome method trials: overall, treatment, treatment:x (low; high heterogeneity)")
    for kind, method, count in product(OUTCOMES, ("two-stage", "one-stage"), (3, 5, 20)):
        plan, figures = plan_for(kind, method=method, moderators="x"), []
        rows, se = plan.analyses["only"].rows(plan), {"binary": 0.28}.get(kind, 0.15)
        truths = {"overall": 0.3, "treatment": 0.3, "treatment:x": 0.0}
        runs = replicates // (1 if kind == "continuous" else 2) // (2 if count == 20 else 1)
        for spread in (0.5 * se, 2 * se):
            random, covered = np.random.default_rng([count, round(100 * spread)]), []
            for _ in range(runs):
                cohorts = {
                    f"t{trial}": simulate(
                        rows, random, random.integers(100, 401), *random.normal([0.3, 0], spread)
                    )
                    for trial in range(count)
                }
                found = analyse(plan, cohorts, random).estimates
                covered.append([found[k].lower < v < found[k].upper for k, v in truths.items()])
            figures.append(" ".join(f"{100 * each:.1f}" for each in np.mean(covered, axis=0)))
        print(f"{kind} {method} {count}: {'; '.join(figures)} ({runs} runs)", flush=True)


def pool(replicates):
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
        for _ in range(replicates):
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
    {"intervals": intervals, "pool": pool}[sys.argv[1]](int((sys.argv[2:] or [400])[0]))
