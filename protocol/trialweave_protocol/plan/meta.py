"""Options and permits of meta-analysis."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.missing import (
    IMPUTATIONS,
    IMPUTING,
    MOST_AUXILIARY,
    MOST_IMPUTATIONS,
    MissingCovariates,
    MissingOutcomes,
)
from trialweave_protocol.operations.curves import SumCurves
from trialweave_protocol.operations.levels import SumLevels
from trialweave_protocol.operations.products import Gauge, Method, RegressionScores
from trialweave_protocol.operations.regress import Regress
from trialweave_protocol.outcomes import KINDS
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan.base import Names, Options, Variables
from trialweave_protocol.plan.curves import Times, curve_permits
from trialweave_protocol.plan.measured import Measured, at_baseline
from trialweave_protocol.plan.published import AnySpelling, Columns, Published
from trialweave_protocol.regression_models import AT_A_HORIZON, Knots, Model
from trialweave_protocol.variables import Outcome

# Their models' own variances do not hold for a binary outcome, or for pseudo-values.
_ONLY_ROBUST = ("log-risk-ratio", "risk-difference", *AT_A_HORIZON)


class MetaAnalysis(Options):
    moderators: Names = Field(default=(), description="Variables by which the effect may vary.")
    table: str | None = Field(default=None, description="A file of published trials to add.")
    sheet: str | None = Field(default=None, description="The workbook's sheet that holds `table`.")
    columns: Columns = Field(default=Columns(), description="The table's name for each column.")
    # The coordinator fills this in from `table`. Sites never see it, and it is in no contract.
    published: SkipJsonSchema[Published | None] = None

    @model_validator(mode="after")
    def _columns_are_of_a_table(self) -> Self:
        if self.table is None and (self.sheet or self.columns != type(self.columns)()):
            raise ValueError("sheet and columns describe a published table; add `table`")
        return self


class Pooling(MetaAnalysis):
    """How trials' estimates are combined."""

    pooling: Literal["reml", "dl", "common"] = Field(
        default="reml", description="How heterogeneity is estimated; common assumes none."
    )
    interval: Literal["hksj", "wald"] = Field(
        default="hksj", description="hksj allows for the number of trials being small."
    )
    joint: bool = Field(
        default=False, description="Pool the coefficients together, not one by one."
    )
    between: Literal["unstructured", "diagonal"] = Field(
        default="unstructured", description="The between-trial covariance of joint pooling."
    )


