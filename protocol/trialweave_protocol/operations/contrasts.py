"""Sums for regressions of the difference between the arms, in a trial or outside one.

The columns follow from the sources' signed models, so the coordinator has no choice in them. A
member may still have lied in its model. So a person whose columns are long counts for less, and
whatever the columns, one part in anyone's outcome moves a regression's scores by at most `LONGEST`
standard deviations of their noise.
"""

import math
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from trialweave_protocol.bases import Combination, Term
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.base import Sum, TotalRequest
from trialweave_protocol.operations.describe import Describe, OnAxes
from trialweave_protocol.operations.observational import FitObservational, ProposeModifiers
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.wire import Flags, Floats, Wire

LONGEST = 2.0
MOST_TRIAL_COLUMNS = 80
MOST_OBSERVATIONAL_COLUMNS = 300
MOST_TESTED = 6  # directions, beside the average, in which sources and trials are compared

Loss = Literal["residual", "within", "arms"]


class Regression(Wire):
    """By its `loss`:

    "residual": the cross-fitted residual outcome on the residual treatment times each column.
    "within": the same beyond the trial's own average effect, so the first column has no sums.
    "arms": the outcome on each column among the controls and among the treated.
    """

    loss: Loss
    columns: Regressors
    reach: tuple[PositiveFloat, ...]  # one person's part in each column

    @model_validator(mode="after")
    def _one_per_column(self) -> Self:
        if len(self.reach) != self.columns.width:
            raise ValueError("each column needs a reach")
        return self

    @property
    def copies(self) -> int:
        return 2 if self.loss == "arms" else 1

    @cached_property
    def products(self) -> Flags:
        """The cross-products that are sent: a triangle, less those that are always zero."""
        width = self.columns.width
        band = {"strata": 1, "kernels": 2}.get(self.columns.link, width)
        sent = np.tri(width, dtype=bool) & ~np.tri(width, k=-band, dtype=bool)
        sent[:, 0] &= self.loss != "within"
        return np.kron(sent, np.eye(self.copies)) > 0

    @property
    def scored(self) -> Flags:
        return np.diag(self.products)


class Scales(Wire):
    """From released figures. In the sums, the outcome is in units of `part`."""

    centre: float
    sd: PositiveFloat
    part: PositiveFloat  # one person's, in a residual
    smaller_arm: float = Field(ge=0.05, le=0.5)  # its share of a typical trial
    cluster_size: float = Field(default=1.0, ge=1)
    # In parts, the most that a residual counts for. Without it, nobody counts for less either.
    limit: PositiveFloat | None = None


class Contrast(OnAxes[Sum], TotalRequest):
    """The figures come in the blocks of `layout`."""

    operation = "contrast"
    briefly = "Totals for regressions of the outcome"
    derived = ("axes", "scales", "regressions", "predictors", "adjusters", "small")
    follows = (Describe.operation, FitObservational.operation, ProposeModifiers.operation)
    portion = 0.7
    discloses = (
        "Blurred sums for regressions of the outcome on treatment and public columns, of which "
        "there is about one per 14 people at most. The columns follow from the sites' own models. "
        "Also the residual variance and, in a trial, the average effect and its variance. "
        "In a masked total with a horizon, how many in the small trials were followed to it."
    )

    estimators: tuple[str, ...]
    alone: bool = False  # whether the estimator runs by itself, and so has its own regression
    bias_varies_with: tuple[NonNegativeInt, ...] = ()
    scales: Scales
    regressions: tuple[Regression, ...] = ()
    predictors: tuple[Combination, ...] = Field(default=(), max_length=2)  # outcome, then effect
    adjusters: tuple[Term, ...] = ()  # the observational site's own terms
    small: tuple[str, ...] = ()  # with a horizon, the trials whose follow-up comes last

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        if rows.observational:
            return min(
                int(room * (1 - FitObservational.portion) / cls.portion), MOST_OBSERVATIONAL_COLUMNS
            )
        return min(room, 2 * MOST_TRIAL_COLUMNS)

    def multiplier(self, loss: Loss) -> float:
        """What a person of a typical trial's smaller arm multiplies their outcome by."""
        if self.rows.observational:
            return 1.0
        share = self.scales.smaller_arm
        return 0.5 / share if loss == "arms" else 1 - share

    def layout(self) -> list[Floats]:
        """Each figure's part. First the average, as in `sum-average`, and then Σu²e² and Σu².

        Here u is the residual treatment, and e the error. Each regression then has its products,
        scores, sum of squares, columns' totals, and diagonal products times their design effects.
        """
        average = self.scales.smaller_arm ** -np.arange(0.0 if self.rows.observational else 3)
        blocks = [average, np.full(2, self.multiplier("residual") ** 2)]
        for each in self.regressions:
            reach, by_arm = np.repeat(each.reach, each.copies), each.loss == "arms"
            multiplier = self.multiplier(each.loss)
            outcome = 2 * self.scales.sd / self.scales.part if by_arm else 1.0
            products = np.outer(reach, reach) * multiplier ** (1 if by_arm else 2)
            diagonal = np.diag(products).copy()
            # Hardly anyone is far out in two of many columns at once.
            products /= np.clip(math.sqrt(len(reach)) / 2, 1, 2)
            np.fill_diagonal(products, diagonal)
            blocks += [
                products[each.products],
                (reach * multiplier * outcome)[each.scored],
                np.array([outcome**2 * (multiplier if by_arm else 1)]),
                reach[: 0 if by_arm else None],
                diagonal[each.scored & bool(self.rows.cluster)] * self.scales.cluster_size**0.5,
            ]
        return blocks

    def parts(self) -> Floats:
        return np.concatenate([*self.layout(), np.ones(4 * bool(self.small))])

    def about_outcome(self) -> int:
        return 1 + sum(int(each.scored.sum()) for each in self.regressions)


class ContrastBriefly(Contrast):
    """Where there are several trials: how each one's effect differs from the others'."""

    operation = "contrast-briefly"
    briefly = "The average effect, and up to six ways in which it varies"
    portion = 0.2
    discloses = (
        "The trial's blurred average effect with its variance, and blurred sums for how the effect "
        "varies along up to six public columns."
    )

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return min(room, MOST_TESTED)
