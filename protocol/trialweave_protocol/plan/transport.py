"""Options and permits of transport to a target population."""

from functools import partial
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from trialweave_protocol.operations.membership import MOST_NEWTON_ROUNDS, ScoreMembership, Tally
from trialweave_protocol.operations.summarise import Evaluate, Summarise
from trialweave_protocol.operations.weigh import (
    MOST_FOLDS,
    Candidate,
    FitArms,
    Level,
    SumArms,
    Weigh,
)
from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.plan.base import Names, Options, Variables
from trialweave_protocol.plan.published import AnySpelling
from trialweave_protocol.plan.targets import Target, TargetSites, TargetTable
from trialweave_protocol.sections import OneOrMore, suggest
from trialweave_protocol.variables import Rows

Measure = Literal[
    "mean-difference", "risk-difference", "survival-difference", "restricted-mean-difference"
]

# These need neither scikit-learn's import nor a compiler, each of which outlasts the analysis.
DEFAULT_LEARNERS: tuple[Candidate, ...] = ("linear", "ridge", "splines")


class Transport(Options):
    """The trials' effect, carried to another population."""

    outcome_types = ("continuous", "binary", "survival")

    method: Literal["transport"]
    target: Target = Field(description="A site's name, { sites, cohort } or { means, n }.")
    covariates: Names | None = Field(
        default=None, description="Those on which trials and target are matched; by default all."
    )
    nuisance: Literal["super-learner", "parametric"] = Field(
        default="super-learner", description="How the outcome is modelled in each trial."
    )
    learners: OneOrMore[Candidate] | None = Field(
        default=None, min_length=1, description="The super learner's candidates."
    )
    weights: Literal["entropy", "logistic", "flexible"] = Field(
        default="entropy", description="How each trial is weighted to the target."
    )
    folds: int = Field(default=5, ge=1, le=MOST_FOLDS, description="For cross-fitting; 1 is none.")
    pooling: Literal["auto", "common", "reml"] = Field(
        default="auto", description="How the trials' transported effects are combined."
    )
    missing_outcomes: Literal["auto", "weight", "ignore"] = Field(
        default="auto", description="Whether to weight for people who lack the outcome."
    )
    small_sites: Literal["pool", "leave-out"] = Field(
        default="pool", description="What becomes of trials too small to answer alone."
    )
    subgroups: Names = Field(
        default=(), description="Categories within whose levels the effect is also given."
    )
    measure: Annotated[Measure, AnySpelling] | None = Field(
        default=None, description="For survival, a difference in survival or in restricted mean."
    )
    horizon: PositiveFloat | None = Field(
        default=None, description="The time at which survival is compared."
    )

    @model_validator(mode="after")
    def _options_go_together(self) -> Self:
        if self.learners and self.nuisance == "parametric":
            raise ValueError('learners need nuisance = "super-learner"')
        if self.table and (self.subgroups or self.weights == "logistic"):
            wanted = "subgroups" if self.subgroups else "logistic weights"
            raise ValueError(f"{wanted} need the target's rows, which a table of means lacks")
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
    def curved(self) -> bool:
        """Whether the weights match more of the target than its means."""
        return self.weights == "flexible" or (self.weights == "entropy" and bool(self.candidates))

    @property
    def restricted_mean(self) -> bool:
        return self.measure == "restricted-mean-difference"

    @property
    def pools(self) -> bool:
        """A pool's sums know nothing of clusters, and stand in for no logistic weights."""
        unable = self.table or self.cluster or self.weights == "logistic"
        return self.small_sites == "pool" and not unable

    @property
    def most_rounds(self) -> int:
        if self.weights == "logistic":
            return 2 + MOST_NEWTON_ROUNDS
        return 3 if (self.curved or self.subgroups) and not self.table else 2

    def rows(self, plan: Variables) -> Rows:
        names = self.covariates
        if self.table:
            for name in set(self.table.covariates) - plan.covariates.keys():
                cure = suggest(name, plan.covariates)
                raise ValueError(f"target.means has {name!r}, which [covariates] lacks; {cure}")
            names = tuple(self.table.covariates) if names is None else names
        if names is not None:
            names = tuple(dict.fromkeys(names + self.subgroups))
        rows = self._rows(plan, names, moderators=self.subgroups, horizon=self.horizon)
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
        self.measure_of(rows)
        return rows

    def measure_of(self, rows: Rows) -> str:
        """The name of the difference that is estimated. A ratio is given beside it."""
        if rows.survival and self.horizon is None:
            raise ValueError("a survival outcome needs `horizon`, in the outcome's unit of time")
        offered = ["risk-difference" if rows.binary else "mean-difference"]
        if rows.survival:
            offered = ["survival-difference", "restricted-mean-difference"]
        if self.measure not in (None, *offered):
            raise ValueError(f"this outcome's measure is {' or '.join(map(repr, offered))}")
        return self.measure or offered[0]

    def target_rows(self, plan: Variables) -> Rows:
        rows = self.rows(plan)
        cohort = dict(sorted(self.people.cohort.items()))
        return Rows(covariates=rows.covariates, moderators=rows.moderators, cohort=cohort)

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows = self.rows(plan)
        trials = partial(Permit.of, analysis=name, rows=rows, sites=self.trial_sites)
        if self.table:
            return [trials(Summarise), trials(Weigh)]
        target = partial(
            Permit.of, analysis=name, rows=self.target_rows(plan), sites=self.target_sites
        )
        populations = 1 + len(subgroup_levels(rows))
        permits = [
            trials(Summarise),
            trials(Tally),
            trials(FitArms, recipients=self.target_sites),
            trials(Weigh, calls=populations),
            target(Summarise),
            target(Tally),
            target(Evaluate, calls=populations),
        ]
        if self.weights == "logistic":
            permits.insert(1, trials(ScoreMembership, calls=MOST_NEWTON_ROUNDS))
            permits.append(target(ScoreMembership, calls=MOST_NEWTON_ROUNDS))
        return permits + [trials(SumArms)] * self.pools


def subgroup_levels(rows: Rows) -> dict[str, Level]:
    return {
        f"{name}[{label}]": Level(name, level)
        for name in rows.moderators
        for level, label in enumerate(rows.covariates[name].level_names)
    }
