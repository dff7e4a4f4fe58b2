"""The default fusion estimator against the trial alone, through the whole product under `standard`.

    python benchmarks/fusion_accuracy.py [--designs NAME...] [--replicates 20] [--size 1]

The trial alone is whichever of three learners has the least mean squared error on the design: the
default `cate`, the local `auto` learner, and least squares with all interactions.
"""

import argparse

import numpy as np

import trialweave
from fusion_designs import DESIGNS, HELD_OUT, KINDS, fusion

TRIAL, REGISTRY, PROFILES = 300, 8000, 2000
CATE = {"method": "cate", "diagnostics": False}
ALONE = {
    "cate": CATE,
    "auto": CATE | {"aggregation": "none"},
    "linear": CATE | {"aggregation": "none", "learner": "linear"},
}


def replicate(design, seed, size, estimator):
    """Each trial-only learner's error, and for each kind of confounding the fusion's scores."""
    random = np.random.default_rng(seed)
    trial, x = design.sample(TRIAL, random), design.covariates(PROFILES, random, trial=True)
    profiles, truth = design.frame(x, random).assign(site="trial"), design.truth(x)
    average = design.truth(design.covariates(200_000, random, trial=True)).mean()
    alone = trialweave.run(design.plan(**ALONE), local={"trial": trial}, key="benchmark")
    errors = [np.mean((alone.predict(profiles, name).cate - truth) ** 2) for name in ALONE]
    scores = []
    for kind in KINDS:
        sites = {"trial": trial, "registry": design.sample(REGISTRY, random, kind, size)}
        results = trialweave.run(design.plan(fused=fusion(estimator)), local=sites, key="benchmark")
        found, result = results.predict(profiles), results.analyses["fused"]
        overall = result.estimates["overall"]
        covered = (found.lower <= truth) & (truth <= found.upper)
        scores.append(
            [
                np.mean((found.cate - truth) ** 2),
                covered.mean() if result.intervals else np.nan,
                overall.lower <= average <= overall.upper,
                result.confounding.p < 0.05,
                result.borrowed,
            ]
        )
    return errors, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", nargs="+", default=list(HELD_OUT), choices=list(DESIGNS))
    parser.add_argument("--replicates", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--size", type=float, default=1.0, help="a multiple of each design's bias")
    parser.add_argument("--estimator", default="auto")
    given = parser.parse_args()
    print("| Design | Trial alone | Bias | MSE ratio | CATE coverage | Overall coverage ", end="")
    print("| Test rejects | Borrowed |\n" + "| --- " * 8 + "|")
    for name in given.designs:
        seeds = range(given.seed, given.seed + given.replicates)
        runs = [replicate(DESIGNS[name], seed, given.size, given.estimator) for seed in seeds]
        errors, scores = (np.mean(each, axis=0) for each in zip(*runs, strict=True))
        best = f"{errors.min():.2g} ({list(ALONE)[errors.argmin()]})"
        for kind, (error, *shares) in zip(KINDS, scores, strict=True):
            cells = [name, best, kind, f"{error / errors.min():.2f}", *(f"{s:.0%}" for s in shares)]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
