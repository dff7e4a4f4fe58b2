"""Which people an analysis reads, and which of their variables."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import (
    AfterValidator,
    Field,
)

from trialweave_protocol.missing import IMPUTATIONS, MOST_IMPUTATIONS, MissingOutcomes
from trialweave_protocol.outcomes import KINDS
from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.outcomes.scales import Scale
from trialweave_protocol.regression_models import (
    Family,
    Measure,
    Model,
    spline_columns,
    spline_terms,
)
from trialweave_protocol.variables import MOST_COVARIATES, Covariate, Outcome, Selection, Treatment
from trialweave_protocol.wire import Floats, Wire
from trialweave_protocol.wording import Worded

_UNWORDED = AfterValidator(Worded.unworded)


class CohortDefinition(Wire):
    """Which people an operation reads, and which of their variables.

    A target population has covariates alone.
    """

    treatment: Annotated[Treatment, _UNWORDED] | None = None
    outcome: Annotated[Outcome, _UNWORDED] | None = None
    covariates: dict[str, Annotated[Covariate, _UNWORDED]] = Field(
        default={}, max_length=MOST_COVARIATES
    )
    moderators: tuple[str, ...] = ()  # the covariates whose interactions with treatment leave
    cohort: dict[str, Selection] = {}
    complete: bool = True  # whether a missing covariate excludes a person
    cluster: str | None = None  # the column of the randomised unit
    weights: str | None = None  # the column of a target's sampling weights
    model: Model = Model()
    # Where given, so that a masked sum over these sites is not one over all.
    sites: tuple[str, ...] | None = None
    observational: bool = False  # treatment was not randomised, and one arm may be all there is
    learning: bool = False  # only the secret share of them from which a treatment rule is learnt
    imputes_covariates: bool = False
    missing_outcomes: MissingOutcomes = "auto"
    auxiliary: tuple[str, ...] = ()  # the last covariates, which serve only to weight or impute
    imputations: int = Field(default=IMPUTATIONS, ge=2, le=MOST_IMPUTATIONS)

    @property
    def columns(self) -> list[str]:
        roles = [self.treatment.column] if self.treatment else []
        roles += self.outcome.columns if self.outcome else []
        covariates = [each.column or name for name, each in self.covariates.items()]
        extras = filter(None, [self.cluster, self.weights])
        return list(dict.fromkeys([*roles, *extras, *self.strata, *covariates, *self.cohort]))

    @property
    def arms(self) -> int:
        """A target population is one arm."""
        return len(self.treatment.codes) if self.treatment else 1

    @property
    def whole(self) -> Self:
        """With any people who are held out from learning."""
        return self.model_copy(update={"learning": False}) if self.learning else self

    @property
    def networked(self) -> bool:
        """Whether arms go by name, and a trial may have only some of them."""
        return bool(self.treatment and self.treatment.arms)

    @property
    def strata(self) -> tuple[str, ...]:
        return self.treatment.strata if self.treatment else ()

    @property
    def kind(self) -> OutcomeKind:
        return KINDS[self.outcome.type if self.outcome else "continuous"]

    @property
    def scale(self) -> Scale:
        return self.kind.scale(self)

    @cached_property
    def definition(self) -> str:
        """What decides who is in the cohort and their values, whatever is then done with them."""
        people = self.canonical(include={"treatment", "outcome", "cohort", "cluster"})
        needed = sorted(self.covariates) if self.complete else []
        # Or equal answers under two cuts or codes would prove that nobody lies between them.
        coded = [
            f"{name} {each.levels} {each.missing}"
            for name, each in sorted(self.covariates.items())
            if each.missing or each.cuts or sum(map(len, each.levels)) > 2
        ]
        rest = [str(each) for each in (self.weights, self.model.horizon) if each]
        return f"{people} {needed + rest + coded}"

    @cached_property
    def numbers(self) -> dict[str, Covariate | Outcome]:
        """The variables that are measured on a scale, by column."""
        outcome = (
            {self.outcome.column: self.outcome} if self.outcome and self.kind.has_scale else {}
        )
        return {name: each for name, each in self.covariates.items() if not each.levels} | outcome

    @property
    def visits(self) -> dict[str, str]:
        """Each one's column, where a repeated outcome's other visits are used."""
        return self.outcome.visits if self.outcome and self.missing_outcomes != "ignore" else {}

    @property
    def measure(self) -> Measure:
        """Of a regression's effects."""
        return self.model.measure or next(iter(self.kind.measures))

    @property
    def family(self) -> Family:
        return self.kind.measures.get(self.measure, "linear")

    @cached_property
    def levels(self) -> list[int]:
        """Each covariate's number of levels, which is 0 for a number."""
        return [len(covariate.levels) for covariate in self.covariates.values()]

    @property
    def outcome_handling(self) -> MissingOutcomes | None:
        """What a regression does about missing outcomes, beyond its own model of any visits."""
        plain = self.visits or self.missing_outcomes in ("auto", "ignore")
        return None if plain else self.missing_outcomes

    @property
    def completes(self) -> bool:
        """Whether a regression weights or imputes."""
        return bool(self.outcome_handling or self.imputes_covariates)

    @property
    def modelled(self) -> dict[str, Covariate]:
        return {name: each for name, each in self.covariates.items() if name not in self.auxiliary}

    @cached_property
    def terms(self) -> list[str]:
        return self.terms_of(list(self.modelled))

    @property
    def moderating_terms(self) -> list[str]:
        return self.terms_of(self.moderators)

    def terms_of(self, names: Sequence[str]) -> list[str]:
        return [
            term
            for name in names
            for term in self.covariates[name].terms(name)
            + spline_terms(name, self.model.knots.get(name, ()))
        ]

    def expand(
        self, covariates: Floats, out: Floats | None = None, numbers_only: bool = False
    ) -> Floats:
        """A column per term, from a column per covariate."""
        columns = np.empty((len(covariates), len(self.terms)), order="F") if out is None else out
        start = 0
        for (name, covariate), values in zip(self.modelled.items(), covariates.T, strict=False):
            if not (numbers_only and covariate.levels):
                width = max(len(covariate.levels) - 1, 1)
                covariate.expand(values, columns[:, start : (start := start + width)])
            if knots := self.model.knots.get(name):
                block = spline_columns(values, knots) / covariate.scale
                columns[:, start : (start := start + block.shape[1])] = block
        return columns[:, :start]
