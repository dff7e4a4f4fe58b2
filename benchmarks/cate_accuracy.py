"""The default CATE analysis against peers that see all rows pooled, under the standard policy.

    python benchmarks/cate_accuracy.py [GROUP | DESIGN ...] [--seeds N] [--open]

The groups are drawn, uneven, main and real.
Each design is run on the seeds for which peers.csv has the peers' errors (peers.R makes them).
The ratio is our mean squared error over that of the design's best peer. With --open, the same
under the open policy stands beside it. All but the main designs need TRIALWEAVE_DATA.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import trialweave
from designs import DESIGNS, trial_rows, write
from drawn_designs import DRAWN
from real_designs import REAL

GROUPS = {"main": DESIGNS, "real": REAL}


def score(build, seed: int, policy: str) -> tuple[float, float]:
    """The mean squared error, and the coverage of the 95% intervals."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(build, seed, folder)
        with (folder / "plan.toml").open("a") as plan:
            plan.write("diagnostics = false\n")
        results = trialweave.run(folder / "plan.toml", local=folder / "sites", policy=policy)
        found = results.predict(pd.read_csv(folder / "profiles.csv"), analysis="effects")
    covered = found.truth.between(found.lower, found.upper)
    return np.mean((found.cate - found.truth) ** 2), covered.mean()


def drawn(draw, peers: pd.DataFrame, policies: list[str], most: int | None) -> None:
    """Each seed is another design, so they are summed up by kind."""
    errors, found = peers.pivot_table("mse", "seed", "peer")[:most], []
    for seed, theirs in errors.iterrows():
        rng = np.random.default_rng(seed)
        people = trial_rows(draw(rng), rng, 0)
        kinds = {"All": True, "Binary outcome": people.y.nunique() == 2}
        kinds |= {"Measured outcome": not kinds["Binary outcome"]}
        kinds |= {"50 covariates or more": people.shape[1] - 2 >= 50}
        for policy in policies:
            error, coverage = score(draw, seed, policy)
            ratios = {"best": error / theirs.min(), **(error / theirs)}
            found += [
                {"kind": kind, "policy": policy, "coverage": coverage, **ratios}
                for kind in filter(kinds.get, kinds)
            ]
    columns = (
        "Drawn designs",
        "Number",
        "Policy",
        "Ratio",
        "Worst",
        "Above 1.1",
        "To BART",
        "To grf",
    )
    print(f"\n| {' | '.join(columns)} | Coverage | Least | Below 88% |\n{'| --- ' * 11}|")
    for (kind, policy), own in pd.DataFrame(found).groupby(["kind", "policy"], sort=False):
        best, bart, grf = np.exp(np.log(own[["best", "bart", "grf"]]).mean())
        print(
            f"| {kind} | {len(own)} | `{policy}` | {best:.2f} | {own.best.max():.2f} "
            f"| {(own.best > 1.1).sum()} | {bart:.2f} | {grf:.2f} | {own.coverage.mean():.1%} "
            f"| {own.coverage.min():.1%} | {(own.coverage < 0.88).sum()} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", help="names of designs or groups; by default all")
    parser.add_argument("--seeds", type=int, help="at most so many of each design")
    parser.add_argument("--open", action="store_true", help="also run with no noise")
    arguments = parser.parse_args()
    wanted, policies = set(arguments.designs), ["standard", "open"][: 1 + arguments.open]
    peers = pd.read_csv(Path(__file__).with_name("peers.csv"))
    for name, draw in DRAWN.items():
        if not wanted or name in wanted:
            drawn(draw, peers[peers.design == name], policies, arguments.seeds)
    for group, designs in GROUPS.items():
        names = [name for name in designs if not wanted or wanted & {name, group}]
        if not names:
            continue
        columns = "".join(f" Ratio, `{policy}` | Coverage |" for policy in policies)
        print(f"\n| {group} design | Best peer | Its MSE |{columns}")
        print("| --- " * (3 + 2 * len(policies)) + "|")
        found = []
        for name in names:
            seeds = peers[peers.design == name].seed.unique()[: arguments.seeds]
            theirs = (
                peers[(peers.design == name) & peers.seed.isin(seeds)].groupby("peer").mse.mean()
            )
            scores = np.mean(
                [[score(designs[name], s, p) for p in policies] for s in seeds], axis=0
            )
            found.append(scores / [theirs.min(), 1])
            print(
                f"| {name} | {theirs.idxmin()} | {theirs.min():.2g} |{cells(found[-1])}", flush=True
            )
        ratios, coverages = np.transpose(found)
        means = zip(np.exp(np.log(ratios).mean(axis=1)), coverages.mean(axis=1), strict=True)
        print(f"| **mean** | | |{cells(means)}")


def cells(scores) -> str:
    return "".join(f" {ratio:.2f} | {coverage:.1%} |" for ratio, coverage in scores)


if __name__ == "__main__":
    main()
