"""Options and permits of conditional average treatment effects."""

from collections import Counter
from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from trialweave_protocol.operations.appraise import Sketch, Stratify
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.operations.base import Request
from trialweave_protocol.operations.learn import Borrow, Ensemble, FitEffect, FitPooled, Learner
from trialweave_protocol.operations.surfaces import (
    HIERARCHICAL_CALLS,
    Describe,
    Deviate,
    Propose,
    ReportSurface,
    SumSurface,
)
from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.plan.base import Names, Options, Variables
from trialweave_protocol.variables import Rows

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
Calls = dict[type[Request[Any]], int]

_BORROWING = get_args(Ensemble)
_DIAGNOSTIC_ROUNDS = 3
# The rounds and calls of the aggregations that do not start from each trial's own learner.
_OWN_ROUTES: dict[str, tuple[int, Calls]] = {
    "hierarchical": (5, HIERARCHICAL_CALLS),
    "trial-indicator": (5, {**HIERARCHICAL_CALLS, FitPooled: 1}),
    "complete-pooling": (
        3,
        {Describe: 1, Propose: 1, SumSurface: 1, ReportSurface: 1, FitPooled: 1},
    ),
    "meta-analysis": (2, {Describe: 1, Deviate: 1}),
}


class Cate(Options):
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
    def fits_locally(self) -> bool:
        """Whether it starts from each trial's own learner."""
        return self.aggregation not in _OWN_ROUTES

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
        rounds = 1 + self.borrows if self.fits_locally else _OWN_ROUTES[self.aggregation][0]
        return max(rounds, _DIAGNOSTIC_ROUNDS * self.diagnostics)

    def rows(self, plan: Variables) -> Rows:
        return self._rows(plan, self.covariates, complete=False)

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows, nobody = self.rows(plan), Sites(only=())
        shared = self.borrows or self.checks_local_models
        recipients = {
            FitEffect: self.borrowing_sites if shared else nobody,
            Sketch: self.trial_sites,
        }
        return [
            Permit.of(
                request,
                analysis=name,
                rows=rows,
                sites=self.borrowing_sites if request is Borrow else self.trial_sites,
                recipients=recipients.get(request, nobody),
                calls=calls,
            )
            for request, calls in self._calls().items()
        ]

    def _calls(self) -> Calls:
        calls: Counter[type[Request[Any]]] = Counter()
        if self.small_sites == "pool":
            calls[SumAverage] = 1
        if not self.fits_locally:
            calls.update(_OWN_ROUTES[self.aggregation][1])
        elif self.borrows:
            calls.update([FitEffect, Borrow])
        else:
            calls.update([FitEffect] if self.aggregation == "none" else [FitEffect, Describe])
        if self.diagnostics:
            # One regression is the projection and one the test, which the default has already.
            regressions = 1 + (self.aggregation != "hierarchical")
            calls.update(
                {Sketch: 1, Stratify: 1, SumSurface: regressions, ReportSurface: regressions}
            )
            calls[Describe] = 1
        return dict(calls)
