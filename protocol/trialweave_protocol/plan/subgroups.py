"""Options and permits of the subgroup forest plot."""

from typing import Annotated, Any, Literal

from pydantic import Field

from trialweave_protocol.bands import band_names
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.layout import has_pseudo_values
from trialweave_protocol.missing import MOST_AUXILIARY
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.levels import SumLevels
from trialweave_protocol.operations.subgroups import SubgroupScores
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan.base import Names, Variables
from trialweave_protocol.plan.measured import Measured, at_baseline
from trialweave_protocol.plan.meta import OneStage
from trialweave_protocol.sections import OneOrMore, suggest
from trialweave_protocol.variables import MOST_LEVELS

_Cuts = Annotated[OneOrMore[float], Field(min_length=1, max_length=MOST_LEVELS - 1)]
_OWN = {"method", "moderators", "cuts", "prespecified", "expected", "missing_covariates"}


class Subgroups(Measured):
    """The effect at each level of each moderator, one moderator at a time."""

    covariate_handlings = ("keep",)
    outcome_handlings = ("auto", "ignore")

    method: Literal["subgroups"]
    moderators: Names | None = Field(
        default=None, min_length=1, description="Variables that make subgroups; by default all."
    )
    cuts: dict[str, _Cuts] = Field(
        default={}, description="By number, where its bands start; by default near its tertiles."
    )
    small_sites: Literal["pool", "leave-out"] = Field(
        default="pool", description="Whether trials too small for a row add to the masked totals."
    )

    @property
    def most_rounds(self) -> int:
        return 5

    def overall(self, plan: Variables) -> OneStage:
        """The analysis of everyone. Each level's is the same model."""
        shared = {name: getattr(self, name) for name in self.model_fields_set - _OWN}
        own = {"method": "one-stage", "effects": "common", "times": ()}
        options = OneStage.model_validate(shared | own)
        options.set_apart(self._observational)
        if has_pseudo_values(rows := options.rows(plan)):
            # Censoring may depend on any covariate, not only on those that make subgroups.
            names = dict.fromkeys([*(self.moderators or ()), *at_baseline(plan, rows)])
            options = options.model_copy(update={"auxiliary": tuple(names)[:MOST_AUXILIARY]})
        # Levels may differ in their spread, which a linear model's own variance would not allow.
        linear = rows.family == "linear"
        return options.model_copy(update={"variance": "robust"}) if linear else options

    def rows(self, plan: Variables) -> CohortDefinition:
        names = list(dict.fromkeys(self.moderators or plan.covariates))
        if not names:
            raise ValueError("subgroups needs a variable in [covariates]")
        if outcome := self.outcome or plan.outcome:
            self._require_handlings(outcome)  # before the regression can advise its own
        # Not as a regression's moderators, which a site's file must have.
        overall = self.overall(plan).rows(plan)
        others = tuple(name for name in overall.auxiliary if name not in names)
        read = self._rows(plan, [*names, *others])
        numbers = [name for name in names if not read.covariates[name].levels]
        for name, cuts in self.cuts.items():
            if name not in numbers:
                raise ValueError(
                    f"cuts: {name!r} is no number among the moderators; {suggest(name, numbers)}"
                )
            band_names(cuts)
        return read.model_copy(update={"model": overall.model, "auxiliary": others})

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows, overall = self.rows(plan), self.overall(plan)
        scope: dict[str, Any] = {"analysis": name, "rows": rows, "sites": self.trial_sites}
        scores = Permit.of(
            SubgroupScores,
            masked=True,
            settings={"robust": self.robust(plan), "cuts": self.cuts},
            calls=self.most_rounds,
            small_trials=self.small_sites == "pool",
            **scope,
        )
        described = [Permit.of(Describe, **scope)] * bool(self.uncut(plan))
        shown = [each for each in overall.permits(name, plan) if each.kind is not SumLevels]
        return [scores, *described, *shown]

    def robust(self, plan: Variables) -> bool:
        """Whether the levels' variances are. They may differ in a count's overdispersion too."""
        return self.overall(plan).robust or self.rows(plan).family == "negative-binomial"

    def uncut(self, plan: Variables) -> list[str]:
        """The numbers whose cuts come from the trials' released distributions."""
        covariates = self.rows(plan).modelled
        return [name for name, each in covariates.items() if not (each.levels or name in self.cuts)]

    def modifier_terms(self, plan: Variables) -> dict[str, list[str]]:
        """Each is tested once, over all its levels."""
        return {name: [name] for name in self.rows(plan).modelled}
