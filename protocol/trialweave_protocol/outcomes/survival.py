"""The time to an event, which may be censored."""

from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.wire import Flags, Floats


class Survival(OutcomeKind):
    has_events = True

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return event * 1.0

    def person_part(self, summands: Floats) -> float:
        return 1.0