class Regression(Measured, MetaAnalysis):
    """What is fitted to each trial's rows."""

    covariate_handlings = get_args(MissingCovariates)
    outcome_handlings = get_args(MissingOutcomes)

    adjust: Names = Field(default=(), description="Covariates that enter without an interaction.")
    auxiliary: Names | None = Field(
        default=None,
        description="Covariates that serve only to weight or impute; by default all the others.",
    )
    imputations: int = Field(
        default=IMPUTATIONS, ge=5, le=MOST_IMPUTATIONS, description="In each trial, if it imputes."
    )
    splines: dict[str, Knots] = Field(
        default={}, description="By number, 3 to 7 knots of a restricted cubic spline."
    )
    times: Times = None
    ties: Literal["efron", "breslow"] = Field(
        default="efron", description="How a Cox model treats tied times."
    )
    variance: Literal["robust", "model"] | None = Field(
        default=None, description="Standard errors: by default robust in two stages, model in one."
    )
    small_sites: Literal["pool", "leave-out"] = Field(
        default="pool", description="Whether trials too small for a row add to the masked totals."
    )

    @model_validator(mode="before")
    @classmethod
    def _horizon_implies_its_measure(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("horizon") and not given.get("measure"):
            return given | {"measure": "restricted-mean-difference"}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.measure in AT_A_HORIZON and not self.horizon:
            raise ValueError(f"{self.measure} needs `horizon`, in the outcome's unit of time")
        if self.variance == "model" and self._needs_robust:
            weights = "weighting" * (self.missing_outcomes == "weight")
            cause = "cluster" if self.cluster else weights or self.measure
            raise ValueError(f'{cause} needs robust variances; remove variance = "model"')
        return self

    @property
    def _needs_robust(self) -> bool:
        weights = self.missing_outcomes == "weight"
        return self.cluster is not None or weights or self.measure in _ONLY_ROBUST

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows = self.rows(plan)
        method = self.method_for(rows)
        scope: dict[str, Any] = {"analysis": name, "rows": rows, "sites": self.trial_sites}
        totals: dict[str, Any] = scope | {
            "masked": True,
            "small_trials": self.small_sites == "pool",
        }
        # One model for all rows weights each trial's own by its model's variance.
        robust = method.robust and not method.one_stage
        return [
            Permit.of(Regress, settings={"robust": robust}, **scope),
            *[Permit.of(Gauge, **totals)] * totals["small_trials"],
            Permit.of(
                RegressionScores, settings={"method": method}, calls=self.rounds(rows), **totals
            ),
            *self._curves(scope),
            *[Permit.of(SumLevels, **totals)] * bool(rows.outcome and rows.outcome.levels),
        ]

    def _curves(self, scope: dict[str, Any]) -> list[Permit]:
        small = self.small_sites == "pool"
        return curve_permits(SumCurves, self.times, settings={}, small_trials=small, **scope)

    @property
    @abstractmethod
    def settings(self) -> Method: ...

    def method_for(self, rows: CohortDefinition) -> Method:
        """A mixed model for repeated measures has its own errors, unless they will not do."""
        robust = {"robust": rows.model.jackknife} if rows.visits else {}
        return self.settings.model_copy(update=robust)

    def rounds(self, rows: CohortDefinition) -> int:
        """The most that these rows can take, which they do only beside tiny trials."""
        return self.most_rounds

    def _regression_rows(
        self, plan: Variables, averaged: Names = (), **form: Any
    ) -> CohortDefinition:
        names = dict.fromkeys(self.moderators + self.adjust + averaged)
        # In the plan's order, so that a site holds one copy of the covariates for all analyses.
        names = dict.fromkeys([*filter(names.__contains__, plan.covariates), *names])
        rows = self._rows(plan, list(names), moderators=self.moderators, horizon=self.horizon)
        if auxiliary := self._auxiliary(plan, rows):
            every = [*names, *auxiliary]
            rows = self._rows(plan, every, moderators=self.moderators, horizon=self.horizon)
        offered = tuple(rows.kind.measures)
        if self.measure and self.measure not in offered:
            raise ValueError(f"for this outcome, measure is {' or '.join(offered)}")
        for name in self.splines:
            if name not in self.moderators + self.adjust or rows.covariates[name].levels:
                raise ValueError(f"splines: {name!r} must be a number in moderators or adjust")
        jumps = bool(rows.visits) and self.missing_outcomes == "jump-to-reference"
        if jumps and self.variance == "model":
            raise ValueError('jump-to-reference needs the jackknife; remove variance = "model"')
        model = Model(
            jackknife=jumps or bool(rows.visits and (self.variance == "robust" or self.cluster)),
            measure=None if self.measure in offered[:1] else self.measure,
            horizon=self.horizon,
            knots=self.splines,
            efron=self.ties == "efron",
            averaged=averaged,
            **form,
        )
        # With no covariates nobody lacks one, so either handling is the same request.
        handling = {"complete": rows.complete or not rows.covariates, "auxiliary": auxiliary}
        return rows.model_copy(update={"model": model, "imputations": self.imputations, **handling})

    def _clashes(self, handling: str, outcome: Outcome) -> bool:
        if handling == "weight":
            return self.variance == "model"
        if outcome.visits:
            return handling == "jump-to-reference" and self.variance == "model"
        return handling in IMPUTING and bool(self.cluster)

    def _require_handlings(self, outcome: Outcome) -> None:
        """A weighted or drawn outcome must be one that the regression can take."""
        given, offered = self.missing_outcomes, KINDS[outcome.type].handlings
        if given not in ("auto", "ignore") and set(IMPUTING).isdisjoint(offered):
            raise ValueError(
                f'missing_outcomes = "{given}" is not for a regression of {outcome.type} outcomes. '
                "Remove it, and list whatever foretells the loss under `adjust`"
            )
        super()._require_handlings(outcome)

    def _auxiliary(self, plan: Variables, rows: CohortDefinition) -> Names:
        """Once it is sure that the handling of missing values suits the rest."""
        assert rows.outcome
        outcomes, kind = f'missing_outcomes = "{self.missing_outcomes}"', rows.outcome.type
        if rows.outcome_handling in IMPUTING and self.cluster:
            raise ValueError(
                f'{outcomes} takes people to be independent; with cluster, use "weight"'
            )
        if rows.visits and rows.imputes_covariates:
            raise ValueError(f'missing_covariates = "impute" is not for a {kind} outcome; use keep')
        imputes = rows.imputes_covariates or rows.outcome_handling in IMPUTING
        if self.imputations != IMPUTATIONS and not imputes:
            raise ValueError('imputations needs missing_covariates or missing_outcomes = "impute"')
        if not (rows.completes or (self.auxiliary and self.measure in AT_A_HORIZON)):
            if self.auxiliary:
                raise ValueError(
                    "auxiliary is for weighting, imputing or a difference at a horizon; "
                    "ask for one, or use adjust"
                )
            return ()
        usual = at_baseline(plan, rows)
        # Each would cost a complete-case analysis more people.
        usual *= not rows.complete
        given = dict.fromkeys(usual if self.auxiliary is None else self.auxiliary)
        names = tuple(name for name in given if name not in rows.covariates)
        if len(names) > MOST_AUXILIARY:
            raise ValueError(
                f"{len(names)} covariates are too many to weight or impute by; list as `auxiliary` "
                f"up to {MOST_AUXILIARY} that best foretell the outcome or its loss"
            )
        return names


def _names_as_keys(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    return {str(name): {} for name in names} if isinstance(names, list | tuple) else given


_Values = dict[str, dict[str, float]]
_ByTrial = Annotated[
    _Values, BeforeValidator(_names_as_keys, json_schema_input_type=str | list[str] | _Values)
]


class TwoStage(Regression, Pooling):
    """A regression in each trial, and then its coefficients pooled."""

    method: Literal["two-stage"]
    penalty: Literal["none", "firth"] = Field(
        default="none", description="firth steadies odds and hazard ratios of rare events."
    )
    trial_moderators: _ByTrial = Field(
        default={},
        description="For meta-regression: each one's value by trial, or a covariate to average.",
    )

    @property
    def most_rounds(self) -> int:
        return 5

    def rounds(self, rows: CohortDefinition) -> int:
        # Pooled scores start with little or no idea of the covariates' slopes.
        return self.most_rounds if rows.terms else 2

    @property
    def robust(self) -> bool:
        return self.variance != "model"

    @property
    def pools_jointly(self) -> bool:
        """A spline's terms mean nothing one at a time."""
        return self.joint or not set(self.splines).isdisjoint(self.moderators)

    @property
    def settings(self) -> Method:
        return Method(
            one_stage=False,
            pooling=self.pooling,
            robust=self.robust,
            joint=self.pools_jointly,
            unstructured=self.pools_jointly and self.between == "unstructured",
            trial_values={name: given for name, given in self.trial_moderators.items() if given},
        )

    def rows(self, plan: Variables) -> CohortDefinition:
        if both := set(self.trial_moderators) & set(self.moderators):
            raise ValueError(f"{min(both)!r} is in moderators and trial_moderators; keep one")
        averaged = tuple(name for name, values in self.trial_moderators.items() if not values)
        rows = self._regression_rows(plan, averaged, penalised=self.penalty == "firth")
        if rows.model.penalised and (rows.family not in ("logistic", "cox") or self.cluster):
            raise ValueError(
                "penalty is for odds ratios and hazard ratios of an event, without cluster"
            )
        if rows.model.penalised and self.missing_outcomes == "weight":
            raise ValueError('a penalised fit has no robust variance for weights; use "impute"')
        return rows

    def modifier_terms(self, plan: Variables) -> dict[str, list[str]]:
        return super().modifier_terms(plan) | {
            name: [name] if values else plan.covariates[name].terms(name)
            for name, values in self.trial_moderators.items()
        }


class OneStage(Regression):
    """One model for all trials' rows."""

    method: Literal["one-stage"]
    effects: Literal["random", "common"] = Field(
        default="random", description="Whether the treatment's effects vary between trials."
    )
    intercept: Literal["by-site", "random"] = Field(
        default="by-site", description="A free intercept per trial, or a random one."
    )
    centering: Literal["within-site", "none"] = Field(
        default="within-site",
        description="within-site keeps interactions to comparisons in trials.",
    )
    interval: Literal["t", "wald"] = Field(
        default="t", description="t allows for the number of trials being small."
    )

    @property
    def most_rounds(self) -> int:
        return 8 if self.effects == "random" else 5

    @property
    def robust(self) -> bool:
        return self.variance == "robust" or self._needs_robust

    @property
    def settings(self) -> Method:
        return Method(
            one_stage=True,
            pooling="reml" if self.effects == "random" else "common",
            robust=self.robust,
            within=self.centering == "within-site",
        )

    def rounds(self, rows: CohortDefinition) -> int:
        # A sandwich needs residuals, and so the coefficients that the first round gives.
        return 2 + self.method_for(rows).robust if rows.family == "linear" else self.most_rounds

    def rows(self, plan: Variables) -> CohortDefinition:
        rows = self._regression_rows(plan, one_stage=True, intercept=self.intercept == "random")
        if rows.model.intercept and rows.family == "cox":
            raise ValueError(
                'a Cox model has a baseline hazard per site; use intercept = "by-site"'
            )
        if rows.model.intercept and rows.kind.is_whole:
            raise ValueError('each trial has its own thresholds or rate; use intercept = "by-site"')
        if rows.model.intercept and rows.strata:
            raise ValueError('each stratum has its own intercept; use intercept = "by-site"')
        return rows


class Aggregate(Pooling):
    """Meta-analysis of a published table. It asks no site."""

    method: Literal["aggregate"]
    table: str = Field(description="The file of published trials, beside the plan.")
    measure: Annotated[str, AnySpelling] | None = Field(
        default=None, description="The effect to compute from counts or means, or that is given."
    )

    @model_validator(mode="after")
    def _asks_no_site(self) -> Self:
        if self.sites or self.outcome or self.cluster:
            raise ValueError("aggregate reads only its table; remove sites, outcome and cluster")
        if self.compare:
            raise ValueError('to choose among a table\'s arms, use `cohort` or method = "network"')
        self._forbid_handlings()
        return self

    @property
    def most_rounds(self) -> int:
        return 0

    def rows(self, plan: Variables) -> CohortDefinition:
        return CohortDefinition()

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        return []

    def modifier_terms(self, plan: Variables) -> dict[str, list[str]]:
        return {name: [name] for name in self.moderators}
