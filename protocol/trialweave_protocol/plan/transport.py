"""Options and permits of transport to a target population."""

import math
from functools import partial
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.missing import MissingCovariates, MissingOutcomes
from trialweave_protocol.operations.curves import WeighCurves
from trialweave_protocol.operations.membership import Relate, Tally, Tilt
from trialweave_protocol.operations.summarise import (
    MOST_FOLDS,
    Candidate,
    Level,
    Pooling,
    Published,
    Recipe,
    Summarise,
    WeightsMethod,
)
from trialweave_protocol.operations.weigh import AverageArms, FitArms, Weigh, WeighAlone
from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.plan.base import Names, Variables
from trialweave_protocol.plan.curves import Times, curve_permits
from trialweave_protocol.plan.differences import Differences
from trialweave_protocol.plan.targets import Target, TargetSites, TargetTable
from trialweave_protocol.sections import OneOrMore, spelt, suggest
from trialweave_protocol.variables import Outcome

# These need neither scikit-learn's import nor a compiler, each of which outlasts the analysis.
DEFAULT_LEARNERS: tuple[Candidate, ...] = ("linear", "ridge", "splines")

_SYNONYMS = {"auto": "keep", "predict": "impute", "exclude": "drop"}
_MissingCovariates = Annotated[
    MissingCovariates,
    BeforeValidator(
        lambda given: _SYNONYMS.get(str(spelt(given, _SYNONYMS)), given),
        json_schema_input_type=MissingCovariates | Literal["auto", "predict", "exclude"],
    ),
]


