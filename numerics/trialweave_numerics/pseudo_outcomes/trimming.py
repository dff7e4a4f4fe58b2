"""In a small trial, nobody's outcome stands for more people than the trial can support.

An outcome counts through its own weight, and through the model that stands in for those who were
lost. A limit on the weight alone would leave the second, and hide it from the gate.
"""

import numpy as np

from trialweave_protocol.wire import Flags, Floats, Integers

# The limit is the arm's usual weight for each so many people with an outcome, or 2 if that is more.
_PEOPLE_PER_WEIGHT, _ALWAYS_ALLOWED = 16, 2.0
_PASSES = 20


def most_weight(arm: Integers, seen: Flags) -> Floats:
    usual = np.bincount(arm)[arm] / np.bincount(arm, seen)[arm].clip(1)
    return np.maximum(usual * max(np.count_nonzero(seen) / _PEOPLE_PER_WEIGHT, 1), _ALWAYS_ALLOWED)


def trimmed(
    values: Floats, outcomes: Floats, arm: Integers, influence: Floats, most: Floats
) -> tuple[Floats, Floats]:
    """The pseudo-outcomes, and the most that each person's outcome then counts for in any arm.

    `influence` is arms × people: what each outcome counts for in each arm's total of `values`.
    """
    seen, arms = ~np.isnan(outcomes), arm == np.unique(arm)[:, None]
    kept, values = influence.copy(), values.copy()
    for own in (own & seen for own in arms if (own & seen).any()):
        for _ in range(_PASSES):
            # What passes the limit is shared among the arm's other outcomes.
            held = kept[:, own].clip(-most[own], most[own])
            free = np.abs(held) < most[own]
            free |= ~free.any(axis=1, keepdims=True)
            excess = np.sum(kept[:, own] - held, axis=1) / free.sum(axis=1)
            kept[:, own] = held + free * excess[:, None]
            if not excess.any():
                break
    for own, change in zip(arms, (kept - influence) @ np.nan_to_num(outcomes), strict=True):
        # It was the values of the lost that rested too much on a few people.
        among = own & ~seen if (own & ~seen).any() else own
        values[among] += change / np.count_nonzero(among)
    return values, np.abs(kept).max(axis=0)
