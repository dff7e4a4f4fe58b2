"""cd benchmarks && python -m audit {outcomes,counts,dates} [REPLICATES]"""

import sys

import numpy as np

from audit import dating, guessing
from audit.decoding import DECODERS, advantage, evidence
from audit.sites import EVERY_ANALYSIS, plan, sites

POLICIES = "open", "standard"


def outcomes(replicates=3):
    print("| Trials | Reader | Policy | Least squares | Linear programme | Exact search |")
    for sizes, member in (([40] * 3, None), ([100] * 3, None), ([40] * 2, "s0"), ([100] * 2, "s0")):
        for policy in POLICIES:
            scores = []
            for seed in range(replicates if policy == "standard" else 1):
                whole = plan("binary", EVERY_ANALYSIS, seed)
                known = evidence(whole, sites(sizes, seed, target=150), policy, member)
                scores.append([advantage(known, each, 150, seed) for each in DECODERS])
            means = " | ".join(f"{each:.1f}" for each in np.mean(scores, axis=0))
            reader = "a member" if member else "the coordinator"
            print(f"| {len(sizes)} of {sizes[0]} | {reader} | {policy} | {means} |", flush=True)


def counts(replicates=400):
    timed = {
        "means": {"method": "two-stage", "horizon": 300},
        "hazards": {"method": "two-stage"},
        "transport": {"method": "transport", "target": "target", "horizon": 300},
    }
    regressions = {name: EVERY_ANALYSIS[name] for name in ("two-stage", "one-stage")}
    print("| Secret | open | standard |")
    for secret, whole in (
        (guessing.events_in_an_arm, plan("binary", EVERY_ANALYSIS)),
        (guessing.events_in_a_cell, plan("binary", EVERY_ANALYSIS)),
        (guessing.people_with_a_level, plan("binary", EVERY_ANALYSIS)),
        (guessing.day_of_a_lone_death, plan("survival", timed)),
        (guessing.people_at_the_top_level, plan("ordinal", regressions)),
        (guessing.episodes_in_an_arm, plan("count", regressions)),
    ):
        shares = [
            guessing.guessed(secret, whole, sites([100] * 2, target=150), policy, trials)
            for policy, trials in zip(POLICIES, (40, replicates), strict=True)
        ]
        cells = " | ".join(f"{right:.0%} ± {error:.0%}" for right, error in shares)
        print(f"| {secret.__name__.replace('_', ' ')} | {cells} |", flush=True)


def dates(replicates=150):
    print("| Plan | open | standard |")
    for name, whole in dating.PLANS.items():
        shares = [
            guessing.guessed(dating.day_of_a_death, whole, sites([200, 200]), policy, trials)
            for policy, trials in zip(POLICIES, (20, replicates), strict=True)
        ]
        cells = " | ".join(f"{right:.0%} ± {error:.0%}" for right, error in shares)
        print(f"| {name} | {cells} |", flush=True)


{"outcomes": outcomes, "counts": counts, "dates": dates}[sys.argv[1]](*map(int, sys.argv[2:]))
