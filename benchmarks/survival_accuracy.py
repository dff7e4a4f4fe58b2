"""The default CATE of a survival outcome, beside grf's causal survival forest on pooled rows.

    python benchmarks/survival_accuracy.py [DESIGN ...] [--seeds N] [--open] [--rscript RSCRIPT]

grf's errors and times are read from survival_peer.csv. With --rscript, any that it lacks are
measured and added. Our time is the whole run's, with every site's gate.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import trialweave
from survival_designs import DEVELOPMENT, HELD_OUT, drawn

PEER = Path(__file__).with_name("survival_peer.csv")


def ours(plan, sites, profiles, policy: str) -> tuple[float, float, float]:
    """The mean squared error, the coverage of the 95% intervals, and CPU seconds."""
    start = time.process_time()
    results = trialweave.run(plan, local=sites, policy=policy, key="benchmark")
    found = results.predict(profiles, analysis="effects")
    seconds, covered = time.process_time() - start, found.truth.between(found.lower, found.upper)
    return np.mean((found.cate - found.truth) ** 2), covered.mean(), seconds


def forest(rscript: str, plan, sites, profiles) -> str:
    options, script = plan["analyses"]["effects"], PEER.with_suffix(".R")
    with tempfile.TemporaryDirectory() as folder:
        rows = pd.concat(frame.assign(site=name) for name, frame in sites.items())
        rows.to_csv(Path(folder, "rows.csv"), index=False)
        profiles.to_csv(Path(folder, "profiles.csv"), index=False)
        command = [rscript, script, folder, str(options["horizon"]), options["measure"]]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", help="by default the held-out ones")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--open", dest="policy", action="store_const", const="open", default="standard"
    )
    parser.add_argument("--rscript", help="of an R that has grf")
    arguments, designs = parser.parse_args(), DEVELOPMENT | HELD_OUT
    trialweave.run(drawn(DEVELOPMENT["plain"], 0)[0], local=drawn(DEVELOPMENT["plain"], 0)[1])
    print("| Design | grf's MSE | Ours ÷ grf's | Coverage | CPU s | grf's |\n" + "| --- " * 6 + "|")
    table = []
    for name in arguments.designs or HELD_OUT:
        scores = []
        for seed in range(1, arguments.seeds + 1):
            data = drawn(designs[name], seed)
            if arguments.rscript and (name, seed) not in pd.read_csv(PEER, index_col=[0, 1]).index:
                line = f"{name},{seed},{forest(arguments.rscript, *data)}"
                PEER.write_text(PEER.read_text() + line)
            peer = pd.read_csv(PEER, index_col=[0, 1]).reindex([(name, seed)])
            scores.append([*ours(*data, arguments.policy), *peer.to_numpy()[0]])
        error, coverage, seconds, theirs, their_seconds = np.mean(scores, axis=0)
        table.append([error / theirs, coverage, seconds, their_seconds])
        print(f"| {name} | {theirs:.2g} |{cells(*table[-1])}", flush=True)
    ratios, *others = np.transpose(table)
    print(f"| **mean** | |{cells(np.exp(np.log(ratios).mean()), *np.mean(others, axis=1))}")


def cells(ratio: float, coverage: float, seconds: float, their_seconds: float) -> str:
    return f" {ratio:.2f} | {coverage:.1%} | {seconds:.1f} | {their_seconds:.1f} |"


if __name__ == "__main__":
    main()
