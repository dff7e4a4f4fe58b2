"""The time to an event, which may be censored."""

from types import MappingProxyType

from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.regression_models import AT_A_HORIZON
from trialweave_protocol.wire import Flags, Floats


class Survival(OutcomeKind):
    has_events = has_follow_up = True
    measures = MappingProxyType(
        {"log-hazard-ratio": "cox", **dict.fromkeys(AT_A_HORIZON, "linear")}
    )
    difference = "restricted-mean-difference"
    total_name = "Events"

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return event.astype(float)

    def person_part(self, summands: Floats) -> float:
        return 1.0
