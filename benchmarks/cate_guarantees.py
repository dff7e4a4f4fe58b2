"""The hierarchical learner's false alarms, harm to an odd site, and prediction intervals.

    python benchmarks/cate_guarantees.py [--replicates 60]

Every replicate is a whole analysis under the standard policy.
"""

import argparse
import tomllib

import numpy as np

import trialweave
from designs import Design, logistic, normal_covariates, normal_noise, plan_text, trial_rows

COVARIATES = normal_covariates(3)


def null_design(sizes, baseline, noise, treated_share=0.5) -> Design:
    return Design(sizes, COVARIATES, baseline, lambda x, k: 0.1 + 0 * x.x1, noise, treated_share)


NULLS = {
    "normal noise": null_design([200] * 3, lambda x, k: x.x1 + x.x2.abs(), normal_noise(1)),
    "long tails, 1:3 allocation": null_design(
        [200] * 3, lambda x, k: x.x1 * x.x2, lambda rng, n: rng.standard_t(3, n), 0.25
    ),
    "binary": null_design([200] * 3, lambda x, k: 0.2 + 0.6 * logistic(1.5 * x.x1), None),
    "five sites of 60": null_design([60] * 5, lambda x, k: k + x.x1, normal_noise(1)),
    "two sites": null_design([300, 200], lambda x, k: np.sin(x.x1), normal_noise(1)),
}
# The first site's effect, where the other four have x1 + |x2|.
ODD_EFFECTS = {
    "opposite": lambda x: -x.x1 - x.x2.abs(),
    "unrelated": lambda x: 1.2 * (x.x3 > 0),
    "none": lambda x: 0 * x.x1,
}


def analyse(design: Design, sites, **options):
    plan = tomllib.loads(plan_text(design, COVARIATES(np.random.default_rng(0), 1, 0)))
    plan["analyses"]["effects"] |= {"diagnostics": False, **options}
    return trialweave.run(plan, local={f"s{k}": rows for k, rows in enumerate(sites)})


def draw(design: Design, rng):
    return [trial_rows(design, rng, site) for site in range(len(design.sizes))]


def false_alarms(replicates: int, rng) -> None:
    print("| No heterogeneity | Moderation test | Between-trial test |\n| --- | --- | --- |")
    rates = []
    for name, design in NULLS.items():
        runs = (analyse(design, draw(design, rng)) for _ in range(replicates))
        tests = [run.analyses["effects"].heterogeneity for run in runs]
        alarms = [(test.p <= 0.05, test.between_trials_p <= 0.05) for test in tests]
        rates.append(np.mean(alarms, axis=0))
        print(f"| {name} | {rates[-1][0]:.1%} | {rates[-1][1]:.1%} |", flush=True)
    print("| **all** | {:.1%} | {:.1%} |".format(*np.mean(rates, axis=0)))


def harm(replicates: int, rng) -> None:
    print('\n| Odd site | MSE | ÷ this learner alone | ÷ `aggregation = "none"` |')
    print("| --- " * 4 + "|")
    for name, odd in ODD_EFFECTS.items():
        design = Design(
            [400] * 5,
            COVARIATES,
            lambda x, k: x.x1 + x.x3,
            lambda x, k, odd=odd: x.x1 + x.x2.abs() if k else odd(x),
            normal_noise(1),
        )
        errors = []
        for _ in range(replicates):
            sites, profiles = draw(design, rng), COVARIATES(rng, 500, 0).assign(site="s0")
            runs = [analyse(design, sites), analyse(design, sites[:1])]
            runs.append(analyse(design, sites[:1], aggregation="none"))
            found = [run.predict(profiles, analysis="effects").cate for run in runs]
            errors.append([np.mean((each - odd(profiles)) ** 2) for each in found])
        ours, alone, local = np.mean(errors, axis=0)
        print(f"| {name} | {ours:.3f} | {ours / alone:.2f} | {ours / local:.2f} |", flush=True)


def new_settings(replicates: int, rng) -> None:
    print("\n| Trials | Prediction intervals' coverage |\n| --- | --- |")
    for count in (3, 8):
        covered = []
        for _ in range(replicates):
            shift, slope = rng.normal(0, 0.5, count + 50), rng.normal(0.5, 0.25, count + 50)
            design = Design(
                [300] * count,
                COVARIATES,
                lambda x, k: x.x1 + x.x3,
                lambda x, k, shift=shift, slope=slope: shift[k] + slope[k] * x.x1,
                normal_noise(1),
            )
            results = analyse(design, draw(design, rng))
            found = results.predict(COVARIATES(rng, 200, 0), analysis="effects")
            truths = (design.effect(found, k) for k in range(count, len(shift)))
            covered += [truth.between(found.lower, found.upper).mean() for truth in truths]
        print(f"| {count} | {np.mean(covered):.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=60, help="of each null design")
    replicates = parser.parse_args().replicates
    harm(max(replicates // 6, 1), np.random.default_rng(1))
    new_settings(max(replicates // 5, 1), np.random.default_rng(2))
    print()
    false_alarms(replicates, np.random.default_rng(3))
