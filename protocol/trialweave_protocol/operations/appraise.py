"""Checks of how the effect varies. Each is one masked total, so no trial's figures can be read.

Outcomes are in units of `part`, and each term in units of its `size`.
"""

from typing import ClassVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from trialweave_protocol.bases import Combination, Term
from trialweave_protocol.operations.base import Sum, TotalRequest
from trialweave_protocol.operations.describe import Describe, OnAxes
from trialweave_protocol.operations.learn import FitEffect
from trialweave_protocol.wire import Array, Floats

GROUPS = 4
GROUP_FIGURES = 6 * GROUPS  # about the outcome
# A contrast is about a half, and so is what one person adds to a score. Products have its square.
_SCORE, _PRODUCT = 0.5, 0.25
_MASKED = "Nothing that can be read by itself. Added to the other sites' shares, it gives"


class OnTerms(OnAxes[Sum], TotalRequest):
    derived: ClassVar[tuple[str, ...]] = ("axes", "part", "terms", "sizes")

    part: PositiveFloat  # one person's, in the outcome
    terms: tuple[Term, ...]
    sizes: tuple[PositiveFloat, ...]  # one person's part in each


class SumLines(OnTerms):
    """The lower triangle of the terms' information; their scores as modifiers of the effect, the
    variances of those, and their scores as predictors of the outcome; the residual sum of squares,
    and its degrees of freedom.
    """

    operation = "sum-lines"
    briefly = "How the effect and the outcome change with the covariates"
    discloses = (
        f"{_MASKED} one regression over all trials of how the effect and the outcome change with "
        "the covariates, each figure blurred by about one person's part."
    )

    def parts(self) -> Floats:
        width = len(self.terms)
        counts = [width * (width + 1) // 2, width, 2 * width, 2]
        return np.repeat([_PRODUCT, _SCORE, _PRODUCT, 1.0], counts)

    def about_outcome(self) -> int:
        return 3 * len(self.terms) + 1


class SumGroups(OnTerms):
    """For the quarters by predicted effect, and then by predicted outcome without treatment: the
    lower triangle of their information; their scores and the variances of those; the controls'
    weighted outcomes and weights; weighted predictions and their weights.
    """

    operation = "sum-groups"
    briefly = "The effect and the outcome in four ranked groups"
    derived = (*OnTerms.derived, "centre", "lines", "noise")
    follows: ClassVar[tuple[str, ...]] = (Describe.operation, SumLines.operation)
    discloses = (
        f"{_MASKED} the effect and the controls' mean outcome over all trials, in quarters ranked "
        "by predicted effect and again by predicted outcome, each blurred by about one person's "
        "part. Nobody is ranked by their own outcome."
    )

    centre: float  # the controls' typical outcome
    lines: Array | None  # the total of `SumLines`; none where a trial is alone, and ranks itself
    noise: NonNegativeFloat  # in each entry of that total's information

    def parts(self) -> Floats:
        # One more person also moves a few others into the next quarter.
        each = 2 * np.array([_PRODUCT, _SCORE, _PRODUCT, _SCORE, _SCORE, _PRODUCT / 8, _PRODUCT])
        return np.tile(np.repeat(each, [GROUPS * (GROUPS + 1) // 2, *[GROUPS] * 6]), 2)

    def about_outcome(self) -> int:
        return GROUP_FIGURES


class SumModelGroups(SumGroups):
    """The same, with the effect predicted by the other trials' own models."""

    operation = "sum-model-groups"
    briefly = "The effect and the outcome in four groups that models rank"
    derived = (*SumGroups.derived, "models", "shares")
    follows = (*SumGroups.follows, FitEffect.operation)

    models: dict[str, Combination]  # by trial
    shares: dict[str, PositiveFloat]
