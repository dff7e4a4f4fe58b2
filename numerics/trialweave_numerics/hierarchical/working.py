"""A site's working data: its rows made fit for shared regressions, with a prognosis of its own.

None of this leaves the site. Randomisation makes the effect estimates valid whatever the
prognostic model is; a better one only makes them more precise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialweave_numerics.hierarchical.axes import clamp
from trialweave_numerics.hierarchical.screening import evidence, screen, screened_products
from trialweave_numerics.hierarchical.search import Choice, Search, orthonormal
from trialweave_numerics.hierarchical.shapes import Heights, Vocabulary
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats, Integers

SEARCH_CELLS = 6_000_000  # rows × catalogue shapes; a larger site searches on a random part
SEARCH_ROWS = (2000, 8000)
MOST_HINTS = 4
CLIPS = (6.0, 4.0, 3.0, 2.0, 1.5)  # in robust standard deviations


@dataclass(frozen=True)
class Working:
    vocabulary: Vocabulary
    covariates: Floats  # clamped
    contrast: Floats  # the treatment less its probability
    measured: Floats  # the outcome, moved to where the covariates were clamped
    binary: bool
    searched: Integers  # the rows that searches and screens use
    search: Search
    chosen: list[Choice]
    adjusters: Floats  # prognostic columns with free coefficients
    lines: Floats  # prognostic columns with coefficients of prior variance `noise`
    outcome: Floats  # `measured`, with extreme residuals pulled in
    prognosis: Floats
    effect: Floats
    precision: Floats  # the root of each row's relative weight
    noise: float
    freedom: float

    def terms(self, modifies: bool) -> list[Term]:
        return [choice.term for choice in self.chosen if choice.modifies == modifies]

    def design(self, terms: Sequence[Term]) -> Floats:
        return Heights(self.covariates, remember=len(self.contrast) < 20_000).design(terms)


def prepare(
    vocabulary: Vocabulary,
    covariates: Floats,
    contrast: Floats,
    outcome: Floats,
    binary: bool,
    smallest_cell: int,
    seed: int,
) -> Working:
    """Search the site's own rows for a model, and clamp the covariates."""
    size = int(np.clip(SEARCH_CELLS // (len(vocabulary.singles) + 1), *SEARCH_ROWS))
    searched = np.sort(np.random.default_rng(seed).permutation(len(outcome))[:size])
    search = Search(vocabulary, covariates[searched], contrast[searched])
    intercepts = np.column_stack([np.ones(len(outcome)), contrast])
    chosen = search.run(outcome[searched], intercepts[searched], (False, True))
    hints = _hints(search, chosen, outcome[searched], intercepts[searched])
    if hints:
        chosen = search.run(outcome[searched], intercepts[searched], (False, True), chosen, hints)

    clamped = np.empty(covariates.shape, order="F")
    for column, axis in enumerate(vocabulary.axes):
        clamped[:, column] = clamp(covariates[:, column], axis, smallest_cell)
    # A clamped person's outcome moves with them, so that they do not bend the fit at the ends.
    as_measured = _columns(covariates, contrast, chosen)
    coefficients = _least_squares(np.hstack([intercepts, as_measured]), outcome)[2:]
    moved = outcome + (_columns(clamped, contrast, chosen) - as_measured) @ coefficients
    zeros = np.zeros(len(outcome))
    blank = Working(
        vocabulary, clamped, contrast, moved, binary, searched,
        Search(vocabulary, clamped[searched], contrast[searched]),
        chosen, intercepts, intercepts, moved, zeros, zeros, zeros + 1, 0.0, 0.0,
    )  # fmt: skip
    return _fit(blank, intercepts[:, :1])


def with_shared_prognosis(working: Working, shared: Floats) -> Working:
    """Refit around the other sites' prognosis, which enters with a coefficient of this site's."""
    given, rows = np.column_stack([np.ones(len(shared)), shared]), working.searched
    fixed = np.column_stack([given, working.contrast])
    chosen = working.search.run(working.outcome[rows], fixed[rows], (False,), working.chosen)
    return _fit(replace(working, chosen=chosen), given)


def _hints(search: Search, chosen: list[Choice], outcome: Floats, fixed: Floats) -> list[Choice]:
    """Products that show in the residual although their factors alone may not."""
    span = orthonormal(np.hstack([fixed, search.columns(chosen)]))
    residual = outcome - span @ (span.T @ outcome)
    products = screened_products(search.vocabulary)
    hints = []
    for modifies, multiplier in enumerate(fixed.T):
        strength = evidence(screen(search.heights, products, multiplier, residual, _keep_all))
        best = np.argsort(-strength)[:MOST_HINTS]
        hints += [Choice(bool(modifies), products[j]) for j in best if strength[j] > 12]
    return hints


def _keep_all(design: Floats) -> np.ndarray:
    return np.zeros(design.shape[1], dtype=bool)


def _columns(covariates: Floats, contrast: Floats, choices: Sequence[Choice]) -> Floats:
    design = Heights(covariates).design([choice.term for choice in choices])
    design[:, [choice.modifies for choice in choices]] *= contrast[:, None]
    return design


def _least_squares(design: Floats, outcome: Floats, penalty: Floats | float = 0.0) -> Floats:
    gram = design.T @ design
    return np.linalg.solve(
        gram + np.diag(penalty + 1e-10 * np.diag(gram) + 1e-100), design.T @ outcome
    )


def _fit(working: Working, given: Floats) -> Working:
    contrast, measured = working.contrast, working.measured
    adjusters = orthonormal(np.hstack([given, working.design(working.terms(False))]))
    modifiers = working.design([(), *working.terms(True)])
    free = np.hstack([adjusters, contrast[:, None] * modifiers])
    lines, spent = _weak_lines(working.design(working.vocabulary.lines), free, measured)
    design = np.hstack([free, lines])
    penalty = np.repeat([0.0, 1.0], [free.shape[1], lines.shape[1]])
    freedom = max(len(measured) - free.shape[1] - spent, 1.0)

    fitted = design @ _least_squares(design, measured, penalty)
    precision = _precision(
        working, fitted - contrast * (contrast @ fitted) / (contrast @ contrast), measured - fitted
    )
    weighted, outcome = design * precision[:, None], measured
    coefficients = _least_squares(weighted, outcome * precision, penalty)
    for _ in range(0 if working.binary else 2):
        fitted = design @ coefficients
        outcome = fitted + _pulled_in((measured - fitted) * precision) / precision
        coefficients = _least_squares(weighted, outcome * precision, penalty)
    effect = modifiers @ coefficients[adjusters.shape[1] : free.shape[1]]
    fitted = design @ coefficients
    # Weighting by the contrast keeps this right where the arms differ in size and in variance.
    squares = np.square((outcome - fitted) * precision)
    noise = float(np.average(squares, weights=contrast**2)) * len(outcome) / freedom
    if working.binary:
        noise = max(noise, 1 / (len(outcome) + 2))
    return replace(
        working,
        adjusters=adjusters,
        lines=lines,
        outcome=outcome,
        prognosis=fitted - contrast * effect,
        effect=effect,
        precision=precision,
        noise=noise,
        freedom=freedom,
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


def _precision(working: Working, mean: Floats, residual: Floats) -> Floats:
    """One over each row's relative standard deviation, bounded so that no few rows dominate."""
    if working.binary:
        risk = np.clip(mean, 0, 1)
        spread = np.sqrt(risk * (1 - risk) + 0.5 * np.mean(residual**2) + 1e-12)
    else:
        rows, size = working.searched, np.abs(residual)
        size = np.minimum(size, np.quantile(size, 0.98))
        found = working.search.run(size[rows], np.ones((len(rows), 1)), (False,))
        design = working.design([(), *(choice.term for choice in found)])
        spread = np.maximum(design @ _least_squares(design, size), 0.5 * size.mean()) + 1e-100
    return 1 / spread / np.sqrt(np.mean(1 / spread**2))


def _pulled_in(residual: Floats) -> Floats:
    """Huber's pseudo-residuals, at the clip that makes estimates most precise, if any does.

    A long tail on one side may carry the effect itself, so only its far end is ever clipped.
    """
    scale = 1.4826 * float(np.median(np.abs(residual)))
    best, least = residual, 0.9 * float(residual.var())
    for clip in CLIPS if scale > 0.05 * residual.std() else ():
        inside = np.clip(residual, -clip * scale, clip * scale)
        removed = residual - inside
        if clip < 4 and removed.sum() ** 2 > 6 * np.sum(removed**2):
            break
        pseudo = (inside - inside.mean()) / np.mean(removed == 0)
        if pseudo.var() < least:
            best, least = pseudo, float(pseudo.var())
    return best