class Transport(Differences):
    """The trials' effect, carried to another population."""

    preferred = "survival-difference"
    covariate_handlings = get_args(MissingCovariates)

    method: Literal["transport"]
    target: Target = Field(description="A site's name, { sites, cohort, weights } or { means, n }.")
    covariates: Names | None = Field(
        default=None, description="Those on which trials and target are matched; by default all."
    )
    nuisance: Literal["super-learner", "parametric"] = Field(
        default="super-learner", description="How the outcome is modelled."
    )
    learners: OneOrMore[Candidate] | None = Field(
        default=None, min_length=1, description="The super learner's candidates."
    )
    weights: WeightsMethod = Field(
        default="entropy", description="How the trials are weighted to the target."
    )
    folds: int = Field(default=5, ge=1, le=MOST_FOLDS, description="For cross-fitting; 1 is none.")
    pooling: Pooling = Field(default="auto", description="`reml` gives the trials random effects.")
    missing_covariates: _MissingCovariates = Field(
        default="keep", description="What becomes of people who lack a covariate."
    )
    small_sites: Literal["pool", "leave-out"] = Field(
        default="pool", description="What becomes of trials too small to answer alone."
    )
    subgroups: Names = Field(
        default=(), description="Categories within whose levels the effect is also given."
    )
    times: Times = None

    @model_validator(mode="after")
    def _options_go_together(self) -> Self:
        if self.learners and self.nuisance == "parametric":
            raise ValueError('learners need nuisance = "super-learner"')
        if self.table and (self.subgroups or self.weights == "logistic"):
            wanted = "subgroups" if self.subgroups else "logistic weights"
            raise ValueError(f"{wanted} need the target's rows, which a table of means lacks")
        if self.table and self.weights == "learned":
            raise ValueError("learned weights need the target's rows, which a table of means lacks")
        if self.weights == "logistic" and (self.subgroups or self.missing_outcomes == "weight"):
            wanted = "subgroups" if self.subgroups else "weighting for missing outcomes"
            raise ValueError(f'for {wanted}, use weights = "entropy" or "flexible"')
        return self

    @property
    def table(self) -> TargetTable | None:
        return self.target if isinstance(self.target, TargetTable) else None

    @property
    def people(self) -> TargetSites:
        """The target's sites and filter. A table has neither."""
        if isinstance(self.target, TargetSites):
            return self.target
        return TargetSites(sites=self.target if isinstance(self.target, str) else None)

    @property
    def trial_sites(self) -> Sites:
        targets = () if self.people.outcomes else self.people.sites or ()
        return Sites(only=self.sites, without=(*super().trial_sites.without, *targets))

    @property
    def target_sites(self) -> Sites:
        if self.table:
            return Sites(only=())
        apart = self.people.sites is None and not self.people.outcomes
        return Sites(only=self.people.sites, without=(self.sites or ()) if apart else ())

    @property
    def named_sites(self) -> tuple[str, ...]:
        return (*super().named_sites, *(self.people.sites or ()))

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        if self.nuisance == "parametric":
            return ()
        return tuple(dict.fromkeys(self.learners or DEFAULT_LEARNERS))

    @property
    def textbook(self) -> bool:
        """Whether it is one of Zhang's estimators, to which `auto` adds nothing."""
        return not self.candidates or self.weights in ("logistic", "learned")

    @property
    def by_arm(self) -> bool:
        auto = not self.textbook or self.weights == "flexible"
        return auto if self.missing_outcomes == "auto" else self.missing_outcomes == "weight"

    @property
    def fills_covariates(self) -> bool:
        return self.missing_covariates != "drop"

    @property
    def most_steps(self) -> int:
        """Of Newton's method. The doubly robust estimate makes up for what a few steps leave."""
        return 20 if self.textbook else 4

    @property
    def most_rounds(self) -> int:
        return self.most_steps + 2 - bool(self.table) + (self.pooling == "reml")

    def _outcome_handlings(self, outcome: Outcome) -> list[MissingOutcomes]:
        """Weighting needs only the people who have the outcome, of whatever type it is."""
        return list(self.outcome_handlings)

    def _clashes(self, handling: str, outcome: Outcome) -> bool:
        return handling == "weight" and self.weights == "logistic"

    def modifier_terms(self, plan: Variables) -> dict[str, list[str]]:
        return {name: plan.covariates[name].terms(name) for name in self.rows(plan).moderators}

    def rows(self, plan: Variables) -> CohortDefinition:
        names = self.covariates
        if self.table:
            for name in set(self.table.covariates) - plan.covariates.keys():
                cure = suggest(name, plan.covariates)
                raise ValueError(f"target.means has {name!r}, which [covariates] lacks; {cure}")
            names = tuple(self.table.covariates) if names is None else names
        if names is not None:
            names = tuple(dict.fromkeys(names + self.subgroups))
        rows = self._scored_rows(plan, names, self.subgroups)
        if not rows.covariates:
            raise ValueError("transport needs at least one covariate; add it to [covariates]")
        categories = [name for name, each in rows.covariates.items() if each.levels]
        for name in set(self.subgroups) - set(categories):
            raise ValueError(
                f"subgroups must be categories, and {name!r} is not (for a range of a number, "
                f"give the target a cohort); {suggest(name, categories)}"
            )
        if self.table:
            self.table.moments(rows.covariates)
        if self.missing_outcomes == "weight":
            # Each arm's people with an outcome are weighted to the target, and nobody else is read.
            return rows.model_copy(update={"missing_outcomes": "ignore"})
        return rows

    def target_rows(self, plan: Variables) -> CohortDefinition:
        rows = self.rows(plan)
        cohort = dict(sorted(self.people.cohort.items()))
        return CohortDefinition(
            covariates=rows.covariates,
            cohort=cohort,
            complete=rows.complete,
            weights=self.people.weights,
            sites=self.people.sites and tuple(sorted(set(self.people.sites))),
        )

    def recipe(self, rows: CohortDefinition) -> Recipe:
        table = None
        if self.table:
            means, sds = zip(*self.table.moments(rows.covariates), strict=True)
            known = tuple(None if math.isnan(each) else each for each in sds)
            table = Published(n=self.table.n, means=means, sds=known)
        return Recipe(
            weights=self.weights,
            by_arm=self.by_arm,
            learners=self.candidates,
            folds=self.folds,
            pooling=self.pooling,
            table=table,
        )

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows, steps = self.rows(plan), self.most_steps
        recipe, small = self.recipe(rows), self.small_sites == "pool"
        trials = partial(
            Permit.of, analysis=name, rows=rows, sites=self.trial_sites, small_trials=small
        )
        target = partial(
            Permit.of, analysis=name, rows=self.target_rows(plan), sites=self.target_sites
        )
        whole = {"recipe": recipe}
        of_trials = [trials(Summarise), trials(WeighAlone, settings=whole)]
        of_target = [target(Summarise), target(Tally, masked=True, settings=whole)]
        of_trials.append(trials(Relate, masked=True, settings=whole))
        of_target.append(target(Relate, masked=True, settings=whole))
        if not self.table:
            of_trials.append(trials(Tally, masked=True, settings=whole))
        for within in (None, *subgroup_levels(rows).values()):
            summed: dict[str, Any] = {"masked": True, "settings": whole | {"within": within}}
            of_trials += [trials(kind, calls=steps, **summed) for kind in (Tilt, FitArms)]
            of_trials.append(trials(Weigh, **summed))
            of_target.append(target(Tilt, calls=steps if recipe.logistic else 1, **summed))
            of_target.append(target(AverageArms, **summed))
        scope = {"analysis": name, "sites": self.trial_sites, "small_trials": small}
        of_trials += curve_permits(WeighCurves, self.times, rows, whole, **scope)
        return of_trials + ([] if self.table else of_target)


def subgroup_levels(rows: CohortDefinition) -> dict[str, Level]:
    return {
        f"{name}[{label}]": Level(name, level)
        for name in rows.moderators
        for level, label in enumerate(rows.covariates[name].level_names)
    }
