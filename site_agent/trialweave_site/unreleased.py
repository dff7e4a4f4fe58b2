"""The statistics that an operation may return. None can be sent: only the gate turns them into
wire data, and it adds the noise as it does so.

A fixed operation returns one, or a dictionary or list of them in the shape of its answer. To decide
something on blurred figures, such as whether a level is too rare, it yields one and is sent it back
blurred. The same statistic always gets the same noise, so that costs no second look.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from numpy.typing import ArrayLike

from trialweave_protocol.bases import Basis
from trialweave_protocol.wire import Flags, Floats


@dataclass(frozen=True)
class Counts:
    """Numbers of people. They leave as a tuple of integers, which may be negative.

    Each name says what is counted, as in "SEX[M] arm 1". A name that is used wherever the same
    thing is counted gives it the same noise.
    """

    names: Sequence[str]
    counts: ArrayLike
    of_outcome: bool = False
    part: float = 1.0  # what one person adds, where people are weighted


@dataclass(frozen=True)
class Means:
    """Each column's mean and standard deviation, as `BlurredMeans`. Names are as for `Counts`."""

    names: Sequence[str]
    # A row per person in the cohort, NaN where missing. Or a function that gives them, so that an
    # answer's many columns need not be held at once.
    columns: Floats | Callable[[], Floats]
    among: Flags | None = None  # by default everyone
    of_outcome: bool = False


class Fit(NamedTuple):
    values: Floats
    covariance: Floats  # from sampling alone
    influence: Floats  # people × values: their change per unit of each person's outcome


@dataclass(frozen=True)
class Estimates:
    """They leave as `BlurredEstimates`.

    The gate secretly shifts every person's outcome, so that each combination of `directions` moves
    by about one person's part, and releases the `refit` to the shifted outcomes.
    """

    directions: Floats  # people × any: the sums of outcomes on which the estimates rest
    refit: Callable[[Floats], Fit]
    # One person's part in the outcome, by default as its type has it. Of a figure that is not
    # about the outcome, `influence` holds people's own contributions, and the part is 1.
    part: float | None = None
    of_outcome: bool = True
    covariance_shifts: bool = False  # whether the refit's covariance too sees only shifted outcomes
    visit: str | None = None  # of a repeated outcome, if they are not about the chosen one

    @classmethod
    def linear(cls, fit: Fit, part: float | None = None, of_outcome: bool = True) -> Self:
        def refit(shift: Floats) -> Fit:
            return fit._replace(values=fit.values + shift @ fit.influence)

        return cls(fit.influence, refit, part, of_outcome)


@dataclass(frozen=True)
class SmallModel:
    """It leaves as a `PortableModel`, if the request names every factor of its basis."""

    basis: Basis
    coefficients: Estimates
    approximation_variance: float = 0.0


@dataclass(frozen=True)
class Shifted:
    """Yielded before a search for a model's terms, and never returned.

    The gate sends back a secret number for each person to add to their outcome, as large as it
    would add for so many `figures`. The terms chosen are then no exact function of the outcomes.
    """

    figures: int
    part: float | None = None  # as for `Estimates`
    of_outcome: bool = True


@dataclass(frozen=True)
class Total:
    """A trial's figures for a `TotalRequest`, which sets their noise."""

    values: Floats
    # Places of a figure and of its variance, to which the gate adds that of any further noise.
    variances: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Contributions:
    """For a `SteeredRequest`: a vector for each person, which depends on no other person's row.

    The gate adds them up within any cluster, applies `then`, and shortens each to the request's
    length. With `outer`, each first becomes the lower triangle of its product with itself.
    """

    vectors: Floats
    then: Callable[[Floats], Floats] | None = None  # row by row
    outer: bool = False


Statistic = Counts | Means | Estimates | SmallModel
Unreleased = Statistic | Mapping[str, "Unreleased"] | Sequence["Unreleased"] | None
Deciding = Generator[Statistic | Shifted, Any, Unreleased | Total]
