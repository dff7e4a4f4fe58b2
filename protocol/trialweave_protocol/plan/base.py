"""What a plan's analyses share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Field, PrivateAttr, StrictBool

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.missing import MissingCovariates, MissingOutcomes
from trialweave_protocol.outcomes import KINDS
from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.regression_models import Model
from trialweave_protocol.sections import OneOrMore, Section, spelt, suggest
from trialweave_protocol.variables import MOST_COVARIATES, Covariate, Outcome, Selection, Treatment

Names = OneOrMore[str]
Direction = Literal["increases", "decreases", "none"]


def _in_any_case(given: Any) -> Any:
    return spelt(given, get_args(Direction))


class Modifier(NamedTuple):
    """A term whose interaction with treatment is examined. None is for "not stated"."""

    variable: str
    term: str
    prespecified: bool | None
    expected: Direction | None


class Variables(Section):
    treatment: Treatment | None = None
    outcome: Outcome | None = None
    cohort: dict[str, Selection] = Field(
        default={}, description="Who is analysed: by column, the allowed values or { min, max }."
    )
    covariates: dict[str, Covariate] = Field(
        default={}, max_length=MOST_COVARIATES, description="The baseline variables, by column."
    )


class Options(Section):
    """One analysis. Its own `outcome` replaces the plan's; its `cohort` does so by column."""

    covariate_handlings: ClassVar[tuple[MissingCovariates, ...]] = ("keep", "drop")
    outcome_handlings: ClassVar[tuple[MissingOutcomes, ...]] = ("auto", "weight", "ignore")
    searches_covariates: ClassVar[bool] = False  # for modifiers, as learners do

    method: str
    outcome: Outcome | None = Field(default=None, description="In place of the plan's outcome.")
    cohort: dict[str, Selection] = Field(
        default={}, description="Filters that replace the plan's, column by column."
    )
    sites: Names | None = Field(
        default=None, min_length=1, description="The sites whose trials take part; by default all."
    )
    cluster: str | None = Field(default=None, description="The column of the randomised unit.")
    prespecified: StrictBool | Names | None = Field(
        default=None,
        description="Whether it was chosen before the data were seen, or the modifiers that were.",
    )
    expected: dict[str, Annotated[Direction, BeforeValidator(_in_any_case)]] = Field(
        default={},
        description="By modifier or term, how treated minus control should move as it rises.",
    )
    compare: Names | None = Field(
        default=None, description="The two arms that it compares, the control last."
    )
    missing_covariates: MissingCovariates = Field(
        default="keep", description="What becomes of people who lack a covariate."
    )
    missing_outcomes: MissingOutcomes = Field(
        default="auto", description="How to allow for people who lack the outcome."
    )
    _observational: tuple[str, ...] = PrivateAttr(default=())

    @abstractmethod
    def rows(self, plan: Variables) -> CohortDefinition:
        """What the analysis reads at each trial."""

    @abstractmethod
    def permits(self, name: str, plan: Variables) -> list[Permit]:
        """Every request that the analysis may make."""

    @property
    @abstractmethod
    def most_rounds(self) -> int: ...

    def treatment(self, plan: Variables) -> Treatment | None:
        """The arms that the analysis reads."""
        if plan.treatment is None:
            return None
        arms = list(plan.treatment.named)
        if self.compare is None and len(arms) > 2:
            raise ValueError(
                f'the plan has {len(arms)} arms; add compare = ["{arms[1]}", "{arms[0]}"] or '
                'another pair, or use method = "network"'
            )
        pair = [spelt(name, arms) for name in self.compare or ()] or arms[::-1]
        for name in pair:
            if name not in arms:
                raise ValueError(f"compare: there is no arm {name!r}; {suggest(name, arms)}")
        if len(pair) != 2 or pair[0] == pair[1]:
            raise ValueError("compare needs two different arms, the control last")
        return plan.treatment.between(*pair)

    @property
    def trial_sites(self) -> Sites:
        """Another analysis's observational site is no trial, unless `sites` names it."""
        return Sites(only=self.sites, without=() if self.sites else self._observational)

    def set_apart(self, observational: Sequence[str]) -> None:
        self._observational = tuple(observational)

    @property
    def named_sites(self) -> tuple[str, ...]:
        return self.sites or ()

    def modifier_terms(self, plan: Variables) -> dict[str, list[str]]:
        """The terms of each variable by which the effect is examined."""
        rows = self.rows(plan)
        names = rows.moderators or (rows.covariates if self.searches_covariates else ())
        return {name: rows.covariates[name].terms(name) for name in names}

    def modifiers(self, plan: Variables) -> list[Modifier]:
        terms, stated = self.modifier_terms(plan), self.prespecified
        for name in stated if isinstance(stated, tuple) else ():
            if name not in terms:
                raise ValueError(f"prespecified: {name!r} is no modifier; {suggest(name, terms)}")
        known = dict.fromkeys(key for name, own in terms.items() for key in (name, *own))
        for key in self.expected.keys() - known.keys():
            raise ValueError(f"expected: {key!r} is no modifier; {suggest(key, known)}")
        return [
            Modifier(
                name,
                term,
                name in stated if isinstance(stated, tuple) else stated,
                self.expected.get(term, self.expected.get(name)),
            )
            for name, own in terms.items()
            for term in own
        ]

    def _outcome_handlings(self, outcome: Outcome) -> list[MissingOutcomes]:
        """Those that suit the method and the outcome."""
        return [each for each in self.outcome_handlings if each in KINDS[outcome.type].handlings]

    def _clashes(self, handling: str, outcome: Outcome) -> bool:
        """Whether another of the options rules it out. That has a message of its own."""
        return False

    def _require_handlings(self, outcome: Outcome) -> None:
        offers: dict[str, Sequence[str]] = {
            "missing_covariates": self.covariate_handlings,
            "missing_outcomes": self._outcome_handlings(outcome),
        }
        for key, offered in offers.items():
            if (given := getattr(self, key)) not in offered:
                cures = [each for each in offered if not self._clashes(each, outcome)]
                raise ValueError(
                    f'{key} = "{given}" is not for {self.method} with {outcome.type} outcomes; use '
                    + " or ".join(cures)
                )

    def _forbid_handlings(self) -> None:
        if (self.missing_covariates, self.missing_outcomes) != ("keep", "auto"):
            raise ValueError(
                "a published table has no people to keep, weight or impute; remove "
                "missing_covariates and missing_outcomes"
            )

    def _rows(
        self,
        plan: Variables,
        covariates: Sequence[str] | None,
        *,
        moderators: Sequence[str] = (),
        horizon: float | None = None,
    ) -> CohortDefinition:
        """With `covariates` None, all of the plan's are read."""
        outcome = self.outcome or plan.outcome
        if plan.treatment is None or outcome is None:
            raise ValueError(f"the plan needs a [{'treatment' if outcome else 'outcome'}] section")
        if plan.treatment.column in (outcome.column, *outcome.visits.values()):
            raise ValueError(f"{plan.treatment.column!r} is both the treatment and the outcome")
        if horizon and not KINDS[outcome.type].has_follow_up:
            raise ValueError('horizon needs an outcome of type = "survival"')
        self._require_handlings(outcome)
        names = list(plan.covariates if covariates is None else covariates)
        for name in names:
            if name not in plan.covariates:
                raise ValueError(
                    f"{name!r} is not in [covariates]; {suggest(name, plan.covariates)}"
                )
            source = plan.covariates[name].column or name
            if {name, source} & {plan.treatment.column, outcome.column} or (
                (outcome.any_of or outcome.visits) and source in outcome.columns
            ):
                raise ValueError(
                    f"{name!r} is the treatment or outcome; list covariates without it"
                )
        return CohortDefinition(
            treatment=self.treatment(plan),
            outcome=outcome,
            covariates={name: plan.covariates[name] for name in names},
            moderators=tuple(dict.fromkeys(moderators)),
            cohort=dict(sorted((plan.cohort | self.cohort).items())),
            complete=self.missing_covariates == "drop",
            imputes_covariates=self.missing_covariates == "impute",
            missing_outcomes=self.missing_outcomes,
            cluster=self.cluster,
            sites=self.sites and tuple(sorted(set(self.sites))),
            model=Model(measure="restricted-mean-difference", horizon=horizon)
            if horizon
            else Model(),
        )
