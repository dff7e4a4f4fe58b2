"""The hierarchical learner's false alarms, harm to an odd site, and prediction intervals.

    python benchmarks/cate_guarantees.py [harm] [new-settings] [false-alarms] [--replicates 100]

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


def usual_effect(x):
    return x.x1 + x.x2.abs()


def odd_design(odd, size: int = 400, binary: bool = False) -> Design:
    """The first site has the `odd` effect, and four sites of 400 the usual one."""

    def effect(x, k):
        value = odd(x) if k == 0 else usual_effect(x)
        return 0.4 * np.tanh(value / 2) if binary else value

    if binary:
        return Design(
            [size, *[400] * 4], COVARIATES, lambda x, k: 0.3 + 0.4 * logistic(x.x3), effect, None
        )
    return Design([size, *[400] * 4], COVARIATES, lambda x, k: x.x1 + x.x3, effect, normal_noise(1))


ODD_SITES = {
    "reversed sign": odd_design(lambda x: -usual_effect(x)),
    "unrelated step": odd_design(lambda x: 1.2 * (x.x3 > 0)),
    "unrelated line": odd_design(lambda x: 0.5 * x.x3),
    "no effect": odd_design(lambda x: 0 * x.x1),
    "constant effect": odd_design(lambda x: 0.5 + 0 * x.x1),
    "half the effect": odd_design(lambda x: usual_effect(x) / 2),
    "one more moderator": odd_design(lambda x: usual_effect(x) + 0.6 * x.x3),
    "reversed, 100 people": odd_design(lambda x: -usual_effect(x), size=100),
    "unrelated, 2,000 people": odd_design(lambda x: 1.2 * (x.x3 > 0), size=2000),
    "reversed, binary": odd_design(lambda x: -usual_effect(x), binary=True),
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
    print('| Odd site | Its MSE | ÷ `aggregation = "none"` | Standard error | The others\' MSE |')
    print("| --- " * 5 + "|")
    for name, design in ODD_SITES.items():
        errors = []
        for _ in range(replicates):
            sites, profiles = draw(design, rng), COVARIATES(rng, 500, 0)
            together, alone = analyse(design, sites), analyse(design, sites[:1], aggregation="none")
            runs = [(together, 0), (alone, 0), (together, 1)]
            errors.append([squared_error(design, *run, profiles) for run in runs])
        ours, local, others = np.transpose(errors)
        ratio = ours.mean() / local.mean()
        spread = (ours - ratio * local).std() / local.mean() / np.sqrt(max(replicates - 1, 1))
        print(
            f"| {name} | {ours.mean():.2g} | {ratio:.2f} | {spread:.2f} | {others.mean():.2g} |",
            flush=True,
        )


def squared_error(design: Design, results, site: int, profiles) -> float:
    found = results.predict(profiles.assign(site=f"s{site}"), analysis="effects")
    return np.mean((found.cate - design.effect(profiles, site)) ** 2)


def new_settings(replicates: int, rng) -> None:
    print("| Trials | Prediction intervals' coverage |\n| --- | --- |")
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


# Each with its share of the replicates.
PARTS = {
    "harm": (harm, 0.1),
    "new-settings": (new_settings, 0.1),
    "false-alarms": (false_alarms, 1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--replicates", type=int, default=100, help="of each null design")
    arguments = parser.parse_args()
    for seed, (name, (part, share)) in enumerate(PARTS.items(), 1):
        if name in arguments.parts or not arguments.parts:
            part(max(round(share * arguments.replicates), 1), np.random.default_rng(seed))
            print()
