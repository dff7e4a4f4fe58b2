"""An outcome as one number for each person, which is how the learners and transport take it."""

import math
from typing import TYPE_CHECKING, NamedTuple, Protocol

from trialweave_protocol.regression_models import Measure
from trialweave_protocol.wire import Flags, Floats, Integers

if TYPE_CHECKING:
    from trialweave_protocol.cohorts import CohortDefinition


class Scale(NamedTuple):
    measure: Measure  # the difference between two arms' means
    limits: tuple[float, float] = (-math.inf, math.inf)  # of a person's number
    # How far one person moves a total, where the plan settles that. Otherwise it is two SDs.
    part: float | None = None
    binary: bool = False  # whether the number is 0 or 1
    sign: int = 1  # -1 where an event lowers it
    arbitrary_zero: bool = False  # if so, a ratio of two means would mean nothing

    @property
    def bound(self) -> float:
        """No effect is larger."""
        return self.limits[1] - self.limits[0]

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.bound)

    @property
    def event_free(self) -> float:
        return self.limits[self.sign < 0]


class Levels(NamedTuple):
    """Roughly how that number lies in each arm, by a trial's overview."""

    means: tuple[float, ...]
    sds: tuple[float, ...]


class People(Protocol):
    """What an outcome's class reads of a cohort."""

    @property
    def rows(self) -> "CohortDefinition": ...
    @property
    def outcome(self) -> Floats: ...
    @property
    def event(self) -> Flags: ...
    @property
    def competing(self) -> Flags: ...
    @property
    def arm(self) -> Integers: ...
    @property
    def exposure(self) -> Floats | None: ...
