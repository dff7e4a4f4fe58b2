"""Time `trialweave run` on a trial of 300 and a synthetic registry of 500,000, from CSV files.

python benchmarks/fusion_speed.py [--design curved] [--estimator auto] [--rows 500000]
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tomli_w

from fusion_designs import DESIGNS, fusion


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--design", default="curved", choices=list(DESIGNS))
    parser.add_argument("--estimator", default="auto")
    parser.add_argument("--rows", type=int, default=500_000)
    given = parser.parse_args()
    design, random = DESIGNS[given.design], np.random.default_rng(0)
    with TemporaryDirectory() as name:
        folder = Path(name)
        for site, rows, kind in (("trial", 300, None), ("registry", given.rows, "constant")):
            design.sample(rows, random, kind).round(4).to_csv(folder / f"{site}.csv", index=False)
        (folder / "plan.toml").write_text(tomli_w.dumps(design.plan(f=fusion(given.estimator))))
        command = [Path(sys.executable).with_name("trialweave"), "run", "plan.toml"]
        start = time.perf_counter()
        subprocess.run(
            [*command, "--local", ".", "--out", "out"], cwd=folder, check=True, capture_output=True
        )
        clock, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        rounds = json.loads((folder / "out" / "results.json").read_text())["rounds"]
    print(
        f"{rounds} rounds, {clock:.1f} s by the clock, {usage.ru_utime + usage.ru_stime:.1f} s of "
        f"CPU, {usage.ru_maxrss / 2**20:.1f} GB at most"
    )


if __name__ == "__main__":
    main()
