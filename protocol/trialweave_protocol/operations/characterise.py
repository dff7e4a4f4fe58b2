"""A rough description of a trial's people, for baseline tables and integrity checks."""

from typing import NamedTuple

from trialweave_protocol.operations.base import MaskedRequest, Request
from trialweave_protocol.operations.regress import FAMILY
from trialweave_protocol.suspicions import Suspicions
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Wire

EVENT = "event"


class Item(NamedTuple):
    """A line of a baseline table: a number, a level of a category, or the outcome's event."""

    variable: str
    level: str | None = None
    outcome: bool = False

    @property
    def key(self) -> str:
        return self.variable if self.level is None else f"{self.variable}[{self.level}]"


def items_of(rows: Rows) -> list[Item]:
    items = []
    for name, covariate in rows.covariates.items():
        items += [Item(name, level) for level in covariate.level_names] or [Item(name)]
    if rows.outcome and not rows.binary:
        items.append(Item(rows.outcome.column, outcome=True))
    if rows.outcome and rows.outcome.type != "continuous":
        items.append(Item(rows.outcome.status or rows.outcome.column, EVENT, outcome=True))
    return items


class Moments(Wire):
    mean: float
    sd: float | None = None  # a share has none


class ArmFigures(Wire):
    """By item's key. Every figure carries secret noise and is rounded, n included."""

    n: int
    moments: dict[str, Moments] = {}
    missing: dict[str, float] = {}  # shares, by variable


class Spread(Wire):
    """The typical distance from the median, leaving out people at it or in a heap."""

    distance: float
    people: int  # in effect, and to a power of two

    @property
    def variance(self) -> float:
        """Of its logarithm, by sampling."""
        return 2 / self.people

    @property
    def weight(self) -> float:
        """Allowing also for the third or so by which trials' true spreads differ."""
        return 1 / (self.variance + 0.1)


class Correlation(Wire):
    estimate: float
    se: float  # of sampling and of the noise, to one digit


class Characteristics(Wire):
    arms: tuple[ArmFigures, ...]  # control and treated, or a target's people
    spreads: dict[str, Spread] = {}
    correlations: dict[str, Correlation] = {}  # of covariates' items with the outcome
    suspicions: Suspicions = Suspicions()
    blur: float = 0  # the standard deviation of the noise and rounding, in people
    mark: str | None = None  # equal at two trials with the same rows


class Characterise(Request[Characteristics]):
    operation = "characterise"
    answer = Characteristics
    discloses = (
        "For the baseline table and the integrity checks, rounded and with secret noise of a few "
        "people: each arm's size, means, standard deviations and shares, the outcome's included; "
        "each number's typical spread; each covariate's correlation with the outcome. Also "
        "whether many rows repeat, lie out of range or hold a code such as 999, whether the arms "
        "are unbalanced, and six digits of a hash that shows a file given twice."
    )


class CharacterisePool(MaskedRequest):
    """The sum holds each arm's size and its items' sums of values and, for numbers, of squares; and
    then, for each number, the members' weighted sums of 1, the log spread and its square."""

    operation = "characterise-pool"
    family = FAMILY  # so it goes to the regressions' roster, and to no other
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, it gives the "
        "pool's rough sizes, means, standard deviations and shares by arm, and how far its "
        "members' spreads differ."
    )


def checks_of(permits: list) -> list:  # OLD: a placeholder for the permits of an analysis's checks
    return []
