"""A site's working data: its rows made fit for shared regressions, with a prognosis of its own.

None of this leaves the site. Randomisation makes the effect estimates valid whatever the
prognostic model is; a better one only makes them more precise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialweave_numerics.hierarchical.axes import recentre_tails
from trialweave_numerics.hierarchical.noise import design_effect, pulled_in
from trialweave_numerics.hierarchical.screening import evidence, screen, screened_products
from trialweave_numerics.hierarchical.search import Choice, Search, orthonormal
from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary
from trialweave_numerics.regression import NotEstimable, expit, regress, with_intercept
from trialweave_numerics.samples import Sample
from trialweave_protocol.bases import Term, risk_scale
from trialweave_protocol.wire import Flags, Floats, Integers

SEARCH_CELLS = 6_000_000  # rows × catalogue shapes; a larger site searches on a random part
SEARCH_ROWS = (4000, 12_000)
MOST_HINTS = 4
FEWEST_TO_WEIGH = 150  # fewer residuals cannot show how their spread varies
LOGISTIC_RIDGE = 4.0


@dataclass(frozen=True)
class People:
    vocabulary: Vocabulary
    covariates: Floats  # clamped
    contrast: Floats  # the treatment less its probability
    multiplier: Floats  # of the effect terms: the contrast, times the risk scale if there is one
    measured: Floats  # the outcome, moved to where the covariates were clamped
    observed: Floats
    binary: bool
    clusters: Integers
    smallest_cell: int
    searched: Integers  # the rows that searches and screens use
    search: Search

    def design(self, terms: Sequence[Term]) -> Floats:
        if len(self.searched) == len(self.covariates):
            return self.search.heights.design(terms)
        return Heights(self.covariates, remember=False).design(terms)


@dataclass(frozen=True)
class Working:
    people: People
    chosen: list[Choice]
    adjusters: Floats  # prognostic columns with free coefficients
    lines: Floats  # prognostic columns whose coefficients have prior variance `noise`
    outcome: Floats  # as measured, with extreme residuals pulled in
    prognosis: Floats
    effect: Floats
    log_odds: Floats | None  # of a binary outcome, midway between the arms
    precision: Floats  # the root of each row's relative weight
    noise: float
    freedom: float
    design_effect: float  # how many times the variances are what independent people would give

    def terms(self, modifies: bool) -> list[Term]:
        return _terms(self.chosen, modifies)


def prepare(
    vocabulary: Vocabulary,
    sample: Sample,
    clamped: Floats,
    clusters: Integers,
    binary: bool,
    smallest_cell: int,
    seed: int,
) -> Working:
    """Search the site's own rows for a model. From then on only `clamped` covariates are read."""
    covariates = sample.covariates
    outcome = sample.outcome if binary else sample.outcome - np.median(sample.outcome)
    contrast = sample.treatment - sample.propensity
    size = int(np.clip(SEARCH_CELLS // (len(vocabulary.singles) + 1), *SEARCH_ROWS))
    searched = sample.some_rows(size, seed)
    search = Search(vocabulary, covariates[searched], contrast[searched])
    intercepts = with_intercept(contrast)
    chosen = search.run(outcome[searched], intercepts[searched], (False, True))
    hints = _hints(search, chosen, outcome[searched], intercepts[searched])
    if hints:
        chosen = search.run(outcome[searched], intercepts[searched], (False, True), chosen, hints)

    clamped = np.array(clamped, order="F")
    for column, axis in enumerate(vocabulary.axes):
        clamped[:, column] = recentre_tails(covariates[:, column], clamped[:, column], axis)
    measured = outcome
    if not binary:
        # A clamped person's outcome moves with them, so that they do not bend the fit at the ends.
        before, after = (_columns(each, contrast, chosen) for each in (covariates, clamped))
        measured = (
            outcome
            + (after - before) @ _least_squares(np.hstack([intercepts, before]), outcome)[2:]
        )
    search = Search(vocabulary, clamped[searched], contrast[searched])
    people = People(
        vocabulary,
        clamped,
        contrast,
        contrast,
        measured,
        outcome,
        binary,
        clusters,
        smallest_cell,
        searched,
        search,
    )
    predictors = people.design([*vocabulary.lines, *_terms(chosen, False)] if binary else [])
    return _fit(people, chosen, predictors)


def with_shared_prognosis(working: Working, shared: Floats, shift: float = 0.0) -> Working:
    """Refit around all sites' prognosis, which enters with a coefficient of this site's own.

    For a binary outcome it is in log odds, and from here on the effect is relative to the risk
    scale of `shared + shift`.
    """
    people, part = working.people, working.people.searched
    given = shared
    if people.binary:
        multiplier = people.contrast * risk_scale(shared + shift)
        search = Search(people.vocabulary, people.covariates[part], multiplier[part])
        people, given = replace(people, multiplier=multiplier, search=search), expit(shared + shift)
    fixed = with_intercept(given, people.multiplier)[part]
    chosen = people.search.run(working.outcome[part], fixed, (False, True), working.chosen)
    return _fit(people, chosen, shared[:, None])


def risk_shift(events: Floats, shared: Floats, smallest_cell: int) -> float:
    """How far the site's log odds lie above the shared ones, to one decimal, if it may say."""
    shift = 0.0
    if min(events.sum(), len(events) - events.sum()) >= smallest_cell:
        for _ in range(8):
            risk = expit(shared + shift)
            step = (np.sum(events - risk) - shift) / (np.sum(risk * (1 - risk)) + 1)
            shift += float(np.clip(step, -1, 1))
    return round(shift, 1)


def null_residual(working: Working) -> Floats:
    """Weighted residuals from a constant effect, which owe nothing to the effect terms found."""
    people, precision = working.people, working.precision
    design = np.column_stack([working.adjusters, people.contrast, working.lines])
    design *= precision[:, None]
    penalty = np.repeat([0.0, 1.0], [working.adjusters.shape[1] + 1, working.lines.shape[1]])
    residual = people.observed * precision
    residual -= design @ _least_squares(design, residual, penalty)
    if not people.binary:
        residual = pulled_in(residual, people.contrast, people.smallest_cell)
    return residual - design @ _least_squares(design, residual, penalty)


def _terms(choices: Sequence[Choice], modifies: bool) -> list[Term]:
    return [choice.term for choice in choices if choice.modifies == modifies]


def _hints(search: Search, chosen: list[Choice], outcome: Floats, fixed: Floats) -> list[Choice]:
    """Products that show in the residual although their factors alone may not."""
    span = orthonormal(np.hstack([fixed, search.columns(chosen)]))
    residual = outcome - span @ (span.T @ outcome)
    products = screened_products(search.vocabulary)
    hints = []
    for modifies, multiplier in enumerate(fixed.T):
        strength = evidence(
            screen(search.heights, products, multiplier, residual, _keep_all, 1e-8 * outcome.var())
        )
        best = np.argsort(-strength)[:MOST_HINTS]
        hints += [Choice(bool(modifies), products[j]) for j in best if strength[j] > 12]
    return hints


def _keep_all(design: Floats) -> Flags:
    return np.zeros(design.shape[1], dtype=bool)


def _columns(covariates: Floats, contrast: Floats, choices: Sequence[Choice]) -> Floats:
    design = Heights(covariates).design([choice.term for choice in choices])
    design[:, [choice.modifies for choice in choices]] *= contrast[:, None]
    return design


def _least_squares(design: Floats, outcome: Floats, penalty: Floats | float = 0.0) -> Floats:
    gram = design.T @ design
    gram += np.diag(penalty + 1e-10 * np.diag(gram) + 1e-100)
    return np.asarray(np.linalg.solve(gram, outcome @ design))


def _log_odds(events: Floats, predictors: Floats, contrast: Floats) -> Floats:
    try:
        fit = regress(np.column_stack([predictors, contrast]), events, True, LOGISTIC_RIDGE)
    except NotEstimable:
        return np.full(
            len(events), np.log((events.sum() + 0.5) / (len(events) - events.sum() + 0.5))
        )
    return fit.coefficients[0] + predictors @ fit.coefficients[1:-1]


def _fit(people: People, chosen: list[Choice], predictors: Floats) -> Working:
    """`predictors` are prognostic columns beside the chosen terms; of log odds, if binary."""
    multiplier, measured = people.multiplier, people.measured
    log_odds = _log_odds(people.observed, predictors, people.contrast) if people.binary else None
    given = predictors if log_odds is None else expit(log_odds)
    adjusters = orthonormal(with_intercept(given, people.design(_terms(chosen, False))))
    modifiers = people.design([(), *_terms(chosen, True)])
    free = np.hstack([adjusters, multiplier[:, None] * modifiers])
    lines, spent = _weak_lines(people.design(people.vocabulary.lines), free, measured)
    design = np.hstack([free, lines])
    penalty = np.repeat([0.0, 1.0], [free.shape[1], lines.shape[1]])
    freedom = max(len(measured) - free.shape[1] - spent, 1.0)

    if log_odds is None:
        spread = _spread(people, measured - design @ _least_squares(design, measured, penalty))
    else:
        spread = np.sqrt(risk_scale(log_odds) + 0.1 * risk_scale(log_odds).mean())
    precision = 1 / spread / np.sqrt(np.mean(1 / spread**2))
    weighted, outcome = design * precision[:, None], measured
    coefficients = _least_squares(weighted, outcome * precision, penalty)
    for _ in range(2 if log_odds is None else 0):
        fitted = design @ coefficients
        residual = pulled_in((measured - fitted) * precision, people.contrast, people.smallest_cell)
        outcome = fitted + residual / precision
        coefficients = _least_squares(weighted, outcome * precision, penalty)
    effect = modifiers @ coefficients[adjusters.shape[1] : free.shape[1]]
    fitted = design @ coefficients
    # These weights keep the noise right where the arms differ in size and in variance.
    squares, weights = np.square((outcome - fitted) * precision), np.square(multiplier * precision)
    noise = float(np.average(squares, weights=weights)) * len(outcome) / freedom
    noise = max(noise, 1 / (len(outcome) + 2) if people.binary else 1e-8 * float(outcome.var()))
    prognosis = fitted - multiplier * effect
    return Working(
        people,
        chosen,
        adjusters,
        lines,
        outcome,
        prognosis,
        effect,
        log_odds,
        precision,
        noise,
        freedom,
        design_effect(people.clusters, (outcome - prognosis) * precision, multiplier * precision),
    )


def _weak_lines(lines: Floats, free: Floats, outcome: Floats) -> tuple[Floats, float]:
    """All lines under one ridge prior, scaled to its likeliest variance, and their cost in rows."""
    lines = (lines - lines.mean(axis=0)) / (lines.std(axis=0) + 1e-9)
    span = orthonormal(free)
    left = lines - span @ (span.T @ lines)
    residual = outcome - span @ (span.T @ outcome)
    values, vectors = np.linalg.eigh(left.T @ left)
    scales = np.array([0, 0.3, 1, 3, 10, 30, 100])[:, None] / len(outcome)
    growth = 1 + scales * np.maximum(values, 0)
    explained = (scales * np.square(residual @ left @ vectors) / growth).sum(axis=1)
    remaining = np.maximum(residual @ residual - explained, 1e-100)
    deviance = (len(outcome) - span.shape[1]) * np.log(remaining) + np.log(growth).sum(axis=1)
    best = int(deviance.argmin())
    if best == 0:
        return lines[:, :0], 0.0
    return lines * np.sqrt(scales[best]), float((1 - 1 / growth[best]).sum())


def _spread(people: People, residual: Floats) -> Floats:
    """Each row's relative standard deviation, bounded below so that no few rows dominate."""
    if len(residual) < FEWEST_TO_WEIGH:
        return np.ones(len(residual))
    size = np.minimum(np.abs(residual), np.quantile(np.abs(residual), 0.98))
    found = people.search.run(size[people.searched], np.ones((len(people.searched), 1)), (False,))
    design = people.design([(), *_terms(found, False)])
    return np.maximum(design @ _least_squares(design, size), 0.5 * size.mean()) + 1e-100
