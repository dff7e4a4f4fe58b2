"""A number of events, in a time at risk that may differ between people."""

from types import MappingProxyType
from typing import TYPE_CHECKING

from trialweave_protocol.outcomes.whole_numbers import WholeNumber

if TYPE_CHECKING:
    from trialweave_protocol.variables import Outcome

MOST_EVENTS = 1_000_000  # of one person


class Count(WholeNumber):
    keys = "exposure", "per"
    measures = MappingProxyType({"log-rate-ratio": "negative-binomial"})
    difference = "rate-difference"
    total_name = "Events"

    def validate(self, outcome: "Outcome") -> None:
        super().validate(outcome)
        if outcome.exposure == outcome.column:
            raise ValueError("exposure is the column of time at risk, and not that of the count")
        if not outcome.exposure and (outcome.per or outcome.unit):
            raise ValueError("per and unit describe the time at risk; add `exposure`, its column")
        if outcome.clip and (outcome.clip[0] != 0 or outcome.clip[1] % 1):
            raise ValueError("a count's clip is 0 and a whole number, such as [0, 20]")
