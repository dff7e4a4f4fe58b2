"""Options and permits of meta-analysis."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, model_validator

from trialweave_protocol.operations.base import Request
from trialweave_protocol.operations.products import CrossProducts, PooledProducts
from trialweave_protocol.operations.regress import Regress, Score
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan.base import Names, Options, Variables
from trialweave_protocol.plan.published import AnySpelling, Columns, Published
from trialweave_protocol.regression_models import MEASURES, Knots, Measure, Model
from trialweave_protocol.variables import OutcomeType, Rows

# Their models' own variances do not hold for a binary outcome, or for pseudo-values.
_ONLY_ROBUST = ("log-risk-ratio", "risk-difference", "restricted-mean-difference")


class MetaAnalysis(Options):
    moderators: Names = ()
    table: str | None = None
    columns: Columns = Columns()
    # The coordinator fills this in from `table`. Sites never see it, and it is in no contract.
    published: Published | None = None

    @model_validator(mode="after")
    def _columns_are_of_a_table(self) -> Self:
        if self.table is None and self.columns != Columns():
            raise ValueError("columns describes a published table; add `table`")
        return self


class Pooling(MetaAnalysis):
    """How trials' estimates are combined."""

    pooling: Literal["reml", "dl", "common"] = "reml"
    interval: Literal["hksj", "wald"] = "hksj"
    joint: bool = False
    between: Literal["unstructured", "diagonal"] = "unstructured"


class Regression(MetaAnalysis):
    """What is fitted to each trial's rows."""

    outcome_types: ClassVar[tuple[OutcomeType, ...]] = ("continuous", "binary", "survival")
    requests: ClassVar[tuple[type[Request[Any]], ...]]  # of a trial alone, and of the pool

    adjust: Names = ()
    splines: dict[str, Knots] = {}
    measure: Annotated[Measure, AnySpelling] | None = None
    horizon: PositiveFloat | None = None
    ties: Literal["efron", "breslow"] = "efron"
    variance: Literal["robust", "model"] | None = None
    small_sites: Literal["pool", "leave-out"] = "pool"

    @model_validator(mode="before")
    @classmethod
    def _horizon_implies_its_measure(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("horizon") and not given.get("measure"):
            return given | {"measure": "restricted-mean-difference"}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.measure == "restricted-mean-difference" and not self.horizon:
            raise ValueError("a restricted mean needs `horizon`, in the outcome's unit of time")
        if self.variance == "model" and self._needs_robust:
            cause = "cluster" if self.cluster else self.measure
            raise ValueError(f'{cause} needs robust variances; remove variance = "model"')
        return self

    @property
    def _needs_robust(self) -> bool:
        return self.cluster is not None or self.measure in _ONLY_ROBUST

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows, sites = self.rows(plan), self.trial_sites
        return [
            Permit.of(request, analysis=name, rows=rows, sites=sites, calls=self.rounds(rows))
            for request in self.requests[: 1 + (self.small_sites == "pool")]
        ]

    def rounds(self, rows: Rows) -> int:
        """The most that these rows can take."""
        return 1

    def _regression_rows(self, plan: Variables, averaged: Names = (), **form: Any) -> Rows:
        names = dict.fromkeys(self.moderators + self.adjust + averaged)
        rows = self._rows(plan, list(names), moderators=self.moderators, horizon=self.horizon)
        offered = MEASURES[rows.outcome.type] if rows.outcome else ()
        if self.measure and self.measure not in offered:
            raise ValueError(f"for this outcome, measure is {' or '.join(offered)}")
        for name in self.splines:
            if name not in self.moderators + self.adjust or rows.covariates[name].levels:
                raise ValueError(f"splines: {name!r} must be a number in moderators or adjust")
        model = Model(
            measure=None if self.measure in offered[:1] else self.measure,
            horizon=self.horizon,
            knots=self.splines,
            efron=self.ties == "efron",
            averaged=averaged,
            **form,
        )
        return rows.model_copy(update={"model": model})


def _names_as_keys(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    return {str(name): {} for name in names} if isinstance(names, list | tuple) else given


class TwoStage(Regression, Pooling):
    requests = Regress, Score

    method: Literal["two-stage"]
    penalty: Literal["none", "firth"] = "none"
    # Each one's value by trial. With no values it is a covariate, and each trial gives its mean.
    trial_moderators: Annotated[dict[str, dict[str, float]], BeforeValidator(_names_as_keys)] = {}

    @property
    def most_rounds(self) -> int:
        return 1

    @property
    def robust(self) -> bool:
        return self.variance != "model"

    def rows(self, plan: Variables) -> Rows:
        if both := set(self.trial_moderators) & set(self.moderators):
            raise ValueError(f"{min(both)!r} is in moderators and trial_moderators; keep one")
        averaged = tuple(name for name, values in self.trial_moderators.items() if not values)
        rows = self._regression_rows(plan, averaged, penalised=self.penalty == "firth")
        if rows.model.penalised and (rows.family not in ("logistic", "cox") or self.cluster):
            raise ValueError("penalty is for odds ratios and hazard ratios, without cluster")
        return rows


class OneStage(Regression):
    requests = CrossProducts, PooledProducts

    method: Literal["one-stage"]
    effects: Literal["random", "common"] = "random"
    intercept: Literal["by-site", "random"] = "by-site"
    centering: Literal["within-site", "none"] = "within-site"
    interval: Literal["t", "wald"] = "t"

    @property
    def most_rounds(self) -> int:
        return 8 if self.effects == "random" else 5

    @property
    def robust(self) -> bool:
        return self.variance == "robust" or self._needs_robust

    def rounds(self, rows: Rows) -> int:
        # A sandwich needs residuals, and so the coefficients that the first round gives.
        return 1 + self.robust if rows.family == "linear" else self.most_rounds

    def rows(self, plan: Variables) -> Rows:
        rows = self._regression_rows(plan, one_stage=True, intercept=self.intercept == "random")
        if rows.model.intercept and rows.family == "cox":
            raise ValueError(
                'a Cox model has a baseline hazard per site; use intercept = "by-site"'
            )
        return rows


class Aggregate(Pooling):
    method: Literal["aggregate"]
    table: str
    measure: Annotated[str, AnySpelling] | None = None

    @model_validator(mode="after")
    def _asks_no_site(self) -> Self:
        if self.sites or self.outcome or self.cluster:
            raise ValueError("aggregate reads only its table; remove sites, outcome and cluster")
        return self

    @property
    def most_rounds(self) -> int:
        return 0

    def rows(self, plan: Variables) -> Rows:
        return Rows()

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        return []
