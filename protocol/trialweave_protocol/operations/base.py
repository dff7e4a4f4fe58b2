"""The two kinds of request: fixed, in which the coordinator has no choice, and steered."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from pydantic import Field, NonNegativeInt

from trialweave_protocol.bases import Factor
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.wire import Array, Floats, Wire

if TYPE_CHECKING:
    from trialweave_protocol.permits import Permit

MOST_TRIALS = 2000
MOST_SUMMED = 500_000  # figures in one sum

Answer = TypeVar("Answer", bound=Wire)


class BlurredEstimates(Wire):
    """The covariance includes the noise."""

    values: Array
    covariance: Array


class BlurredMeans(Wire):
    """None where too few people have a value."""

    means: tuple[float | None, ...]
    sds: tuple[float | None, ...]


class Sum(Wire):
    """A trial's noisy sum, or a site's share of a masked one, which by itself is uniform noise."""

    values: tuple[float, ...] = ()
    masked: str = ""


class Request(Wire, Generic[Answer]):
    operation: ClassVar[str]
    answer: ClassVar[type[Wire]]
    discloses: ClassVar[str]  # for the steward, in plain words
    briefly: ClassVar[str] = ""  # the same in a line
    one_arm_answers: ClassVar[bool] = False  # in the clear, which only `open` allows
    # Whether it reads all who were randomised. A fixed request then gets their pseudo-outcomes.
    of_everyone: ClassVar[bool] = False

    rows: CohortDefinition
    masked: bool = False  # the route of a sum: from each trial in the clear, or one total for all
    step: NonNegativeInt = 0  # among its permit's calls, each of which is answered once


class FixedRequest(Request[Answer], Generic[Answer]):
    """Every field is set by the approved plan, or is worked out from members' signed answers.

    The function of the operation's name in `trialweave_numerics.derivations` gives the `derived`
    fields. The coordinator calls it to write the request, and the site again to check it.
    """

    derived: ClassVar[tuple[str, ...]] = ()
    follows: ClassVar[tuple[str, ...]] = ()  # the operations whose answers that function reads
    whole_site: ClassVar[bool] = False  # whether a trial's answer reads its site's other trials too
    portion: ClassVar[float] = 1.0  # of its analysis's room for figures about the outcome

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        """The most figures in an answer that are not about the outcome."""
        return 0

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        """The most that are, beyond the overall row. A steward is shown their total."""
        return room

    def names(self, factor: Factor) -> bool:
        """Whether a factor is public here, so that a term in the answer may have it."""
        return False


class TotalRequest(FixedRequest[Sum]):
    """A fixed sum. Its noise follows from the request, so a site with no rows can add its share."""

    answer = Sum

    @cached_property
    def planned(self) -> str:
        """A digest of what the plan sets, which all the steps of an iteration share."""
        return self.digest(exclude={"step", *self.derived})

    def parts(self) -> Floats:
        """For each figure, how far one person moves it. This is the noise's standard deviation."""
        raise NotImplementedError

    def units(self) -> Floats | float:
        """What each figure has been divided by, where that changes from step to step."""
        return 1.0

    def residual_part(self) -> float:
        """One person's part in what the covariates leave of a measurement, where that is known."""
        return math.inf

    def about_outcome(self) -> int:
        """How many of the figures are linear in people's outcomes, as scores and totals are."""
        raise NotImplementedError

    @classmethod
    def picked_out(cls, permit: "Permit") -> int:
        """How many such figures are at times or levels that the plan picks.

        Other sites' people need not hide those, so a steward is shown them with the clear ones.
        """
        return 0

    def figure_names(self) -> list[str] | None:
        """What each figure is of, where its place in the sum does not say. They key its noise."""
        return None


class SteeredRequest(Request[Sum]):
    """A sum over people of vectors that the coordinator has shaped: differentially private."""

    answer = Sum

    length: float = Field(gt=1e-100, lt=1e100)  # C: no person moves the sum by more
    share: float = Field(ge=1e-6, le=1)  # of the analysis's μ²

    @property
    def width(self) -> int:
        """The number of figures in the sum."""
        raise NotImplementedError
