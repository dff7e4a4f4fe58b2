"""The form of a regression. It is part of the rows, so that a steward's approval covers it."""

from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field, PositiveFloat

from trialweave_protocol.wire import Floats, Wire

Family = Literal["linear", "logistic", "poisson", "cox", "proportional-odds", "negative-binomial"]
OF_ODDS: tuple[Family, ...] = "logistic", "proportional-odds"
Measure = Literal[
    "mean-difference",
    "log-odds-ratio",
    "log-risk-ratio",
    "risk-difference",
    "log-hazard-ratio",
    "log-rate-ratio",
    "rate-difference",
    "mean-level-difference",
    "restricted-mean-difference",
    "survival-difference",
    "cumulative-incidence-difference",
]
# Differences between means of pseudo-values, which need a horizon.
AT_A_HORIZON: tuple[Measure, ...] = (
    "restricted-mean-difference",
    "survival-difference",
    "cumulative-incidence-difference",
)


def _ascending(knots: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(knots)):
        raise ValueError("knots must ascend; sort them, and list each once")
    return knots


Knots = Annotated[tuple[float, ...], Field(min_length=3, max_length=7), AfterValidator(_ascending)]


class Model(Wire):
    measure: Measure | None = None  # by default the outcome's first
    horizon: PositiveFloat | None = None  # at which follow-up is cut short
    knots: dict[str, Knots] = {}  # of restricted cubic splines
    penalised: bool = False
    efron: bool = True
    jackknife: bool = False  # for a repeated outcome's errors, in place of the mixed model's own
    averaged: tuple[str, ...] = ()  # covariates whose means in a trial leave
    one_stage: bool = False  # whether cross-products leave, rather than coefficients
    intercept: bool = False  # whether the columns' and the outcome's means leave with them


def spline_terms(name: str, knots: tuple[float, ...]) -> list[str]:
    """The terms that a spline adds to the straight line: AGE', AGE'' and so on."""
    return [name + "'" * order for order in range(1, len(knots) - 1)]


def spline_columns(values: Floats, knots: tuple[float, ...]) -> Floats:
    """Those terms, in the values' own unit. They are straight beyond the outer knots."""
    points = np.array(knots)
    cubes = np.maximum(values[:, None] - points, 0) ** 3
    reach = (points[-1] - points[:-2]) / (points[-1] - points[-2])
    curved = cubes[:, :-2] - reach * cubes[:, -2:-1] + (reach - 1) * cubes[:, -1:]
    return curved / np.ptp(points) ** 2
