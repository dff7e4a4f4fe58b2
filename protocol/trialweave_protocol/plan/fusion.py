"""Options and permits of combining trials with an observational site."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.contrasts import Contrast, ContrastBriefly
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.observational import FitObservational, ProposeModifiers
from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.plan.base import Names, Variables
from trialweave_protocol.plan.differences import Differences
from trialweave_protocol.sections import suggest

Estimator = Literal[
    "auto",
    "shrinkage",
    "propensity-strata",
    "adaptive",
    "elastic",
    "confounding-function",
    "kallus",
    "r-learner",
    "cornet",
]

_OWN_KEYS: dict[str, Estimator] = {
    "bias_varies_with": "confounding-function",
    "combination": "propensity-strata",
}
_UNCLUSTERED = ("propensity-strata", "cornet")


class Fusion(Differences):
    searches_covariates = True

    method: Literal["fusion"]
    observational: str = Field(description="The site where treatment was not randomised.")
    moderators: Names | None = Field(
        default=None, description="The covariates that the effect may vary by; else confounders."
    )
    confounders: Names | None = Field(
        default=None, description="The covariates to adjust for, beside the moderators; else all."
    )
    estimator: Estimator = Field(default="auto", description="How the two sources are combined.")
    small_sites: Literal["pool", "leave-out"] = Field(
        default="pool", description="What becomes of trials too small to answer alone."
    )
    bias_varies_with: Names | None = Field(
        default=None,
        description="For confounding-function: the bias is linear in these, or else constant.",
    )
    combination: Literal["dynamic", "weighted", "spiked-in"] | None = Field(
        default=None,
        description="For propensity-strata: how a stratum's sources are mixed; else dynamic.",
    )

    @model_validator(mode="after")
    def _every_option_has_a_use(self) -> Self:
        if self.observational in (self.sites or ()):
            raise ValueError(
                f"{self.observational!r} is the observational site; sites lists the trials alone"
            )
        for key, estimator in _OWN_KEYS.items():
            if getattr(self, key) is not None and self.estimator != estimator:
                raise ValueError(f'{key} needs estimator = "{estimator}"')
        if self.cluster and self.estimator in _UNCLUSTERED:
            raise ValueError(
                f'estimator = "{self.estimator}" takes people to be independent, so it cannot '
                'honour cluster; use "auto"'
            )
        return self

    @property
    def fitted(self) -> list[Estimator]:
        """The published estimators that the analysis needs."""
        if self.estimator != "auto":
            return [self.estimator]
        unfit = ("auto", *(_UNCLUSTERED if self.cluster else ()))
        return [name for name in get_args(Estimator) if name not in unfit]

    @property
    def most_rounds(self) -> int:
        return 2

    @property
    def named_sites(self) -> tuple[str, ...]:
        return (*super().named_sites, self.observational)

    @property
    def observational_sites(self) -> Sites:
        return Sites(only=(self.observational,))

    def moderating(self, plan: Variables) -> tuple[str, ...]:
        chosen = self.confounders if self.moderators is None else self.moderators
        return tuple(dict.fromkeys(plan.covariates if chosen is None else chosen))

    def modifier_terms(self, plan: Variables) -> dict[str, list[str]]:
        terms = super().modifier_terms(plan)
        return {name: terms[name] for name in self.moderating(plan)}

    def rows(self, plan: Variables) -> CohortDefinition:
        """The moderators come first, so that a model of them reads profiles that hold no more."""
        confounders = plan.covariates if self.confounders is None else self.confounders
        names = list(dict.fromkeys([*self.moderating(plan), *confounders]))
        for name in self.bias_varies_with or ():
            if name not in names:
                raise ValueError(
                    f"{name!r} in bias_varies_with is no moderator or confounder; "
                    + suggest(name, names)
                )
        return self._scored_rows(plan, names)

    def observational_rows(self, plan: Variables) -> CohortDefinition:
        """The plan's chance of treatment, strata and randomised unit belong to the trials alone."""
        rows = self.rows(plan)
        changes = {
            "treatment": rows.treatment
            and rows.treatment.model_copy(update={"probability": None, "strata": ()}),
            "moderators": self.moderating(plan),
            "cluster": None,
            "sites": None,
            "observational": True,
        }
        return rows.model_copy(update=changes)

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows = self.rows(plan)
        trials: dict[str, Any] = {"analysis": name, "rows": rows, "sites": self.trial_sites}
        site: dict[str, Any] = trials | {
            "rows": self.observational_rows(plan),
            "sites": self.observational_sites,
        }
        settings = {
            "estimators": self.fitted,
            "alone": self.estimator != "auto",
            "bias_varies_with": [
                list(rows.covariates).index(n) for n in self.bias_varies_with or ()
            ],
        }
        pooled = {"masked": True, "small_trials": self.small_sites == "pool"}
        return [
            Permit.of(Describe, **trials),
            Permit.of(
                ProposeModifiers, settings={"moderators": len(self.moderating(plan))}, **trials
            ),
            Permit.of(Contrast, settings=settings, **trials),
            Permit.of(Contrast, settings=settings, **trials | pooled),
            Permit.of(ContrastBriefly, settings=settings, **trials),
            Permit.of(Describe, **site),
            Permit.of(FitObservational, settings={"network": "cornet" in self.fitted}, **site),
            Permit.of(Contrast, settings=settings, **site),
        ]
