"""A site's working data: its rows made fit for shared regressions, with a prognosis of its own.

None of this leaves the site. Randomisation makes the effect estimates valid whatever the
prognostic model is; a better one only makes them more precise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from trialweave_numerics.hierarchical.axes import recentre_tails
from trialweave_numerics.hierarchical.noise import design_effect, pulled_in
from trialweave_numerics.hierarchical.people import BLOCK_ROWS, People, row_blocks
from trialweave_numerics.hierarchical.screening import evidence, screen_roles, screened_products
from trialweave_numerics.hierarchical.search import Choice, Search, orthonormal
from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary
from trialweave_numerics.regression import NotEstimable, expit, regress, with_intercept
from trialweave_numerics.samples import Sample
from trialweave_protocol.bases import Term, risk_scale
from trialweave_protocol.wire import Floats, Integers

SEARCH_CELLS = 6_000_000  # rows × catalogue shapes; a larger site searches on a random part
SEARCH_ROWS = (BLOCK_ROWS, 12_000)
MOST_HINTS = 4
FEWEST_TO_WEIGH = 150  # fewer residuals cannot show how their spread varies
LOGISTIC_RIDGE = 4.0


@dataclass(frozen=True)
class Working:
    people: People
    chosen: list[Choice]
    given: Floats  # prognostic columns beside the chosen terms
    line_scales: Floats  # of the lines, so that their coefficients' prior variance is `noise`
    outcome: Floats  # as measured, with extreme residuals pulled in
    prognosis: Floats
    effect: Floats
    log_odds: Floats | None  # of a binary outcome, midway between the arms
    precision: Floats  # the root of each row's relative weight
    noise: float
    freedom: float
    design_effect: float  # how many times the variances are what independent people would give
    added_noise: Sequence[Floats] = ()  # columns that `outcome` has standard normal multiples of

    def terms(self, modifies: bool) -> list[Term]:
        return _terms(self.chosen, modifies)

    def adjusters(self, rows: slice, heights: Heights) -> Floats:
        """The prognostic columns with free coefficients."""
        return np.hstack([self.given[rows], heights.design([(), *self.terms(False)])])

    def lines(self, heights: Heights) -> Floats:
        lines = self.people.vocabulary.lines[: len(self.line_scales)]
        return heights.design(lines) * self.line_scales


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
    excess = _beyond_the_axes(vocabulary, covariates)[:, : 0 if binary else None]
    chosen = _own_search(
        Search(vocabulary, Heights(covariates[searched]), contrast[searched]),
        outcome[searched],
        excess[searched],
    )

    clamped = np.array(clamped, order="F")
    for column, axis in enumerate(vocabulary.axes):
        clamped[:, column] = recentre_tails(covariates[:, column], clamped[:, column], axis)
    measured = outcome
    if not binary:
        # A clamped person's outcome moves with them, so that they do not bend the fit at the ends.
        columns = [Choice(False, ()), Choice(True, ()), *chosen]
        design = np.hstack([_columns(covariates, contrast, columns), excess])
        coefficients = _solve(design.T @ design, outcome @ design)
        after = _columns(clamped, contrast, columns)
        measured = outcome + after @ coefficients[: len(columns)] - design @ coefficients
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
        Heights(clamped) if len(clamped) <= BLOCK_ROWS else None,
    )
    predictors = people.design([*vocabulary.lines, *_eventful(people, chosen)] if binary else [])
    return _fit(people, people.search(), chosen, predictors)


def _eventful(people: People, chosen: Sequence[Choice]) -> list[Term]:
    """Prognostic terms, less those whose few events the sum of the fit's weights would count."""
    terms = _terms(chosen, False)
    design, outcomes = people.design(terms), np.array([people.observed, 1 - people.observed])
    higher, lower = design == design.max(axis=0), design == design.min(axis=0)
    counts = np.vstack([outcomes @ higher, outcomes @ lower])
    few = (higher | lower).all(axis=0) & ((counts > 0) & (counts < people.smallest_cell)).any(0)
    return list(compress(terms, ~few))


