"""What every type of outcome supplies."""

from abc import ABC, abstractmethod
from typing import ClassVar

from trialweave_protocol.wire import Flags, Floats


class OutcomeKind(ABC):
    has_events: ClassVar[bool]  # whether an arm is summed up by a count, and not by a mean

    @abstractmethod
    def summand(self, outcome: Floats, event: Flags) -> Floats:
        """What each person adds to their arm's total."""

    @abstractmethod
    def person_part(self, summands: Floats) -> float:
        """How far one person moves that total."""
