"""The default CATE analysis against peers that see all rows pooled, under the standard policy.

    python benchmarks/cate_accuracy.py [DESIGN ...]

Each design is run on the seeds for which peers.csv has the peers' errors (peers.R makes them).
The ratio is our mean squared error over that of the design's best peer.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import trialweave
from designs import DESIGNS, write
from further_designs import DEVELOPMENT
from held_out_designs import HELD_OUT

GROUPS = {"main": DESIGNS, "development": DEVELOPMENT, "held-out": HELD_OUT}


def score(build, seed: int) -> tuple[float, float, float]:
    """The mean squared error, the coverage of the 95% intervals, and the run's CPU seconds."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(build, seed, folder)
        start = time.process_time()
        results = trialweave.run(folder / "plan.toml", local=folder / "sites", policy="standard")
        seconds = time.process_time() - start
        found = results.predict(pd.read_csv(folder / "profiles.csv"), analysis="effects")
    covered = found.truth.between(found.lower, found.upper)
    return np.mean((found.cate - found.truth) ** 2), covered.mean(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", help="names of designs or groups; by default all")
    wanted = set(parser.parse_args().designs)
    peers = pd.read_csv(Path(__file__).with_name("peers.csv"))
    for group, designs in GROUPS.items():
        names = [name for name in designs if not wanted or wanted & {name, group}]
        if not names:
            continue
        print(f"\n| {group} design | MSE | Best peer | Ratio | Coverage | CPU s | Peer's CPU s |")
        print("| --- " * 7 + "|")
        ratios, coverages = [], []
        for name in names:
            theirs = peers[peers.design == name]
            means = theirs.groupby("peer")[["mse", "cpu_seconds"]].mean()
            best = means.loc[means.mse.idxmin()]
            scores = [score(designs[name], seed) for seed in theirs.seed.unique()]
            error, coverage, seconds = np.mean(scores, axis=0)
            ratios.append(error / best.mse)
            coverages.append(coverage)
            print(
                f"| {name} | {error:.2g} | {best.name} | {ratios[-1]:.2f} | {coverage:.1%} "
                f"| {seconds:.1f} | {best.cpu_seconds:.0f} |",
                flush=True,
            )
        mean_ratio = np.exp(np.mean(np.log(ratios)))
        print(f"| **mean** | | | {mean_ratio:.2f} | {np.mean(coverages):.1%} | | |")


if __name__ == "__main__":
    main()
