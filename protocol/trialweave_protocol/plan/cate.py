"""Options and permits of conditional average treatment effects."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.allocation import FitAllocation, SumAllocation
from trialweave_protocol.operations.appraise import SumGroups, SumLines, SumModelGroups
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.learn import (
    Borrow,
    Ensemble,
    FitEffect,
    FitLines,
    FitPooled,
    Learner,
)
from trialweave_protocol.operations.losses import FitLosses
from trialweave_protocol.operations.scores import Scores
from trialweave_protocol.operations.surfaces import FitOwn, SumModeration
from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.plan.base import Names, Variables
from trialweave_protocol.plan.differences import Differences

Aggregation = Literal[
    "hierarchical",
    "tan-forest",
    "tan-tree",
    "ensemble-forest",
    "ensemble-tree",
    "ensemble-lasso",
    "stacking",
    "meta-analysis",
    "minimax-regret",
    "trial-indicator",
    "complete-pooling",
    "none",
]

_BORROWING = get_args(Ensemble)
_POOLING = "trial-indicator", "complete-pooling"
_HIERARCHICAL_ROUNDS = 6
_DIAGNOSTIC_ROUNDS = 2


class Cate(Differences):
    searches_covariates = True

    method: Literal["cate"]
    covariates: Names | None = Field(
        default=None, description="Those that the effect may depend on; by default all."
    )
    aggregation: Aggregation = Field(
        default="hierarchical", description="How the trials' information is combined."
    )
    learner: Learner = Field(
        default="auto", description="Each trial's own model, where the aggregation has one."
    )
    borrowers: Names | None = Field(
        default=None, description="The sites that get an ensemble of their own; by default all."
    )
    diagnostics: bool = Field(
        default=True, description="Whether to validate and interpret the model."
    )
    small_sites: Literal["pool", "leave-out"] = Field(
        default="pool", description="What becomes of trials too small to answer alone."
    )

    @model_validator(mode="after")
    def _every_option_has_a_use(self) -> Self:
        named = f'aggregation = "{self.aggregation}"'
        if self.cluster and self.aggregation not in ("hierarchical", "meta-analysis"):
            raise ValueError(
                f"{named} takes people to be independent, so it cannot honour cluster; "
                'use "hierarchical" or "meta-analysis"'
            )
        own = {"hierarchical": ("auto",), "meta-analysis": ("auto", "linear")}
        if self.learner not in own.get(self.aggregation, (self.learner,)):
            raise ValueError(
                f'{named} fits its own model, not learner = "{self.learner}"; remove learner, or '
                'choose an aggregation of local learners, such as "tan-forest"'
            )
        if self.borrowers is not None and not self.borrows:
            raise ValueError(
                f"{named} has no borrowers; remove them, or choose from {', '.join(_BORROWING)}"
            )
        return self

    @property
    def borrows(self) -> bool:
        return self.aggregation in _BORROWING

    @property
    def is_hierarchical(self) -> bool:
        """Across sites, the hierarchical learner stands in for one learner on pooled rows."""
        return self.aggregation in ("hierarchical", *_POOLING)

    @property
    def fits_locally(self) -> bool:
        """Whether it starts from each trial's own learner."""
        return not self.is_hierarchical and self.aggregation != "meta-analysis"

    @property
    def checks_local_models(self) -> bool:
        """Checking them at the other trials shares them, which `borrowers` may forbid."""
        return self.diagnostics and self.fits_locally and self.borrowers is None

    @property
    def borrowing_sites(self) -> Sites:
        return self.trial_sites if self.borrowers is None else Sites(only=self.borrowers)

    @property
    def named_sites(self) -> tuple[str, ...]:
        return super().named_sites + (self.borrowers or ())

    @property
    def most_rounds(self) -> int:
        rounds = _HIERARCHICAL_ROUNDS if self.is_hierarchical else 1 + self.borrows
        return max(rounds, _DIAGNOSTIC_ROUNDS * self.diagnostics)

    def rows(self, plan: Variables) -> CohortDefinition:
        return self._scored_rows(plan, self.covariates)

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        where: dict[str, Any] = {
            "analysis": name,
            "rows": self.rows(plan),
            "sites": self.trial_sites,
            "small_trials": self.small_sites == "pool",
        }
        permits = self._hierarchical_permits(where) if self.is_hierarchical else []
        permits += [Permit.of(Describe, **where), Permit.of(SumAverage, masked=True, **where)]
        permits += [
            Permit.of(FitAllocation, **where),
            Permit.of(SumAllocation, masked=True, **where),
        ]
        permits += self._local_permits(where)
        if self.diagnostics:
            groups = SumModelGroups if self.checks_local_models else SumGroups
            permits += [Permit.of(kind, masked=True, **where) for kind in (SumLines, groups)]
        return list({permit.key: permit for permit in permits}.values())

    def _local_permits(self, where: dict[str, Any]) -> list[Permit]:
        settings: dict[str, Any] = {"learner": self.learner}
        if self.aggregation in _POOLING:
            settings["indicator"] = self.aggregation == "trial-indicator"
            return [Permit.of(FitPooled, settings=settings, **where)]
        if self.aggregation == "meta-analysis":
            return [Permit.of(FitLines, **where)]
        permits = [Permit.of(FitEffect, settings=settings, **where)] if self.fits_locally else []
        if self.borrows:
            settings["ensemble"] = self.aggregation
            borrowing: dict[str, Any] = where | {"sites": self.borrowing_sites}
            permits.append(Permit.of(Borrow, settings=settings, **borrowing))
        return permits

    def _hierarchical_permits(self, where: dict[str, Any]) -> list[Permit]:
        fixed = [Permit.of(FitOwn, **where), Permit.of(SumModeration, masked=True, **where)]
        # Two totals are for the prognosis and three for the effect. Then come the deviations.
        steered = [Permit.of(Scores, masked=True, calls=5, **where), Permit.of(Scores, **where)]
        return fixed if self.cluster else [*fixed, Permit.of(FitLosses, **where), *steered]