def with_shared_prognosis(working: Working, shared: Floats, shift: float = 0.0) -> Working:
    """Refit around all sites' prognosis, which enters with a coefficient of this site's own.

    For a binary outcome it is in log odds, and from here on the effect is relative to the risk
    scale of `shared + shift`.
    """
    people, part = working.people, working.people.searched
    given = shared
    if people.binary:
        multiplier = people.contrast * risk_scale(shared + shift)
        people, given = replace(people, multiplier=multiplier), expit(shared + shift)
    fixed = with_intercept(given, people.multiplier)[part]
    search = people.search()
    chosen = search.run(working.outcome[part], fixed, (False, True), working.chosen)
    refitted = _fit(people, search, chosen, shared[:, None])
    people.forget_heights()
    return refitted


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
    given, lines = np.column_stack([working.given, people.contrast]), len(working.line_scales)
    terms = [(), *working.terms(False), *people.vocabulary.lines[:lines]]
    design = _beside(given, people, terms)
    design *= precision[:, None]
    gram = design.T @ design
    gram += np.diag(np.pad(working.line_scales**-2, (len(gram) - lines, 0)))
    residual = (people.observed - people.observed.mean()) * precision
    residual -= design @ _solve(gram, residual @ design)
    if not people.binary:
        residual = pulled_in(residual, people.contrast, people.smallest_cell)
    return residual - design @ _solve(gram, residual @ design)


def _beyond_the_axes(vocabulary: Vocabulary, covariates: Floats) -> Floats:
    """How far long-tailed numbers pass their axes' ends, where every shape is level."""
    columns = [np.zeros((len(covariates), 0))]
    for values, shapes in zip(covariates.T, vocabulary.shapes, strict=True):
        if shapes.scores:
            inside = np.clip(values, shapes.knots[0], shapes.knots[-1])
            columns.append(np.nan_to_num(values - inside)[:, None])
    return np.hstack(columns)


def _own_search(search: Search, outcome: Floats, given: Floats) -> list[Choice]:
    fixed = with_intercept(search.contrast, given)
    chosen = search.run(outcome, fixed, (False, True))
    hints = _hints(search, chosen, outcome, fixed)
    return search.run(outcome, fixed, (False, True), chosen, hints) if hints else chosen


def _terms(choices: Sequence[Choice], modifies: bool) -> list[Term]:
    return [choice.term for choice in choices if choice.modifies == modifies]


def _hints(search: Search, chosen: list[Choice], outcome: Floats, fixed: Floats) -> list[Choice]:
    """Products that show in the residual although their factors alone may not."""
    span = orthonormal(np.hstack([fixed, search.columns(chosen)]))
    residual = outcome - span @ (span.T @ outcome)
    products = screened_products(search.vocabulary)
    hints = []
    roles = [(multiplier, residual) for multiplier in fixed.T[:2]]
    scatters = screen_roles(search.heights, products, roles, None, 1e-8 * outcome.var())
    for modifies, strength in enumerate(map(evidence, scatters)):
        best = np.argsort(-strength)[:MOST_HINTS]
        hints += [Choice(bool(modifies), products[j]) for j in best if strength[j] > 12]
    return hints


def _beside(given: Floats, people: People, terms: Sequence[Term]) -> Floats:
    """The given columns and then the terms', with no second copy of so many."""
    design = people.design([*[()] * given.shape[1], *terms])
    design[:, : given.shape[1]] = given
    return design


def _columns(covariates: Floats, contrast: Floats, choices: Sequence[Choice]) -> Floats:
    design = Heights(covariates).design([choice.term for choice in choices])
    design[:, [choice.modifies for choice in choices]] *= contrast[:, None]
    return design


def _solve(gram: Floats, cross: Floats) -> Floats:
    """The normal equations, whatever their rank."""
    return np.asarray(np.linalg.solve(gram + np.diag(1e-10 * np.diag(gram) + 1e-100), cross))


def _log_odds(events: Floats, predictors: Floats, contrast: Floats) -> Floats:
    try:
        fit = regress(np.column_stack([predictors, contrast]), events, True, LOGISTIC_RIDGE)
    except NotEstimable:
        return np.full(
            len(events), np.log((events.sum() + 0.5) / (len(events) - events.sum() + 0.5))
        )
    return fit.coefficients[0] + predictors @ fit.coefficients[1:-1]


