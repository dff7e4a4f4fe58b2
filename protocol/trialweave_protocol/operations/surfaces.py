"""Regressions on public bases, from which the hierarchical learner builds its effect surface."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Generic, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Basis, Combination, Ramp
from trialweave_protocol.operations.base import Answer, MaskedRequest, Request, Share
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.wire import Array, Wire

MOST_COLUMNS = 300
_COARSE = (
    "a regression on at most one public term per 10 people, rounded so coarsely that no one "
    "person shows; the average effect and its variance; the residual variance"
)
_MASKED = "Nothing that can be read by itself. Added to at least two other trials' shares, it gives"


class OnAxes(Request[Answer], Generic[Answer]):
    """A request in terms of the pooled axes, from which both sides derive the same shapes."""

    axes: tuple[Axis, ...]

    @model_validator(mode="after")
    def _one_axis_each(self) -> Self:
        if [axis.levels for axis in self.axes] != self.rows.levels:
            raise ValueError("each covariate needs an axis of its own kind")
        return self

    def public_bases(self) -> Sequence[Basis]:
        return [_knots_of(covariate, axis) for covariate, axis in enumerate(self.axes)]


@lru_cache(maxsize=512)
def _knots_of(covariate: int, axis: Axis) -> Basis:
    """A basis that names every knot on the axis. A category's contrast has knots at 0 and 1."""
    knots = axis.quantiles or (0, 1)
    ends = zip(knots[::2], (*knots[1::2], knots[-1]), strict=False)
    return Basis(terms=tuple((Ramp(covariate=covariate, low=a, high=b),) for a, b in ends))


class Proposals(Wire):
    prognosis: Basis
    effect: Basis


class Propose(OnAxes[Proposals]):
    operation = "propose"
    answer = Proposals
    discloses = (
        "Two lists of terms on the public grid, at most one per 10 people, that seem to predict "
        "the outcome or to modify the effect here. No coefficient leaves with them."
    )

    runners_up: bool  # also terms that the trial's own model would not keep


class Screen(OnAxes[Share], MaskedRequest):
    """The sum holds the scatter of every screened term, for the prognosis and for the effect."""

    operation = "screen"
    discloses = (
        f"{_MASKED} how strongly each of a fixed list of terms predicts the outcome or modifies "
        "the effect, and how much that differs among the trials."
    )


class Adjustment(Wire):
    """What earlier rounds have learnt of the outcome apart from treatment."""

    noise: NonNegativeFloat = 0.0  # the pooled residual variance, where known
    prognosis: Combination | None = None  # in log odds for a binary outcome


class Question(Wire):
    """One regression. Its basis starts with the intercept."""

    target: Literal["prognosis", "effect", "moderation"]
    basis: Basis
    adjustment: Adjustment = Adjustment()
    # The places of the terms whose effects differ among trials, and their SDs.
    varying: tuple[tuple[NonNegativeInt, NonNegativeFloat], ...] = Field((), max_length=12)
    surface: Combination | None = None  # the effect so far, beyond which to look for variation

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        _require_plain(self.basis)
        if any(place >= len(self.basis.terms) for place, _ in self.varying):
            raise ValueError("a varying term must be in the basis")
        return self


class SumSurface(OnAxes[Share], MaskedRequest):
    """The sum holds the averages, the regression's moments and, for the effect, the scatters."""

    operation = "sum-surface"
    statistic = "surface"
    discloses = (
        f"{_MASKED} their pooled regression on public terms, their number of people, their average "
        "effect, and how much each term's effect differs among them."
    )

    question: Question


class CoarseRegression(Wire):
    """The design's cross-products are root'root, and those with the outcome root'projection."""

    columns: tuple[NonNegativeInt, ...]  # the places of those that were not withheld
    root: Array
    projection: Array
    residual_squares: NonNegativeFloat
    freedom: float
    averages: tuple[float, ...]


class ReportSurface(OnAxes[CoarseRegression]):
    """For trials that are too few to mask a sum."""

    operation = "report-surface"
    answer = CoarseRegression
    statistic = "surface"
    discloses = f"Only where fewer than three trials take part: {_COARSE}."

    question: Question


class Deviation(Wire):
    """The regression's columns are the first `shared` of those asked for, then the `own` terms."""

    regression: CoarseRegression
    shared: NonNegativeInt
    own: Basis  # its first term is the intercept, which is not repeated
    risk_shift: float = 0.0  # for a binary outcome, the log odds here less the shared ones


class Deviate(OnAxes[Deviation]):
    operation = "deviate"
    answer = Deviation
    discloses = (
        f"How this trial's effect departs from the shared one: {_COARSE}; for a binary outcome, "
        "its log odds relative to the other trials', to one decimal."
    )

    adjustment: Adjustment
    basis: Basis
    loadings: Array  # terms × columns, the most needed first

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        _require_plain(self.basis)
        shape = self.loadings.shape
        if len(shape) != 2 or shape[0] != len(self.basis.terms) or not 0 < shape[1] <= MOST_COLUMNS:
            raise ValueError("each column needs a loading on each term")
        return self


HIERARCHICAL_CALLS: dict[type[Request[Any]], int] = {
    Describe: 1,
    Propose: 1,
    Screen: 1,
    SumSurface: 4,
    ReportSurface: 4,
    Deviate: 1,
}


def _require_plain(basis: Basis) -> None:
    if basis.terms[0] or basis.log_odds or len(basis.terms) > MOST_COLUMNS:
        raise ValueError(f"a basis starts with the intercept and has {MOST_COLUMNS} terms at most")
