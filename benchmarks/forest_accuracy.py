"""CausalForest against grf: error and coverage on the same simulated trials.

    python benchmarks/forest_accuracy.py [--rscript PATH] [--replicates N] [--rows N ...]

Each fits its nuisance forests and the causal forest, then predicts 1,000 new rows with variances.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from trialweave.learners import CausalForest
from trialweave_protocol.wire import Floats

SIZES = {500: (5, 2000), 5000: (10, 2000), 50_000: (20, 100)}  # rows: covariates, trees
PROFILES = 1000


def true_effect(covariates: Floats) -> Floats:
    return covariates[:, 0].clip(min=0) + 0.5 * (covariates[:, 1] > 0.5)


def simulate(n: int, width: int, seed: int) -> tuple[Floats, Floats]:
    """Rows of (outcome, treatment, covariates), and profiles. The last two covariates are 0/1."""
    rng = np.random.default_rng(seed)
    covariates = rng.normal(size=(n + PROFILES, width))
    covariates[:, -2:] = covariates[:, -2:] > 0.5
    x, treatment = covariates[:n], rng.integers(2, size=n)
    outcome = x[:, 0] / 2 + x[:, 2] + (treatment - 0.5) * true_effect(x) + rng.normal(size=n)
    return np.column_stack([outcome, treatment, x]), covariates[n:]


def run_ours(rows: Floats, profiles: Floats, trees: int) -> tuple[Floats, Floats]:
    forest = CausalForest(trees).fit(rows[:, 2:], rows[:, 1], rows[:, 0])
    return forest.predict(profiles, return_std=True)


def run_grf(rows: Floats, profiles: Floats, trees: int, rscript: str) -> tuple[Floats, Floats]:
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "rows.csv"), rows, delimiter=",")
        np.savetxt(Path(folder, "profiles.csv"), profiles, delimiter=",")
        command = [rscript, str(Path(__file__).with_suffix(".R")), folder, str(trees)]
        subprocess.run(command, check=True)
        effect, variance = np.loadtxt(Path(folder, "grf.csv"), delimiter=",").T
    return effect, np.sqrt(variance)


def measures(truth: Floats, effect: Floats, error: Floats) -> list[float]:
    return [np.mean((effect - truth) ** 2), np.mean(np.abs(effect - truth) < 1.96 * error)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rscript", default="Rscript", help="an Rscript that has grf")
    parser.add_argument("--replicates", type=int, default=1)
    parser.add_argument("--rows", type=int, nargs="+", choices=list(SIZES), default=list(SIZES))
    options = parser.parse_args()
    if not shutil.which(options.rscript):
        parser.error(f"{options.rscript} not found; install r-grf from conda-forge")

    print("| Rows | Covariates | Trees | MSE | grf | Coverage | grf |")
    print("| ---: " * 7 + "|")
    for n in options.rows:
        width, trees = SIZES[n]
        results = []
        for replicate in range(options.replicates):
            rows, profiles = simulate(n, width, 100 + replicate)
            runs = run_ours(rows, profiles, trees), run_grf(rows, profiles, trees, options.rscript)
            results.append([measures(true_effect(profiles), *run) for run in runs])
        ours, grf = np.mean(results, axis=0)
        print(
            f"| {n:,} | {width} | {trees:,}"
            f" | {ours[0]:.4f} | {grf[0]:.4f} | {ours[1]:.0%} | {grf[1]:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
