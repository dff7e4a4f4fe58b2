"""CausalForest against grf: CPU seconds, error and coverage on the same simulated trials.

    python benchmarks/forest_speed.py [--rscript PATH] [--replicates N] [--rows N ...] [--skewed]

Each fits its nuisance forests and the causal forest on one thread, then predicts new rows with
variances: 1,000, or a fifth as many as it learnt from if that is more. Starting up, compiling and
reading files are not timed.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from trialweave.learners import CausalForest
from trialweave_protocol.wire import Floats

SIZES = {500: (5, 2000), 5000: (10, 2000), 50_000: (20, 100)}  # rows: covariates, trees
PROFILES = 1000


def true_effect(covariates: Floats) -> Floats:
    return covariates[:, 0].clip(min=0) + 0.5 * (covariates[:, 1] > 0.5)


def simulate(n: int, width: int, seed: int, skewed: bool = False) -> tuple[Floats, Floats]:
    """Rows of (outcome, treatment, covariates), and profiles. The last two covariates are 0/1."""
    rng = np.random.default_rng(seed)
    covariates = rng.normal(size=(n + max(PROFILES, n // 5), width))
    covariates[:, -2:] = covariates[:, -2:] > 0.5
    if skewed:
        covariates[:, :-2] = np.exp(covariates[:, :-2]) - 1
    x, treatment = covariates[:n], rng.integers(2, size=n)
    outcome = x[:, 0] / 2 + x[:, 2] + (treatment - 0.5) * true_effect(x) + rng.normal(size=n)
    return np.column_stack([outcome, treatment, x]), covariates[n:]


def run_ours(rows: Floats, profiles: Floats, trees: int) -> tuple[float, Floats, Floats]:
    start = time.process_time()
    forest = CausalForest(trees).fit(rows[:, 2:], rows[:, 1], rows[:, 0])
    effect, error = forest.predict(profiles, return_std=True)
    return time.process_time() - start, effect, error


def run_grf(
    rows: Floats, profiles: Floats, trees: int, rscript: str
) -> tuple[float, Floats, Floats]:
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "rows.csv"), rows, delimiter=",")
        np.savetxt(Path(folder, "profiles.csv"), profiles, delimiter=",")
        command = [rscript, str(Path(__file__).with_suffix(".R")), folder, str(trees)]
        seconds = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        effect, variance = np.loadtxt(Path(folder, "grf.csv"), delimiter=",").T
    return seconds, effect, np.sqrt(variance)


def measures(truth: Floats, seconds: float, effect: Floats, error: Floats) -> list[float]:
    return [seconds, np.mean((effect - truth) ** 2), np.mean(np.abs(effect - truth) < 1.96 * error)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rscript", default="Rscript", help="an Rscript that has grf")
    parser.add_argument("--replicates", type=int, default=1)
    parser.add_argument("--rows", type=int, nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--skewed", action="store_true", help="lognormal numbers, not normal")
    options = parser.parse_args()
    if not shutil.which(options.rscript):
        parser.error(f"{options.rscript} not found; install r-grf from conda-forge")
    run_ours(*simulate(100, 5, 0), trees=10)  # compiles or loads the kernels

    print("| Rows | Covariates | Trees | Seconds | grf | Speed-up | MSE | grf | Coverage | grf |")
    print("| ---: " * 10 + "|")
    for n in options.rows:
        width, trees = SIZES[n]
        results = []
        for replicate in range(options.replicates):
            rows, profiles = simulate(n, width, 100 + replicate, options.skewed)
            runs = run_ours(rows, profiles, trees), run_grf(rows, profiles, trees, options.rscript)
            results.append([measures(true_effect(profiles), *run) for run in runs])
        ours, grf = np.mean(results, axis=0)
        print(
            f"| {n:,} | {width} | {trees:,} | {ours[0]:.2f} | {grf[0]:.1f} | {grf[0] / ours[0]:.0f}"
            f" | {ours[1]:.4f} | {grf[1]:.4f} | {ours[2]:.0%} | {grf[2]:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
