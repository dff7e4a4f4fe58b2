"""What a plan's analyses share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.regression_models import Model
from trialweave_protocol.sections import OneOrMore, Section, suggest
from trialweave_protocol.variables import (
    MOST_COVARIATES,
    Covariate,
    Outcome,
    OutcomeType,
    Rows,
    Selection,
    Treatment,
)

Names = OneOrMore[str]


class Variables(Section):
    treatment: Treatment | None = None
    outcome: Outcome | None = None
    cohort: dict[str, Selection] = {}
    covariates: dict[str, Covariate] = Field(default={}, max_length=MOST_COVARIATES)


class Options(Section):
    """One analysis. Its own `outcome` replaces the plan's; its `cohort` does so by column."""

    outcome_types: ClassVar[tuple[OutcomeType, ...]] = ("continuous", "binary")

    method: str
    outcome: Outcome | None = None
    cohort: dict[str, Selection] = {}
    sites: Names | None = Field(default=None, min_length=1)
    cluster: str | None = None

    @abstractmethod
    def rows(self, plan: Variables) -> Rows:
        """What the analysis reads at each trial."""

    @abstractmethod
    def permits(self, name: str, plan: Variables) -> list[Permit]:
        """Every request that the analysis may make."""

    @property
    @abstractmethod
    def most_rounds(self) -> int: ...

    @property
    def trial_sites(self) -> Sites:
        return Sites(only=self.sites)

    @property
    def named_sites(self) -> tuple[str, ...]:
        return self.sites or ()

    def _rows(
        self,
        plan: Variables,
        covariates: Sequence[str] | None,
        *,
        moderators: Sequence[str] = (),
        complete: bool = True,
        horizon: float | None = None,
    ) -> Rows:
        """With `covariates` None, all of the plan's are read."""
        outcome = self.outcome or plan.outcome
        if plan.treatment is None or outcome is None:
            raise ValueError(f"the plan needs a [{'treatment' if outcome else 'outcome'}] section")
        if outcome.type not in self.outcome_types:
            raise ValueError(f"{self.method} needs a {' or '.join(self.outcome_types)} outcome")
        if plan.treatment.column == outcome.column:
            raise ValueError(f"{outcome.column!r} is both the treatment and the outcome")
        if horizon and outcome.type != "survival":
            raise ValueError('horizon needs an outcome of type = "survival"')
        names = list(plan.covariates if covariates is None else covariates)
        for name in names:
            if name not in plan.covariates:
                raise ValueError(
                    f"{name!r} is not in [covariates]; {suggest(name, plan.covariates)}"
                )
            if name in (plan.treatment.column, outcome.column):
                raise ValueError(
                    f"{name!r} is the treatment or outcome; list covariates without it"
                )
        return Rows(
            treatment=plan.treatment,
            outcome=outcome,
            covariates={name: plan.covariates[name] for name in names},
            moderators=tuple(dict.fromkeys(moderators)),
            cohort=dict(sorted((plan.cohort | self.cohort).items())),
            complete=complete,
            cluster=self.cluster,
            sites=self.sites and tuple(sorted(set(self.sites))),
            model=Model(measure="restricted-mean-difference", horizon=horizon)
            if horizon
            else Model(),
        )
