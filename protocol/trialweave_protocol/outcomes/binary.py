"""An event that happened or did not."""

from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.wire import Flags, Floats


class Binary(OutcomeKind):
    has_events = True

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return outcome

    def person_part(self, summands: Floats) -> float:
        return 1.0
