"""The calculator's models, in the one form that templates/calculator.js evaluates.

Every model is a sum of products of factors, each a function of one covariate.
"""

import base64
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trialweave.analyses.meta.result import EffectLine
from trialweave.analyses.results import critical_value
from trialweave.analyses.risks import Prognosis
from trialweave_numerics.likelihoods import square_root
from trialweave_protocol.bases import Combination, Factor
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.wire import Floats, Wire


class Column(Wire):
    """One of the columns that `CohortDefinition.expand` gives a covariate, less `origin`."""

    covariate: int
    level: int | None = None
    knots: tuple[float, ...] = ()
    order: int = 0  # of a spline's term, whose straight line is 0
    center: float = 0
    scale: float = 1
    origin: float = 0


class Surface(NamedTuple):
    terms: Sequence[Sequence[Factor | Column]]
    coefficients: Floats
    root: Floats | None = None  # the coefficients' covariance is root @ root.T, if it is known
    floor: float = 0  # added to every variance
    log_odds: Combination | None = None
    unknown: Sequence[Column] = ()  # there is no effect to give unless these are 0
    link: Regressors | None = None  # from the terms to the columns that have the coefficients
    relative: float = 0  # added too, times the first column's square

    @classmethod
    def pointwise(cls, columns: Regressors, coefficients: Floats) -> "Surface":
        return cls(columns.basis.terms, coefficients, link=columns)

    @classmethod
    def of_line(cls, line: EffectLine, terms: Sequence[str], rows: CohortDefinition) -> "Surface":
        """A regression's, which has slopes for these of the moderators' terms."""
        columns = _columns_of(rows)
        slopes = [
            [columns[term].model_copy(update={"origin": origin})]
            for term, origin in zip(terms, line.origin.tolist(), strict=True)
        ]
        unknown = [column for term, column in columns.items() if term not in terms]
        return cls(
            [[], *slopes], line.coefficients, square_root(line.covariance).T, unknown=unknown
        )


class Setting(NamedTuple):
    """Several models are pooled at each profile, by DerSimonian and Laird's method."""

    models: Sequence[PortableModel | Surface]
    df: float | None = None  # None for a normal interval; below 1 there is no interval
    predictive: bool = False  # whether the interval is for a new trial's effect
    note: str = ""
    arms: tuple[str, str] | None = None  # in words, where each setting compares another pair
    prognosis: Prognosis | None = None
    control_risk: float | None = None  # on average, for want of a prognosis


def _columns_of(rows: CohortDefinition) -> dict[str, Column]:
    """By term."""
    columns = {}
    for place, (name, each) in enumerate(rows.covariates.items()):
        for order, term in enumerate(rows.terms_of([name])):
            columns[term] = Column(
                covariate=place,
                level=order + 1 if each.levels else None,
                knots=rows.model.knots.get(name, ()),
                order=order,
                center=each.center or 0,
                scale=each.scale,
            )
    return columns


def _compact(root: Floats) -> str:
    """Seven digits are ample for a standard error, and roots are most of the file."""
    return base64.b64encode(np.asarray(root, "<f4").tobytes()).decode()


class Packed:
    """The settings as JSON, with each factor and each model once however many use it."""

    def __init__(self, settings: Mapping[str | None, Setting]) -> None:
        self._factors: dict[Factor | Column, int] = {}
        self._models: dict[Hashable, tuple[int, dict[str, Any]]] = {}
        self.settings = [
            {
                "models": [self._model(model) for model in each.models],
                "multiple": None
                if each.df is not None and each.df < 1
                else critical_value(each.df),
                "interval": "prediction interval" if each.predictive else "interval",
                "note": each.note,
                "arms": each.arms,
                "prognosis": each.prognosis and self._prognosis(each.prognosis),
                "average": each.control_risk,
            }
            for each in settings.values()
        ]

    @property
    def covariates(self) -> set[int]:
        """Those on which some effect depends."""
        return {factor.covariate for factor in self._factors}

    def to_json(self) -> dict[str, Any]:
        return {
            "factors": [{"kind": type(each).__name__, **dict(each)} for each in self._factors],
            "models": [packed for _, packed in self._models.values()],
            "settings": self.settings,
        }

    def _terms(self, terms: Sequence[Sequence[Factor | Column]]) -> list[list[int]]:
        known = self._factors
        return [[known.setdefault(factor, len(known)) for factor in term] for term in terms]

    def _sum(self, combination: Combination) -> dict[str, Any]:
        return {"terms": self._terms(combination.terms), "coefficients": combination.coefficients}

    def _prognosis(self, prognosis: Prognosis) -> dict[str, Any]:
        return dict(prognosis) | {"mean": self._sum(prognosis.mean)}

    def _model(self, model: PortableModel | Surface) -> int:
        if isinstance(model, PortableModel):
            model = Surface(
                model.basis.terms,
                model.coefficients,
                model.covariance_root,
                model.approximation_variance,
                model.basis.log_odds,
                relative=model.relative_variance,
            )
        odds, link = model.log_odds, model.link
        packed = {
            "terms": self._terms(model.terms),
            "coefficients": model.coefficients.tolist(),
            "root": None if model.root is None else _compact(model.root),
            "link": link and link.model_dump(mode="json", exclude={"basis"}),
            "floor": model.floor,
            "relative": model.relative,
            "odds": odds and self._sum(odds),
            "unknown": self._terms([model.unknown])[0],
        }
        return self._models.setdefault(repr(packed), (len(self._models), packed))[0]