def _fit(people: People, search: Search, chosen: list[Choice], predictors: Floats) -> Working:
    """`predictors` are prognostic columns beside the chosen terms; of log odds, if binary."""
    multiplier, measured = people.multiplier, people.measured
    log_odds = _log_odds(people.observed, predictors, people.contrast) if people.binary else None
    given = predictors if log_odds is None else expit(log_odds)[:, None]
    given = (given - given.mean(axis=0)) * (np.ptp(given, axis=0) > 0)
    adjusters, modifiers = ([(), *_terms(chosen, modifies)] for modifies in (False, True))
    design = _beside(given, people, [*adjusters, *modifiers, *people.vocabulary.lines])
    free = given.shape[1] + len(adjusters) + len(modifiers)
    modifying = slice(free - len(modifiers), free)
    design[:, modifying] *= multiplier[:, None]
    gram = design.T @ design
    line_scales, spent = _weak_lines(design, gram, free, measured)
    width = free + len(line_scales)
    design, penalty = design[:, :width], np.diag(np.pad(line_scales**-2, (free, 0)))
    freedom = max(len(measured) - free - spent, 1.0)

    if log_odds is None:
        fitted = design @ _solve(gram[:width, :width] + penalty, measured @ design)
        spread = _spread(people, search, measured - fitted)
    else:
        spread = np.sqrt(risk_scale(log_odds) + 0.1 * risk_scale(log_odds).mean())
    precision, outcome = 1 / spread / np.sqrt(np.mean(1 / spread**2)), measured
    blocks = (design[rows] * precision[rows, None] for rows in row_blocks(len(design)))
    gram = sum((block.T @ block for block in blocks), penalty)
    coefficients = _solve(gram, (outcome * precision**2) @ design)
    for _ in range(2 if log_odds is None else 0):
        fitted = design @ coefficients
        residual = pulled_in((measured - fitted) * precision, people.contrast, people.smallest_cell)
        outcome = fitted + residual / precision
        coefficients = _solve(gram, (outcome * precision**2) @ design)
    effect = people.design(modifiers, coefficients[modifying])
    fitted = design @ coefficients
    # These weights keep the noise right where the arms differ in size and in variance.
    squares, weights = np.square((outcome - fitted) * precision), np.square(multiplier * precision)
    noise = float(np.average(squares, weights=weights)) * len(outcome) / freedom
    noise = max(noise, 1 / (len(outcome) + 2) if people.binary else 1e-8 * float(outcome.var()))
    prognosis = fitted - multiplier * effect
    return Working(
        people,
        chosen,
        given,
        line_scales,
        outcome,
        prognosis,
        effect,
        log_odds,
        precision,
        noise,
        freedom,
        design_effect(people.clusters, (outcome - prognosis) * precision, multiplier * precision),
    )


def _weak_lines(design: Floats, gram: Floats, free: int, outcome: Floats) -> tuple[Floats, float]:
    """One ridge prior for the lines that follow the `free` columns, at its likeliest variance.

    Returns the lines' prior SDs relative to the noise, or none, and their cost in rows.
    """
    cross = outcome @ design
    projection = _solve(gram[:free, :free], np.column_stack([gram[:free, free:], cross[:free]]))
    variances = np.diag(gram)[free:] / len(design) - design[:, free:].mean(axis=0) ** 2
    units = 1 / np.sqrt(np.where(variances > 1e-9, variances, 1))
    left = (gram[free:, free:] - gram[free:, :free] @ projection[:, :-1]) * units * units[:, None]
    residual = outcome - design[:, :free] @ projection[:, -1]
    values, vectors = np.linalg.eigh(left)
    scales = np.array([0, 0.3, 1, 3, 10, 30, 100])[:, None] / len(outcome)
    growth = 1 + scales * np.maximum(values, 0)
    explained = (scales * np.square(residual @ design[:, free:] * units @ vectors) / growth).sum(
        axis=1
    )
    remaining = np.maximum(residual @ residual - explained, 1e-100)
    deviance = (len(outcome) - free) * np.log(remaining) + np.log(growth).sum(axis=1)
    best = int(deviance.argmin())
    if best == 0:
        return units[:0], 0.0
    return units * np.sqrt(scales[best]), float((1 - 1 / growth[best]).sum())


def _spread(people: People, search: Search, residual: Floats) -> Floats:
    """Each row's relative standard deviation, bounded below so that no few rows dominate."""
    if len(residual) < FEWEST_TO_WEIGH:
        return np.ones(len(residual))
    size = np.minimum(np.abs(residual), np.quantile(np.abs(residual), 0.98))
    found = search.run(size[people.searched], np.ones((len(people.searched), 1)), (False,))
    design = people.design([(), *_terms(found, False)])
    fitted = design @ _solve(design.T @ design, size @ design)
    return np.maximum(fitted, 0.5 * size.mean()) + 1e-100
