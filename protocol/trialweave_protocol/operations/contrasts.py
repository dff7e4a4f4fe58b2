"""Regressions of the difference between the arms on public columns, in a trial or outside one."""

from typing import Generic, Literal, Self

from pydantic import NonNegativeFloat, model_validator

from trialweave_protocol.bases import Combination
from trialweave_protocol.operations.base import Answer, MaskedRequest, Share
from trialweave_protocol.operations.surfaces import CoarseRegression, OnAxes
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.wire import Array, Wire


class Comparison(Wire):
    """One regression, by its `loss`.

    "residual": the cross-fitted residual outcome on the residual treatment times each column.
    "efficient": the same in a trial, weighted, and adjusted for the `predictors` as well.
    "arms": the outcome less `centre`, on each column among the controls and among the treated.
    """

    loss: Literal["residual", "efficient", "arms"]
    columns: Regressors
    predictors: tuple[Combination, ...] = ()  # of the outcome, learnt elsewhere
    centre: float = 0.0
    noise: NonNegativeFloat = 0.0  # a residual variance, to steady a small trial's own

    @property
    def width(self) -> int:
        return self.columns.width * (2 if self.loss == "arms" else 1)


class Comparing(OnAxes[Answer], Generic[Answer]):
    statistic = "contrast"

    comparison: Comparison

    @model_validator(mode="after")
    def _fits_the_rows(self) -> Self:
        comparison = self.comparison
        sums = [comparison.columns.basis.terms, *(each.terms for each in comparison.predictors)]
        used = {factor.covariate for terms in sums for term in terms for factor in term}
        if max(used, default=-1) >= len(self.rows.covariates) or len(comparison.predictors) > 2:
            raise ValueError("columns, and up to two predictors, must be of the rows' covariates")
        plain = comparison.columns.link == "line" and not self.rows.observational
        if comparison.loss == "efficient" and not plain:
            raise ValueError("the efficient loss needs a randomised treatment and plain columns")
        return self


class Contrasted(Wire):
    regression: CoarseRegression
    means: Array  # of the columns that it names, or under "arms" of none


class Contrast(Comparing[Contrasted]):
    operation = "contrast"
    answer = Contrasted
    discloses = (
        "A regression of the outcome on treatment and at most one public column per 10 people, "
        "rounded so coarsely that no one person shows; the columns' coarsened means; where the "
        "columns are groups, their sizes and blurred mean outcomes, which may be by arm; in a "
        "trial, the average effect and its variance, and the residual variance."
    )


class SumContrast(Comparing[Share], MaskedRequest):
    """The sum holds the averages, the columns' totals and the moments; or else the scatters."""

    operation = "sum-contrast"
    discloses = (
        "Only where some trials are small: nothing that can be read by itself. Added to the other "
        "trials' shares, it gives their pooled regression on public columns, the columns' means, "
        "their number of people, their average effect, and how much the effect differs among them."
    )

    around: tuple[float, ...] = ()  # the pooled coefficients, about which to take scatters

    @model_validator(mode="after")
    def _one_per_column(self) -> Self:
        if len(self.around) not in (0, self.comparison.width):
            raise ValueError("each column needs a coefficient")
        return self
