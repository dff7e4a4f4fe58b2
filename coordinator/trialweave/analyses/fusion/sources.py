"""The two sources as every estimator sees them, and the regressions that it can ask of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from trialweave.analyses.cate.pooled_regressions import SMALLEST_ROSTER, moments_of
from trialweave.analyses.federation import Federation
from trialweave.analyses.pools import Pool, masked_sum, widest_pool
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave_numerics.hierarchical.axes import pool_axis
from trialweave_numerics.hierarchical.moments import Averages, Moments
from trialweave_numerics.hierarchical.reference import Reference, reference_of
from trialweave_numerics.hierarchical.vocabulary import vocabulary_of
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Combination, Term
from trialweave_protocol.errors import Code
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.contrasts import Comparison, Contrast, Contrasted, SumContrast
from trialweave_protocol.operations.observational import (
    MOST_HIDDEN_UNITS,
    FitObservational,
    ObservationalModels,
)
from trialweave_protocol.operations.surfaces import Describe, Marginals, Propose
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.fusion import Fusion
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

PEOPLE_PER_COLUMN = 10
MOST_COLUMNS = 80
ROOMY = 200  # people; where three or more trials include a smaller one, a masked sum holds more
MOST_HELD_BACK = {"open": 0, "standard": 18, "strict": 42}  # by an anchor: 2k − 1 of each arm

Loss = Literal["residual", "efficient", "arms"]
Model = TypeVar("Model")


@dataclass(frozen=True)
class Sums:
    """Of one regression, with zeros for the columns that a site withheld."""

    moments: Moments
    totals: Floats  # of the columns
    averages: Averages

    @classmethod
    def of(cls, answer: Contrasted, people: int, width: int) -> "Sums":
        places = np.eye(width)[list(answer.regression.columns)]
        totals = people * answer.means @ places[: len(answer.means)]
        moments = moments_of(answer.regression).combined(places)
        return cls(moments, totals, Averages(*answer.regression.averages))

    @classmethod
    def unpack(cls, values: Floats, width: int) -> "Sums":
        averages, totals, packed = np.split(values, np.cumsum([len(Averages._fields), width]))
        return cls(Moments.unpack(packed, width), totals, Averages(*averages))

    @classmethod
    def added(cls, parts: Sequence["Sums"]) -> "Sums":
        packed = [np.concatenate([p.averages, p.totals, p.moments.pack()]) for p in parts]
        return cls.unpack(np.sum(packed, axis=0), len(parts[0].totals))

    @property
    def means(self) -> Floats:
        """Of columns whose first is the constant."""
        return self.totals / self.totals[0]

    @property
    def shares(self) -> Floats:
        """The means of columns that add up to 1."""
        return self.totals / self.totals.sum()


@dataclass(frozen=True)
class TrialSums:
    alone: dict[str, Sums]
    pooled: Sums | None
    refused: dict[str, str]

    @property
    def parts(self) -> list[Sums]:
        return [*self.alone.values(), *filter(None, [self.pooled])]

    @property
    def total(self) -> Sums:
        return Sums.added(self.parts)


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
            people = sizes[self.pool.anchor] - MOST_HELD_BACK[policy]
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

    def regress(self, loss: Loss, columns: Regressors, centre: float = 0.0) -> Steps[Sums]:
        comparison = Comparison(loss=loss, columns=columns, centre=centre)
        request = Contrast(rows=self.rows, axes=self.axes, comparison=comparison)
        answers = yield from ask({self.name: request})
        for reason in answers.reasons.values():
            raise unusable(self.name, reason)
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

    def comparison(self, loss: Loss, columns: Regressors, centre: float = 0.0) -> Comparison:
        """For the trials."""
        models = self.observational.models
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

    def of_trials(self, loss: Loss, columns: Regressors, centre: float = 0.0) -> Steps[Sums]:
        return (yield from self.trials.regress(self.comparison(loss, columns, centre))).total

    def of_both(self, loss: Loss, columns: Regressors, centre: float = 0.0) -> Steps[list[Sums]]:
        """The trials' sums, and then the observational site's."""
        return together(
            self.of_trials(loss, columns, centre), self.observational.regress(loss, columns, centre)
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


def gather(options: Fusion, plan: Plan, federation: Federation) -> Steps[Sources]:
    """Two rounds: how the covariates lie, and what each source finds by itself."""
    rows, own_rows = options.rows(plan), options.observational_rows(plan)
    name = _observational_name(options, own_rows, federation)
    present, absent = federation.taking_part(rows, options.trial_sites)
    described, own = yield from together(
        ask(dict.fromkeys(present, Describe(rows=rows))), ask({name: Describe(rows=own_rows)})
    )
    for reason in own.reasons.values():
        raise unusable(name, reason)
    left_out = absent | described.reasons
    if not described.given:
        raise nobody_left(
            left_out, "Fusion needs a randomised trial beside the observational site."
        )
    participants = {trial: each.participants for trial, each in described.given.items()}
    willing = present if options.small_sites == "pool" else list(participants)
    pool = _pool(federation, rows, willing, participants)
    here, axes = _axes(described.given, rows), _axes(own.given, own_rows)
    # A number that is constant in the trials has no axis there, yet the other site's models use it.
    filled = (a if a.levels or a.quantiles else b for a, b in zip(here, axes, strict=True))
    reference = reference_of(vocabulary_of(tuple(filled)))
    trials = Trials(federation, rows, here, reference, participants, left_out, pool)

    units = min(max(trials.room // 2 - 1, 1), MOST_HIDDEN_UNITS)
    fitting = FitObservational(
        rows=own_rows,
        axes=axes,
        propensity=options.estimator == "propensity-strata",
        hidden_units=units * (options.estimator == "cornet"),
    )
    proposing = Propose(rows=rows, axes=trials.axes, runners_up=True)
    proposals, fitted = yield from together(
        ask(dict.fromkeys(participants, proposing)), ask({name: fitting})
    )
    for reason in fitted.reasons.values():
        raise unusable(name, reason)
    proposed = [list(each.effect.terms[1:]) for each in proposals.given.values()]
    site = Observational(name, own_rows, axes, own.given[name].participants, fitted.given[name])
    return Sources(options, replace(trials, proposed=proposed), site)


def _observational_name(options: Fusion, rows: Rows, federation: Federation) -> str:
    present, absent = federation.taking_part(rows, options.observational_sites)
    if len(present) > 1:
        raise Failure(
            f"{options.observational} holds several cohorts ({', '.join(present)}). Choose one "
            "with the analysis's `cohort`, or have its steward remove `trial` from site.toml."
        )
    if not present:
        raise unusable(options.observational, next(iter(absent.values()), Code.NOT_A_TRIAL.meaning))
    return present[0]


def _axes(described: Mapping[str, Marginals], rows: Rows) -> tuple[Axis, ...]:
    sizes = [each.participants.n for each in described.values()]
    return tuple(
        pool_axis([each.marginals[place] for each in described.values()], sizes, levels)
        for place, levels in enumerate(rows.levels)
    )


def _pool(
    federation: Federation, rows: Rows, present: Sequence[str], sizes: Mapping[str, Participants]
) -> Pool | None:
    """Only where it gains people or columns, since it hides each trial's own effect."""
    pool = widest_pool(federation, rows, present)
    if pool is None or len(pool.members) < 2 or pool.anchor not in sizes:
        return None
    able = [name for name in sizes if rows.digest() in federation.standings[name].anchors]
    if not set(able).issuperset(pool.members):
        return pool
    cramped = min(sizes[name].n for name in pool.members) < ROOMY
    return pool if cramped and len(pool.members) >= SMALLEST_ROSTER else None
