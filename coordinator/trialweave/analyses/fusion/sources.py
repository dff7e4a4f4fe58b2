"""The two sources as every estimator sees them, and the regressions that it can ask of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from trialweave.analyses.cate.pooled_regressions import SMALLEST_ROSTER
from trialweave.analyses.federation import Federation
from trialweave.analyses.fusion.sums import Regression, Sums, TrialSums
from trialweave.analyses.pools import Pool, masked_sum
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave_numerics.hierarchical.axes import typical_values
from trialweave_numerics.hierarchical.reference import Reference
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Combination, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.contrasts import Comparison, Contrast, SumContrast
from trialweave_protocol.operations.observational import (
    ObservationalModels,
)
from trialweave_protocol.permits import most_held_back
from trialweave_protocol.plan.fusion import Fusion
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

PEOPLE_PER_COLUMN = 10
MOST_COLUMNS = 80

Model = TypeVar("Model")


@dataclass(frozen=True)
class Trials:
    federation: Federation
    rows: Rows
    axes: tuple[Axis, ...]
    reference: Reference
    participants: dict[str, Participants]  # of those that are large enough to say
    left_out: dict[str, str]
    pool: Pool | None
    proposed: Sequence[list[Term]] = ()  # each one's likeliest modifiers

    @property
    def members(self) -> Sequence[str]:
        return self.pool.members if self.pool else ()

    @property
    def room(self) -> int:
        """For columns in one regression."""
        sizes = {name: each.n for name, each in self.participants.items()}
        people = max(sizes.values())
        if self.pool and len(self.members) >= SMALLEST_ROSTER:
            people = sum(sizes.values())
        elif self.pool:
            policy = self.federation.standings[self.pool.anchor].policy
            people = sizes[self.pool.anchor] - most_held_back(policy)
        return min(max(people // PEOPLE_PER_COLUMN, 1), MOST_COLUMNS)

    def regress(self, comparison: Comparison) -> Steps[TrialSums]:
        request = Contrast(rows=self.rows, axes=self.axes, comparison=comparison)
        alone = [name for name in self.participants if name not in self.members]
        answers, total = yield from together(
            ask(dict.fromkeys(alone, request)), self.masked(comparison)
        )
        if not answers.given and total is None:
            raise nobody_left(self.left_out | answers.reasons)
        return TrialSums(
            {
                name: Sums.of(answer, self.participants[name].n, comparison.width)
                for name, answer in answers.given.items()
            },
            None if total is None else Sums.unpack(total, comparison.width),
            answers.reasons,
        )

    def masked(self, comparison: Comparison, around: Sequence[float] = ()) -> Steps[Floats | None]:
        if self.pool is None:
            return None
        fields = {"rows": self.rows, "axes": self.axes, "around": tuple(around)}
        return (
            yield from masked_sum(
                SumContrast, self.pool, self.federation, comparison=comparison, **fields
            )
        )


@dataclass(frozen=True)
class Observational:
    name: str
    rows: Rows
    axes: tuple[Axis, ...]
    participants: Participants
    models: ObservationalModels

    @property
    def room(self) -> int:
        return self.participants.n // PEOPLE_PER_COLUMN

    def regress(self, regression: Regression) -> Steps[Sums | str]:
        """Its sums, or why it refuses."""
        comparison = Comparison(**regression._asdict())
        request = Contrast(rows=self.rows, axes=self.axes, comparison=comparison)
        answers = yield from ask({self.name: request})
        for reason in answers.reasons.values():
            return reason
        return Sums.of(answers.given[self.name], self.participants.n, comparison.width)


@dataclass(frozen=True)
class Sources:
    options: Fusion
    trials: Trials
    observational: Observational

    @property
    def moderators(self) -> int:
        """How many of the leading covariates are."""
        return len(self.observational.rows.moderators)

    @property
    def difference(self) -> PortableModel:
        return self.needing(self.observational.models.difference)

    @property
    def resolution(self) -> float:
        """The sampling variance of one standardised coefficient of the observational difference."""
        models = self.observational.models
        return 4 * models.noise / self.needing(models.overlap).effective_size

    @property
    def shifts(self) -> Floats:
        """Each moderator's mean in the trials less the other site's, in that site's SDs.

        It is 0 for a category, whose shares are not described.
        """
        shifts = np.zeros(self.moderators)
        for at in range(self.moderators):
            here, there = self.trials.axes[at], self.observational.axes[at]
            if here.quantiles and there.quantiles:
                values = typical_values(there)
                shifts[at] = (typical_values(here).mean() - values.mean()) / (values.std() or 1)
        return shifts

    @property
    def typical_outcome(self) -> float:
        return float(self.observational.models.prognosis.effect(self.trials.reference.rows).mean())

    def needing(self, model: Model | None) -> Model:
        """For an estimator that cannot do without a comparison of the observational arms."""
        site = self.observational
        if model is None:
            raise Failure(
                f'{why_incomparable(site)}, so estimator = "{self.options.estimator}" has no '
                'effect to combine. Use estimator = "auto", which borrows its outcome model alone.'
            )
        return model

    def comparison(self, regression: Regression) -> Comparison:
        """For the trials."""
        models, (loss, columns, centre) = self.observational.models, regression
        borrowed = [models.prognosis, models.difference] if loss == "efficient" else []
        return Comparison(
            loss=loss,
            columns=columns,
            predictors=tuple(
                Combination(terms=each.basis.terms, coefficients=tuple(each.coefficients))
                for each in filter(None, borrowed)
            ),
            centre=centre,
            noise=models.noise if self.trials.pool else 0.0,
        )


def why_incomparable(site: Observational) -> str:
    if site.models.overlap is None:
        return (
            f"{site.name} has {'treated people' if site.participants.treated else 'controls'} only"
        )
    return f"The treated people and the controls of {site.name} hardly overlap"


def unusable(site: str, reason: str) -> Failure:
    return Failure(
        f"The observational site {site} cannot take part: {reason}. Its steward's `trialweave-site "
        'check` gives the cure. For the trials alone, use method = "cate".',
        {site: reason},
    )
