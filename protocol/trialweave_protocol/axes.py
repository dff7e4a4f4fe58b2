"""Coarse descriptions of one covariate: at a site, and pooled into a public axis."""

from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, model_validator

from trialweave_protocol.wire import Wire

MOST_QUANTILES = 101
Share = Annotated[float, Field(ge=0, le=1)]


class Marginal(Wire):
    """Round points, and the coarsely rounded share of a site's people at or below each."""

    points: tuple[float, ...] = ()
    shares: tuple[Share, ...] = ()
    whole: bool = False  # every value is a whole number
    blanks: bool = False  # at least the smallest cell of values are missing

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.points) != len(self.shares):
            raise ValueError("each point needs a share")
        return self


class Axis(Wire):
    """A category's number of levels, or a number's round quantiles at equal steps from 0 to 1.

    The two end quantiles are extrapolated, not observed. A constant number has none at all.
    """

    levels: NonNegativeInt = Field(default=0, le=1000)
    quantiles: tuple[float, ...] = Field(default=(), max_length=MOST_QUANTILES)
    blanks: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if any(a > b for a, b in pairwise(self.quantiles)):
            raise ValueError("quantiles must not descend")
        if self.quantiles and self.quantiles[0] == self.quantiles[-1]:
            raise ValueError("an axis must have some width")
        return self
