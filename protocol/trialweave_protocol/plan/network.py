"""Options and permits of network meta-analysis."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.arms import ArmScores, CompareArms
from trialweave_protocol.operations.products import Gauge, Method
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan.base import Variables
from trialweave_protocol.plan.meta import Regression
from trialweave_protocol.plan.published import AnySpelling, Columns
from trialweave_protocol.sections import spelt, suggest
from trialweave_protocol.variables import Treatment


class NetworkColumns(Columns):
    """The table's name for each. One that is left out is looked for under its own name."""

    arm: str | None = Field(default=None, description="With a row per arm, its name.")
    events: str | None = Field(default=None, description="The arm's events.")
    exposure: str | None = Field(default=None, description="The arm's time at risk.")
    mean: str | None = Field(default=None, description="The arm's mean.")
    sd: str | None = Field(default=None, description="The arm's standard deviation.")
    treated: str | None = Field(default=None, description="With a row per contrast, one arm.")
    control: str | None = Field(default=None, description="The arm that it is set against.")
    se_control: str | None = Field(
        default=None, description="The standard error of a control arm that contrasts share."
    )


class Network(Regression):
    """Each trial's contrasts among the arms that it has, pooled over a network of arms."""

    # Trials have different control arms, so there is no one reference to jump to.
    outcome_handlings = ("auto", "weight", "impute", "ignore")

    method: Literal["network"]
    reference: str | None = Field(
        default=None, description="The arm that the others are set against; by default the first."
    )
    columns: NetworkColumns = Field(
        default=NetworkColumns(), description="The table's name for each column."
    )
    measure: Annotated[str, AnySpelling] | None = Field(  # type: ignore[assignment]
        default=None,
        description="By default a mean difference, log odds ratio or log hazard ratio.",
    )
    pooling: Literal["reml", "dl", "common"] = Field(
        default="reml", description="How heterogeneity is estimated; common assumes none."
    )
    interval: Literal["hksj", "wald"] = Field(
        default="hksj", description="hksj allows for the number of trials being small."
    )
    better: Literal["lower", "higher"] | None = Field(
        default=None, description="Which end of the measure ranks first; by default the outcome's."
    )

    @model_validator(mode="after")
    def _is_of_all_arms(self) -> Self:
        if self.compare:
            raise ValueError("a network compares every pair; in place of compare, set `reference`")
        if self.splines:
            raise ValueError("splines are for two-stage and one-stage; use `cuts` in [covariates]")
        if self.columns.term or self.columns.subgroup or self.columns.covariances:
            raise ValueError(
                "a network's table has one outcome, and no term, subgroup or covariances"
            )
        return self

    @property
    def most_rounds(self) -> int:
        return 5

    def rounds(self, rows: CohortDefinition) -> int:
        """One may go to the gauge. A linear model without slopes needs a single step."""
        return 2 if rows.family == "linear" and not rows.terms else self.most_rounds

    @property
    def settings(self) -> Method:
        return Method(one_stage=False, pooling=self.pooling, robust=self.variance != "model")

    def asks_sites(self, plan: Variables) -> bool:
        described = plan.treatment and (self.outcome or plan.outcome)
        return bool(described or self.sites or not self.table)

    def treatment(self, plan: Variables) -> Treatment | None:
        if plan.treatment is None:
            return None
        named = {"arms": plan.treatment.named, "treated": (), "control": (), "probability": None}
        return plan.treatment.model_copy(update=named)

    def rows(self, plan: Variables) -> CohortDefinition:
        if self.asks_sites(plan):
            return self._regression_rows(plan)
        if self.moderators or self.adjust or self.cluster:
            raise ValueError(
                "moderators, adjust and cluster need sites, with [treatment] and [outcome]; a "
                "table cannot show how effects vary within trials"
            )
        self._forbid_handlings()
        return CohortDefinition()

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows = self.rows(plan)
        if rows.treatment is None:
            return []
        arms, reference = rows.treatment.named, self.reference
        if reference and not self.table and spelt(reference, arms) not in arms:
            raise ValueError(
                f"reference: there is no arm {reference!r}; {suggest(reference, arms)}"
            )
        scope: dict[str, Any] = {"analysis": name, "rows": rows, "sites": self.trial_sites}
        fits = {"robust": self.method_for(rows).robust}
        return [
            Permit.of(CompareArms, settings=fits, **scope),
            *[Permit.of(Gauge, masked=True, **scope)] * (self.small_sites == "pool"),
            Permit.of(
                ArmScores,
                masked=True,
                settings=fits | {"random": self.pooling != "common"},
                calls=self.rounds(rows) - 1,
                small_trials=self.small_sites == "pool",
                **scope,
            ),
            *self._curves(scope),
        ]
