"""In a small trial, nobody's outcome stands for more people than the trial can support.

An outcome counts through its own weight, and through the model that stands in for those who were
lost. A limit on the weight alone would leave the second, and hide it from the gate.
"""

import numpy as np

from trialweave_protocol.wire import Flags, Floats, Integers

# The limit is the arm's usual weight for each so many people with an outcome, or 2 if that is more.
_PEOPLE_PER_WEIGHT, _ALWAYS_ALLOWED = 16, 2.0
_RIDGE = 1.0  # a prognosis that varies by less than the model's error is not worth matching


def most_weight(arm: Integers, seen: Flags) -> Floats:
    usual = np.bincount(arm)[arm] / np.bincount(arm, seen)[arm].clip(1)
    return np.maximum(usual * max(np.count_nonzero(seen) / _PEOPLE_PER_WEIGHT, 1), _ALWAYS_ALLOWED)


def trimmed(
    values: Floats,
    outcomes: Floats,
    expected: Floats,
    arm: Integers,
    influence: Floats,
    most: Floats,
) -> tuple[Floats, Floats]:
    """The pseudo-outcomes, and the most that each person's outcome then counts for in any arm.

    `influence` is arms × people: what each outcome counts for in each arm's total of `values`.
    `expected` is what the model makes of each of the `outcomes`, which are NaN for the lost.
    """
    seen, arms = ~np.isnan(outcomes), arm == np.unique(arm)[:, None]
    kept, values = influence.copy(), values.copy()
    for own in (own & seen for own in arms if (own & seen).any()):
        error = np.sqrt(np.mean((outcomes - expected)[seen] ** 2)) or 1.0
        prognosis = (expected[own] - expected[own].mean()) / error
        kept[:, own] = [_within(each, most[own][0], prognosis) for each in influence[:, own]]
    for own, change in zip(arms, (kept - influence) @ np.nan_to_num(outcomes), strict=True):
        # It was the values of the lost that rested too much on a few people.
        among = own & ~seen if (own & ~seen).any() else own
        values[among] += change / np.count_nonzero(among)
    return values, np.abs(kept).max(axis=0)


def _within(counts: Floats, most: float, prognosis: Floats) -> Floats:
    """With the same total. The excess goes to people of like prognosis, as far as there are any."""
    held = np.zeros(len(counts), dtype=bool)
    kept = counts
    while (over := ~held & (np.abs(kept) > most)).any():
        held |= over
        kept = kept.clip(-most, most)
        if held.all():
            break
        free = np.array([np.ones(len(counts)), prognosis]) * ~held
        lacking = np.sum(counts - kept), (counts - kept) @ prognosis
        kept = kept + np.linalg.solve(free @ free.T + np.diag([0, _RIDGE]), lacking) @ free
    # Where everyone is at a limit, those at the far one make up the total.
    lacking = np.sum(counts - kept)
    room = most - np.sign(lacking) * kept + 1e-9
    return kept + lacking * room / room.sum()
