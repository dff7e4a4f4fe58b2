"""Every fusion estimator on two published designs, through the whole product under `standard`.

    python benchmarks/fusion_estimators.py [--replicates 20]

Each cell has the CATE's mean squared error among the trial's people and, where the estimator has
intervals, their coverage.
"""

import argparse
from dataclasses import replace
from typing import get_args

import numpy as np

import trialweave
from fusion_designs import DESIGNS, fusion, wu_yang, yang_zeng_wang
from trialweave_protocol.plan.fusion import Estimator


def quadratic(random):
    return {"trial": wu_yang(300, random, True), "registry": wu_yang(8000, random, False)}


# The sites, their true effect, and the covariates in which the bias is linear.
SCENARIOS = {
    "Elastic, no bias": (lambda random: yang_zeng_wang(random, 0), "x0 + x1", []),
    "Elastic, hidden confounder": (lambda random: yang_zeng_wang(random, 1.5), "x0 + x1", []),
    "Wu and Yang, bias x": (quadratic, "1 + 2 * x0 + 0.75 * x0 ** 2", ["x0"]),
}


def replicate(scenario, seed):
    make, formula, biased = SCENARIOS[scenario]
    sites = make(np.random.default_rng(seed))
    analyses = {name: fusion(name) for name in get_args(Estimator)}
    analyses["confounding-function"]["bias_varies_with"] = biased
    analyses["trial alone"] = {"method": "cate", "diagnostics": False}
    design = replace(DESIGNS["linear"], width=sites["trial"].shape[1] - 2)
    results = trialweave.run(design.plan(**analyses), local=sites, key="benchmark")
    profiles, truth = sites["trial"].assign(site="trial"), sites["trial"].eval(formula)
    scores = {}
    for name in analyses:
        found = results.predict(profiles, name)
        covered = ((found.lower <= truth) & (truth <= found.upper)).where(found.se.notna())
        scores[name] = np.mean((found.cate - truth) ** 2), covered.astype(float).mean()
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=20)
    seeds = range(parser.parse_args().replicates)
    runs = [[replicate(scenario, seed) for seed in seeds] for scenario in SCENARIOS]
    print("| Estimator |", " | ".join(SCENARIOS), "|\n" + "| --- " * (1 + len(SCENARIOS)) + "|")
    for name in runs[0][0]:
        means = [np.mean([each[name] for each in scenario], axis=0) for scenario in runs]
        cells = [
            f"{error:.3f}" + f" ({share:.0%})" * (share >= 0)
            for error, share in np.array(means).tolist()
        ]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
