"""In a small trial, nobody's outcome stands for more people than the trial can support.

An outcome counts through its own weight, and through the model that stands in for those who were
lost. A limit on the weight alone would leave the second, and hide it from the gate.
"""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.pseudo_outcomes.nuisances import PseudoOutcomes
from trialweave_protocol.wire import Flags, Floats, Integers

# The limit is a multiple of the arm's usual weight, by the trial's number of outcomes. It grows so
# fast that only small trials are trimmed.
_OUTCOMES, _MULTIPLES = (16, 32, 48, 96), (1, 2, 4, 16)
_ALWAYS_ALLOWED = 2.0
# Past this chi-squared of the lost people's prognosis, the limit grows with it. Too few people
# are fitted so closely that chance would pass it.
_EVIDENT, _FEWEST_TO_TELL = 10.0, 5
_RIDGE = 1.0  # a prognosis that varies by less than the model's error is not worth matching


class Chain(NamedTuple):
    """What the steps over all visits give."""

    values: Floats
    weights: Floats
    expected: Floats  # by the last visit's model, of those who have the outcome
    influence: Floats  # arms × people: what each outcome counts for in each arm's total of values

    def prognosis(self, outcomes: Floats, among: Flags) -> Floats:
        """Centred, and in units of the model's error."""
        error = np.sqrt(np.nanmean((outcomes - self.expected) ** 2)) or 1.0
        return (self.expected[among] - self.expected[among].mean()) / error


def most_weight(chain: Chain, outcomes: Floats, arm: Integers, one_model: bool) -> Floats:
    """Each person's. Where the lost plainly differ, a bias would be worse than the noise.

    Only one model can show that. Over several visits, a large correction is as often their error.
    """
    seen, most = ~np.isnan(outcomes), np.full(len(arm), _ALWAYS_ALLOWED)
    multiple = float(np.interp(seen.sum(), _OUTCOMES, _MULTIPLES, right=len(arm)))
    for influence, own in zip(chain.influence, arm == np.unique(arm)[:, None], strict=True):
        people = int(np.sum(own & seen))
        usual = int(own.sum()) / max(people, 1)
        most[own] = max(usual * multiple, _ALWAYS_ALLOWED)
        if one_model and people >= _FEWEST_TO_TELL:
            correction = influence[own & seen] @ chain.prognosis(outcomes, own & seen)
            most[own] *= max(correction**2 / max(people * usual * (usual - 1), 1) / _EVIDENT, 1)
    return most


def trimmed(chain: Chain, outcomes: Floats, arm: Integers, most: Floats) -> PseudoOutcomes:
    """A person's weight is then the most that they count for, by themselves or in an arm."""
    seen, arms = ~np.isnan(outcomes), arm == np.unique(arm)[:, None]
    kept, values = chain.influence.copy(), chain.values.copy()
    for own in (own & seen for own in arms if (own & seen).any()):
        prognosis = chain.prognosis(outcomes, own)
        kept[:, own] = [_within(each, most[own][0], prognosis) for each in kept[:, own]]
    for own, change in zip(arms, (kept - chain.influence) @ np.nan_to_num(outcomes), strict=True):
        # It was the values of the lost that rested too much on a few people.
        among = own & ~seen if (own & ~seen).any() else own
        values[among] += change / np.count_nonzero(among)
    return PseudoOutcomes(values, np.maximum(np.abs(chain.weights), np.abs(kept).max(axis=0)))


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
    left = np.sum(counts - kept)
    room = most - np.sign(left) * kept + 1e-9
    return kept + left * room / room.sum()
