"""Treatment rules on synthetic trials of 3,000 people: their gain, false claims and coverage.

    python benchmarks/rules.py [--development] [--runs 10] [--policy open] [--only NAME ...]

Each run's rule is judged again on `--redraws` fresh sets of trials, which costs far less than
learning it anew, and gives the coverage a useful precision.
"""

import argparse
import time
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np

from direct_sites import analysed, federation_of
from rule_designs import DEVELOPMENT, HELD_OUT, Design
from trialweave.analyses import rule
from trialweave.analyses.rule.result import OVER_ALL, OVER_NONE
from trialweave.running import read_plan
from trialweave_tables import read_table
from trialweave_tables.coding import covariate_matrix

POPULATION = 40_000


def judged_again(design: Design, seed: Any, arguments: tuple[Any, ...], policy: str) -> Any:
    plan = read_plan(design.plan(seed))
    frames = design.trials(np.random.default_rng(seed))
    federation = federation_of(plan, frames, policy, "rule")
    try:
        next(rule.judge(replace(arguments[0], federation=federation), *arguments[1:]))
    except StopIteration as stop:
        return stop.value.gains(rationed=design.share is not None)


def score(design: Design, runs: int, redraws: int, policy: str) -> str:
    people = design.people(np.random.default_rng(0), POPULATION)
    net = np.asarray(design.benefit(people)) - design.threshold
    covariates = covariate_matrix(
        read_table(people, list(people), name="people"), read_plan(design.plan(0)).covariates
    )
    cap = design.share or 1
    best = np.sort(net)[::-1][: round(cap * POPULATION)].clip(0).sum() / POPULATION
    blanket = cap * max(net.mean(), 0)
    gains, shares, leaves, claims, covered = [], [], [], [], []
    for seed in range(1, runs + 1):
        with patch.object(rule, "judge", wraps=rule.judge) as spy:
            frames = design.trials(np.random.default_rng(seed))
            result = analysed(design.plan(seed), frames, policy)["rule"]
        treated = rule.treats(result, covariates)
        gains.append(gain := np.mean(treated * net))
        shares.append(treated.mean())
        leaves.append(len(result.leaves))
        truths = {OVER_NONE: gain, OVER_ALL: gain - net.mean()}
        seeds = range(1000 * seed, 1000 * seed + redraws)
        again = [judged_again(design, each, spy.call_args.args, policy) for each in seeds]
        for found in result.estimates, *again:
            claims.append(rule.verdict(found, helps=True) == "rule")
            covered += [
                found[k].lower <= v <= found[k].upper for k, v in truths.items() if found[k].se
            ]
    kept = "–"
    if best - blanket > 1e-9:
        beyond = (np.array(gains) - blanket) / (best - blanket)
        kept = f"{np.mean(gains) / best:.0%} | {beyond.mean():.0%} ({beyond.min():.0%})"
    return (
        f"{kept} | {np.mean(shares):.0%} | {np.mean(leaves):.1f} | {np.mean(claims):.1%} | "
        f"{np.mean(covered):.1%} of {len(covered)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--redraws", type=int, default=10)
    parser.add_argument("--policy", default="standard")
    parser.add_argument("--only", nargs="+")
    given = parser.parse_args()
    print("Design | Kept | Beyond all or none (worst) | Treated | Leaves | Claims | Coverage | CPU")
    for name, design in (DEVELOPMENT if given.development else HELD_OUT).items():
        if name in (given.only or [name]):
            start = time.process_time()
            row = score(design, given.runs, given.redraws, given.policy)
            print(f"{name} | {row} | {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
