"""Public bases: functions of the covariates that hold nobody's value.

Covariates come as one matrix with a column each: numbers as measured, categories as the index of
their level, and NaN where missing. A term is a product of factors, so one form covers lines,
piecewise-linear splines, interactions and the leaves of a tree. The empty term is the intercept.
"""

from itertools import pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from trialweave_protocol.wire import Floats, Wire

MOST_TERMS = 2000
MOST_FACTORS = 6
MOST_KNOTS = 20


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

    def evaluate(self, values: Floats) -> Floats:
        if self.low == self.high:
            height = (values > self.low).astype(np.float64)
        else:
            height = np.clip((values - self.low) / (self.high - self.low), 0, 1)
        return np.where(np.isnan(values), self.missing, 1 - height if self.falling else height)


class Levels(Wire):
    """1 for the listed levels of a category. `blank` adds missing values, of a number too."""

    covariate: NonNegativeInt
    levels: tuple[NonNegativeInt, ...]
    blank: bool = False

    def evaluate(self, values: Floats) -> Floats:
        return (np.isin(values, self.levels) | (self.blank & np.isnan(values))).astype(np.float64)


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

    def evaluate(self, values: Floats) -> Floats:
        return np.where(np.isnan(values), 0.0, np.interp(values, self.knots, self.heights))


Factor = Ramp | Levels | Curve
Term = Annotated[tuple[Factor, ...], Field(max_length=MOST_FACTORS)]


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
        return Basis(terms=self.terms).evaluate(covariates) @ np.array(self.coefficients)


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
        factors = {factor for term in self.terms for factor in term}
        heights = {factor: factor.evaluate(covariates[:, factor.covariate]) for factor in factors}
        design = np.ones((len(covariates), len(self.terms)), order="F")
        for column, term in enumerate(self.terms):
            for factor in term:
                design[:, column] *= heights[factor]
        if self.log_odds is not None:
            design *= risk_scale(self.log_odds.evaluate(covariates))[:, None]
        return design
