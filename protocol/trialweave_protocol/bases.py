"""Public bases: functions of the covariates that hold nobody's value.

Covariates come as one matrix with a column each: numbers as measured, categories as the index of
their level, and NaN where missing. A term is a product of factors, so one form covers lines,
piecewise-linear splines, interactions and the leaves of a tree. The empty term is the intercept.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from trialweave_protocol.wire import Floats, Integers, Wire

MOST_TERMS = 2000
MOST_FACTORS = 6
MOST_KNOTS = 20
_CACHED_ROWS = 16_384


class Ramp(Wire):
    """0 up to `low`, 1 above `high` and linear between; a step where the two are equal."""

    covariate: NonNegativeInt
    low: float
    high: float
    falling: bool = False
    missing: float = Field(default=0.0, ge=0, le=1)  # the factor's value for a missing number

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError("low must not exceed high")
        return self

    def evaluate(self, values: Floats, out: Floats | None = None) -> Floats:
        height = np.empty(values.shape) if out is None else out
        if self.low == self.high:
            height[...] = values > self.low
        else:
            np.subtract(values, self.low, out=height)
            height /= self.high - self.low
            height.clip(0.0, 1.0, out=height)
        if self.falling:
            np.subtract(1, height, out=height)
        height[np.isnan(values)] = self.missing
        return height


class Levels(Wire):
    """1 for the listed levels of a category. `blank` adds missing values, of a number too."""

    covariate: NonNegativeInt
    levels: tuple[NonNegativeInt, ...]
    blank: bool = False

    def evaluate(self, values: Floats, out: Floats | None = None) -> Floats:
        listed = np.isnan(values) if self.blank else np.zeros(values.shape, dtype=bool)
        for level in self.levels:
            listed |= values == level
        height = np.empty(values.shape) if out is None else out
        height[...] = listed
        return height


class Curve(Wire):
    """Straight lines through `heights` at ascending `knots`, and level beyond the end knots."""

    covariate: NonNegativeInt
    knots: tuple[float, ...] = Field(min_length=2, max_length=MOST_KNOTS)
    heights: tuple[Annotated[float, Field(ge=-1, le=1)], ...]  # a missing value has height 0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if len(self.heights) != len(self.knots) or any(a >= b for a, b in pairwise(self.knots)):
            raise ValueError("a curve needs ascending knots, each with a height")
        return self

    def evaluate(self, values: Floats, out: Floats | None = None) -> Floats:
        knots, heights = np.array(self.knots), np.array(self.heights)
        height = values.clip(knots[0], knots[-1], out=out)
        if len(knots) == 2:  # a line, the commonest of all factors, has no pieces to look up
            height -= knots[0]
            height /= knots[1] - knots[0]
            height *= heights[1] - heights[0]
            height += heights[0]
        else:
            # With a level piece from the last knot on, every knot has exactly its height.
            slopes = np.zeros(len(knots))
            slopes[:-1] = (heights[1:] - heights[:-1]) / (knots[1:] - knots[:-1])
            piece = knots_reached(height, knots[1:])
            height -= knots.take(piece, mode="clip")
            height *= slopes.take(piece, mode="clip")
            height += heights.take(piece, mode="clip")
        height[np.isnan(values)] = 0
        return height


def knots_reached(values: Floats, knots: Floats) -> Integers:
    """How many of up to 255 knots each value has reached. A search is far slower."""
    counts = np.empty(len(values), dtype=np.uint8)
    for start in range(0, len(values), _CACHED_ROWS):
        rows = slice(start, start + _CACHED_ROWS)
        np.add.reduce((values[rows] >= knots[:, None]).view(np.uint8), axis=0, out=counts[rows])
    return counts.astype(np.intp)


Factor = Ramp | Levels | Curve
Term = Annotated[tuple[Factor, ...], Field(max_length=MOST_FACTORS)]


def _fields(factor: Factor) -> tuple[object, ...]:
    """A key that is far quicker to hash and compare than the model."""
    return tuple(vars(factor).values())


def weighted_sum(design: Floats, coefficients: Sequence[float] | Floats) -> Floats:
    """Over the last axis, term by term.

    A matrix product rounds a row by its place among the others. A steered request could magnify
    that, until one person's absence changed everyone's part of a sum.
    """
    total = np.zeros(design.shape[:-1])
    for place, coefficient in enumerate(coefficients):
        total += coefficient * design[..., place]
    return total


class Combination(Wire):
    """A sum of terms, each times its coefficient."""

    terms: tuple[Term, ...] = Field(min_length=1, max_length=MOST_TERMS)
    coefficients: tuple[float, ...]

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.coefficients) != len(self.terms):
            raise ValueError("each term needs a coefficient")
        return self

    def evaluate(self, covariates: Floats) -> Floats:
        return weighted_sum(Basis(terms=self.terms).evaluate(covariates), self.coefficients)


def risk_scale(log_odds: Floats) -> Floats:
    """4p(1 − p): how far a change in the log odds moves the risk p, relative to p = 1/2."""
    return 1 - np.tanh(log_odds / 2) ** 2


class Basis(Wire):
    terms: tuple[Term, ...] = Field(min_length=1, max_length=MOST_TERMS)
    # Where given, every term is multiplied by the `risk_scale` of these log odds, so that the
    # intercept alone stands for a constant odds ratio.
    log_odds: Combination | None = None

    def evaluate(self, covariates: Floats) -> Floats:
        """The design matrix, with a row per person and a column per term."""
        design = np.empty((len(covariates), len(self.terms)), order="F")
        # Only a factor that recurs is kept, since each is as large as a column of the design.
        uses = Counter(_fields(factor) for term in self.terms for factor in term)
        kept: dict[tuple[object, ...], Floats] = {}

        def height(factor: Factor) -> Floats:
            key = _fields(factor)
            found = kept.pop(key, None)
            if found is None:
                found = factor.evaluate(covariates[:, factor.covariate])
            uses[key] -= 1
            if uses[key]:
                kept[key] = found
            return found

        for column, term in zip(design.T, self.terms, strict=True):
            column[:] = height(term[0]) if term else 1
            for factor in term[1:]:
                column *= height(factor)
        if self.log_odds is not None:
            design *= risk_scale(self.log_odds.evaluate(covariates))[:, None]
        return design
