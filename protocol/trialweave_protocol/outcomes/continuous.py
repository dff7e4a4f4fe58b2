"""A measurement."""

from types import MappingProxyType
from typing import get_args

import numpy as np

from trialweave_protocol.missing import MissingOutcomes
from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.wire import Flags, Floats


def person_part(values: Floats) -> float:
    """How far one person moves a sum of these numbers: two standard deviations, as a rule.

    Where most people share a value, such as a cost of zero, it is a typical step away from that
    value. It is never zero, or a figure without noise would show that everyone is alike.
    """
    if not len(values):
        return 1.0
    middle = np.median(values)
    distances = np.abs(values - middle)
    if not distances.any():
        return float(max(abs(middle), 1.0))
    return float(max(2 * values.std(), np.median(distances[distances > 0])))


class Continuous(OutcomeKind):
    has_events = False
    measures = MappingProxyType({"mean-difference": "linear"})
    difference = "mean-difference"
    total_name = "Mean"
    handlings = get_args(MissingOutcomes)

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return outcome

    def person_part(self, summands: Floats) -> float:
        return person_part(summands)
