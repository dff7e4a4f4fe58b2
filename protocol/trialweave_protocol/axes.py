"""How one covariate lies over all trials, on round points that are nobody's value."""

from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, model_validator

from trialweave_protocol.bases import Factor, Levels, Ramp
from trialweave_protocol.wire import Wire

MOST_QUANTILES = 101
Share = Annotated[float, Field(ge=0, le=1)]


class Axis(Wire):
    """A category's number of levels, or a number's round quantiles at equal steps from 0 to 1.

    The two end quantiles are extrapolated, not observed. A constant number has none at all, and
    a value that many people share is repeated.
    """

    levels: NonNegativeInt = Field(default=0, le=1000)
    quantiles: tuple[float, ...] = Field(default=(), max_length=MOST_QUANTILES)
    blanks: bool = False
    blank_share: Share = 0.0
    shares: tuple[Share, ...] = ()  # of the levels, among people who have one; by default equal

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if any(a > b for a, b in pairwise(self.quantiles)):
            raise ValueError("quantiles must not descend")
        if self.quantiles and self.quantiles[0] == self.quantiles[-1]:
            raise ValueError("an axis must have some width")
        if self.shares and len(self.shares) != self.levels:
            raise ValueError("each level needs a share")
        return self

    def names(self, factor: Factor) -> bool:
        """Whether a factor of this covariate has only the axis's knots."""
        if isinstance(factor, Levels):
            return all(level < self.levels for level in factor.levels)
        knots = (factor.low, factor.high) if isinstance(factor, Ramp) else factor.knots
        return set(knots) <= set(self.quantiles or (0, 1))
