"""The CPU time that the baseline table and integrity checks add to a run, without start-up.

python benchmarks/checks_cost.py PLAN SITES
"""

import os
import sys
from unittest.mock import patch

import trialweave


def seconds(plan: str, sites: str) -> float:
    start = sum(os.times()[:4])
    trialweave.run(plan, local=sites)
    return sum(os.times()[:4]) - start


def main(plan: str, sites: str) -> None:
    checked, unchecked = [], []
    for _ in range(4):
        checked.append(seconds(plan, sites))
        with patch("trialweave_protocol.plan.checks_of", return_value=()):
            unchecked.append(seconds(plan, sites))
    print(f"{min(unchecked):.2f} s without the checks, and {min(checked):.2f} s with them")


if __name__ == "__main__":
    main(*sys.argv[1:])
