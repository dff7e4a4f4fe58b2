"""A measurement."""

import math
from types import MappingProxyType
from typing import TYPE_CHECKING, get_args

import numpy as np

from trialweave_protocol.missing import MissingOutcomes
from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.outcomes.stand_ins import Columns, Synthetic
from trialweave_protocol.wire import Flags, Floats, Integers

if TYPE_CHECKING:
    from trialweave_protocol.variables import Outcome


def person_part(values: Floats) -> float:
    """How far one person moves a sum of these numbers: two standard deviations, as a rule.

    Where most people share a value, such as a cost of zero, it is a typical step away from that
    value. It is never zero, or a figure without noise would show that everyone is alike.
    """
    if not len(values):
        return 1.0
    n, mean = len(values), values.sum() / len(values)
    centred = values - mean
    usual = 2 * math.sqrt(np.square(centred, out=centred).sum() / n)
    # With the median within 0.4 SDs of the mean, at most 29% are 2 SDs from it (Chebyshev).
    sides = np.count_nonzero(values < mean - usual / 5), np.count_nonzero(values > mean + usual / 5)
    if max(sides) < n / 2 and sum(sides) > 0.6 * n:
        return usual
    middle = median(values)
    if not (apart := np.count_nonzero(values != middle)):
        return max(abs(middle), 1.0)
    distances = np.abs(np.subtract(values, middle, out=centred), out=centred)
    if 2 * np.count_nonzero(distances > usual) < apart:
        return usual
    return max(usual, median(distances[distances > 0]))


def median(values: Floats) -> float:
    """Of numbers that are all there. NumPy's own takes five times as long, to look for NaN."""
    half = len(values) // 2
    parted = np.partition(values, half)
    return float(parted[half] if len(values) % 2 else (parted[:half].max() + parted[half]) / 2)


class Continuous(OutcomeKind):
    has_events, has_one_scale = False, True
    measures = MappingProxyType({"mean-difference": "linear"})
    difference = "mean-difference"
    handlings = get_args(MissingOutcomes)

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return outcome

    def person_part(self, summands: Floats) -> float:
        return person_part(summands)

    def arm_parts(self, summands: Floats, arm: Integers, arms: int) -> Floats:
        """A large effect is no part of one person's. Medians keep a value that most share."""
        owns = (summands[arm == each] for each in range(arms))
        middles = np.array([median(own) if len(own) else 0 for own in owns])
        return np.full(arms, person_part(summands - middles[arm] + middles[0]))

    def stand_ins(self, outcome: "Outcome", people: Synthetic) -> Columns:
        scores = (people.signal + people.random.normal(size=len(people.signal))) / 1.3
        return {outcome.column: people.with_losses(people.measured(outcome.column, scores))}
