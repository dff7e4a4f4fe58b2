"""A trial's people as one model reads them, once missing values are weighted for or imputed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trialweave_numerics.missing.filling import centred_and_filled, known_means
from trialweave_numerics.missing.imputation import imputed_columns, imputed_outcomes
from trialweave_numerics.pseudo_outcomes.dropout import Augmented, augmented
from trialweave_numerics.pseudo_outcomes.nuisances import Predictors
from trialweave_protocol.layout import has_interactions, number_terms
from trialweave_protocol.missing import FEWEST_TO_MODEL, IMPUTING
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Bulky, Cohort
from trialweave_site.cohort.design import Design

_MOST_STRATA, _SMALLEST_STRATUM = 20, 20  # that have a term of their own in the working models
_MOST_DONATED = 3  # by one control, whose outcome would otherwise outweigh the noise and the trial
_MOST_CELLS = 4_000_000  # of the imputations that are drawn together


@dataclass(frozen=True)
class Completions(Bulky):
    """In each design the people with an outcome come first, in the cohort's order."""

    among: Flags  # the cohort's people who are in the designs
    stands_for: Floats  # how many people's outcomes each of those counts as
    designs: Callable[[], Iterator[Design]]  # one for each imputation. They are large, so not kept

    @classmethod
    def of(cls, cohort: Cohort, model: str) -> "Completions":
        return cohort.remember(_completions, has_interactions(cohort.rows, model))

    @classmethod
    def single(cls, design: Design, among: Flags) -> Self:
        return cls(among, np.ones(among.sum()), lambda: iter([design]))


def _completions(cohort: Cohort, interactions: bool) -> Completions:
    rows, whole = cohort.rows, cohort.remember(Design.of)
    if not interactions:
        return _completed(whole, np.ones(len(cohort), dtype=bool))
    everyone = cohort.randomised()
    places = list(map(list(rows.covariates).index, rows.moderators))
    # Whoever has none of the moderators says nothing of how the effect varies.
    telling = np.asarray(~np.isnan(everyone.covariates[:, places]).all(axis=1))
    imputes = rows.imputes_covariates and _can_model(cohort)
    if imputes or telling.all() or not telling[: len(cohort)].any():
        return cohort.remember(_completions, False)
    design = Design.of(everyone.take(telling).split(), whole.means)
    return _completed(design, telling[: len(cohort)])


def _can_model(cohort: Cohort) -> bool:
    present = cohort.randomised().sizes > 0
    present[0] |= cohort.rows.outcome_handling == "jump-to-reference"
    return bool(present.any() and cohort.sizes[present].min() >= FEWEST_TO_MODEL)


def _completed(design: Design, among: Flags) -> Completions:
    cohort, rows = design.cohort, design.cohort.rows
    handling = rows.outcome_handling if cohort.unobserved else None
    if rows.completes and not _can_model(cohort):
        # So few cannot teach a model by arm, and imputing an arm's mean would change nothing.
        if handling == "jump-to-reference" and cohort.sizes[0]:
            return _with_controls_as_donors(design, among)
        return Completions.single(_adjusted_for_auxiliaries(design), among)
    if not (handling or (rows.imputes_covariates and np.isnan(cohort.columns()).any())):
        return Completions.single(design, among)
    return _Gaps(cohort.randomised() if handling else cohort, design, among).completions()


def _shares(cohort: Cohort, everyone: Cohort) -> Floats:
    return (everyone.sizes / cohort.sizes.clip(1))[cohort.arm]


def _with_outcomes(people: Cohort, values: Floats) -> Cohort:
    event = np.where(people.observed, people.event, people.rows.kind.has_events & (values > 0.5))
    return replace(people, outcome=values, event=event, memory={})


def _adjusted_for_auxiliaries(design: Design) -> Design:
    """A difference means the same with more adjusters, so they can do the imputation's work. They
    may take half of the degrees of freedom."""
    cohort, rows = design.cohort, design.cohort.rows
    if not (rows.auxiliary and rows.outcome_handling and rows.family == "linear"):
        return design
    terms = rows.model_copy(update={"auxiliary": ()}).expand(cohort.covariates)
    own = centred_and_filled(terms, known_means(terms))[:, len(rows.terms) :]
    most = max(len(cohort) - design.outcomes.intercepts - design.columns.shape[1], 0) // 2
    own = own[:, own.any(axis=0)][:, :most]
    return replace(design, columns=np.column_stack([design.columns, own]))


def _with_controls_as_donors(design: Design, among: Flags) -> Completions:
    """Each dropout takes a control's outcome. People come in a secret order, so that is a draw."""
    cohort, donors = design.cohort, design.cohort.outcome[design.cohort.arm == 0]
    everyone = cohort.randomised().take(slice(len(cohort) + _MOST_DONATED * len(donors)))
    donated = np.resize(donors, len(everyone) - len(cohort))
    whole = Design.of(_with_outcomes(everyone, np.append(cohort.outcome, donated)), design.means)
    return Completions(among, _shares(cohort, everyone), lambda: iter([whole]))


class _Gaps:
    """The working models of a trial that is large enough for them."""

    def __init__(self, people: Cohort, design: Design, among: Flags) -> None:
        self.people, self.design, self.among, self.rows = people, design, among, people.rows
        self.random = np.random.default_rng(design.cohort.seed)
        # The regression's terms come first, and then the auxiliary variables'.
        every = self.rows.model_copy(update={"auxiliary": ()})
        terms, self.width = every.expand(people.covariates), len(self.rows.terms)
        means = known_means(terms)
        means[: self.width] = [design.means.get(term, np.nan) for term in self.rows.terms]
        centred = centred_and_filled(terms, means)
        varies = centred.any(axis=0)
        self.scales = np.where(
            varies & np.isin(every.terms, number_terms(every)), centred.std(0), 1
        )
        self.predictors = np.column_stack([centred / self.scales, _of_strata(people)])
        if not self.rows.imputes_covariates:
            # Lacking a covariate may itself foretell the outcome, or its loss.
            gaps = np.isnan(people.covariates)
            gaps = gaps[:, gaps.any(axis=0) & ~gaps.all(axis=0)]
            self.predictors = np.column_stack([self.predictors, gaps])
        self.blank = np.zeros(self.predictors.shape, dtype=bool)
        if self.rows.imputes_covariates:
            self.blank[:, : self.width] = (np.isnan(terms) & varies)[:, : self.width]
        self._cells = np.nonzero(self.blank)

    def completions(self) -> Completions:
        people, rows, binary = self.people, self.rows, self.rows.kind.has_events
        handling = None if people.observed.all() else rows.outcome_handling
        count = rows.imputations if self.blank.any() or handling in IMPUTING else 1
        batch, cells, outcomes = max(_MOST_CELLS // max(self.predictors.size, 1), 1), [], []
        for size in np.diff([*range(0, count, batch), count]).tolist():
            predictors = self._imputed(size) if self.blank.any() else self.predictors
            each = np.broadcast_to(predictors, (size, *self.blank.shape))
            cells += [one[self._cells] for one in each]
            if handling in IMPUTING:
                like = people.arm * (people.observed | (handling == "impute"))
                drawn = imputed_outcomes(
                    predictors, people.outcome, like, binary, size, self.random
                )
                outcomes += list(drawn[:, ~people.observed])
        stands_for, weighted = _shares(self.design.cohort, people), list[Augmented]()
        if handling == "weight":
            weighted = [self._weighted(self._with(own)) for own in cells]
            stands_for = np.mean([each.weights for each in weighted], axis=0)[people.observed]

        def designs() -> Iterator[Design]:
            for number, own in enumerate(cells):
                predictors, values, variances = self._with(own), people.outcome, None
                if weighted:
                    _, expected, weights = weighted[number]
                    plain = np.where(people.observed, values, expected)
                    values = people.shifted(weighted[number].values)
                    variances = (values - expected) ** 2 * (1 - 1 / weights.clip(1))
                    values = _within_bounds(people, values, plain)
                elif outcomes:
                    plain = np.append(self.design.cohort.outcome, outcomes[number])
                    values = _within_bounds(people, people.shifted(plain), plain)
                centred = predictors[:, : self.width] * self.scales[: self.width]
                completed = _with_outcomes(people, values) if handling else people
                yield replace(Design.of(completed, self.design.means, centred), added=variances)

        kept = list(designs()) if count * self.predictors.size <= _MOST_CELLS else None
        return Completions(self.among, stands_for, lambda: iter(kept) if kept else designs())

    def _with(self, imputed: Floats) -> Floats:
        predictors = self.predictors.copy("K")
        predictors[self._cells] = imputed
        return predictors

    def _weighted(self, predictors: Floats) -> Augmented:
        people = self.people
        # The models search among the first people, who must not all be those with an outcome.
        order = np.argsort(people.lot, kind="stable")
        known = Predictors(predictors[order], [0] * predictors.shape[1], people.arm[order])
        found = augmented(known, people.outcome[order], [], self.rows.kind.has_events)
        return Augmented(*(each[np.argsort(order)] for each in found))

    def _imputed(self, count: int) -> Floats:
        """The predictors, with the missing terms drawn given everything else and the outcome."""
        people, rows = self.people, self.rows
        outcome = (people.outcome - np.nanmean(people.outcome)) / (np.nanstd(people.outcome) or 1)
        beside = [people.event] * rows.kind.has_follow_up
        start = np.column_stack([self.predictors, *beside, np.nan_to_num(outcome)])
        blank = np.column_stack([np.pad(self.blank, ((0, 0), (0, len(beside)))), ~people.observed])
        variables = [
            [
                place
                for place in map(rows.terms.index, rows.terms_of([name]))
                if blank[:, place].any()
            ]
            for name in rows.modelled
        ]
        variables = [*filter(None, variables), [start.shape[1] - 1]]
        completed = imputed_columns(start, blank, variables, people.arm, count, self.random)
        return completed[..., : self.predictors.shape[1]]


def _of_strata(people: Cohort) -> Floats:
    """The share treated, which is all that can confound, and the larger strata's indicators."""
    if not people.rows.strata:
        return np.empty((len(people), 0))
    sizes = np.bincount(people.stratum)
    shares = np.bincount(people.stratum, people.arm > 0) / sizes.clip(1)
    largest = np.argsort(-sizes, kind="stable")[:_MOST_STRATA]
    named = largest[sizes[largest] >= _SMALLEST_STRATUM]
    return np.column_stack([2 * shares[people.stratum], people.stratum[:, None] == named])


def _within_bounds(people: Cohort, values: Floats, plain: Floats) -> Floats:
    """An arm of a stratum cannot have under no events, or over all. Where its `values` would, it
    takes the `plain` ones, in which everyone with an outcome keeps their own."""
    if people.rows.family == "linear":
        return values
    cell = people.stratum * people.rows.arms + people.arm
    risks = np.bincount(cell, values) / np.bincount(cell).clip(1)
    return np.where(((risks > 0) & (risks < 1))[cell], values, plain)
