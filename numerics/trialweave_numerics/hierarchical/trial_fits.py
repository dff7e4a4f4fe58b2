"""A trial's search and regressions on its own rows. Only what the gate blurs of them can leave."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from trialweave_numerics.interactions import Adjustment, Ridge
from trialweave_numerics.tall_matrices import combined
from trialweave_numerics.terms.heavy_tails import effective_people
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary
from trialweave_numerics.terms.screening import (
    evidence,
    plain_squares,
    screen_roles,
    screened_products,
)
from trialweave_numerics.terms.search import (
    FEW_PEOPLE,
    Choice,
    Search,
    orthonormal,
    whitener,
)
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats, Integers

SEARCH_CELLS = 6_000_000  # rows × catalogue shapes; a larger trial searches on a random part
SEARCH_ROWS = (4000, 12_000)
MOST_HINTS, LEAST_HINT = 4, 12
MOST_WITHIN = 0.95  # of the residual variance that may lie between clusters


class Found(NamedTuple):
    prognosis: list[Term]
    effect: list[Term]


def find_terms(
    library: TermLibrary,
    covariates: Floats,
    contrast: Floats,
    outcome: Floats,
    given: Floats,
    most: int,
    binary: bool,
    spread: Floats,
) -> Found:
    """The rows must be in a random order. The columns of `given` are always in the model."""
    rows = slice(int(np.clip(SEARCH_CELLS // (len(library.singles) + 1), *SEARCH_ROWS)))
    if not most or not contrast[rows].any():
        return Found([], [])
    weights = 1 / spread[rows] if np.ptp(spread) else None
    search = Search(library, BasisEvaluator(covariates[rows]), contrast[rows], most, None, weights)
    fixed = np.column_stack([given[rows], contrast[rows]]) / spread[rows, None]
    outcome = (outcome[rows] - outcome[rows].mean()) / spread[rows]
    chosen = search.run(outcome, fixed, (False, True), binary=binary)
    if hints := _hints(search, chosen, outcome, fixed):
        chosen = search.run(outcome, fixed, (False, True), chosen, hints, binary=binary)
    # A term that a few people here decide would be wild for the like of them elsewhere.
    design = search.heights.design([choice.term for choice in chosen])
    broad = effective_people(design - design.mean(axis=0)) > min(FEW_PEOPLE, len(design) / 8) / 2
    chosen = list(compress(chosen, broad))
    return Found(*([c.term for c in chosen if c.modifies == role] for role in (False, True)))


def beyond_the_axes(library: TermLibrary, covariates: Floats, first: Floats) -> Floats:
    """After the `first` columns, how far long-tailed numbers pass their axes' ends, where every
    shape is level."""
    tailed = [shapes for shapes in library.shapes if shapes.scores]
    columns = np.empty((len(covariates), first.shape[1] + len(tailed)), order="F")
    columns[:, : first.shape[1]] = first
    for column, shapes in zip(columns.T[first.shape[1] :], tailed, strict=True):
        values = covariates[:, shapes.covariate]
        np.subtract(values, values.clip(shapes.knots[0], shapes.knots[-1]), out=column)
        column[np.isnan(values)] = 0
    return columns


def _hints(search: Search, chosen: list[Choice], outcome: Floats, fixed: Floats) -> list[Choice]:
    """Products that show in the residual although their factors alone may not."""
    span = orthonormal(np.hstack([fixed, search.columns(chosen)]))
    residual = outcome - span @ (span.T @ outcome)
    products, hints = screened_products(search.library), []
    for modifies, multiplier in enumerate(search.columns([Choice(False, ()), Choice(True, ())]).T):
        # The plain chi-squared is cheap, and the evidence is never larger.
        plain = plain_squares(search.heights, search.library, multiplier, residual)
        hopeful = list(compress(products, plain > LEAST_HINT))
        roles = [(multiplier, residual)]
        strength = evidence(screen_roles(search.heights, hopeful, roles, 1e-8 * outcome.var())[0])
        best = np.argsort(-strength)[:MOST_HINTS]
        hints += [Choice(bool(modifies), hopeful[j]) for j in best if strength[j] > LEAST_HINT]
    return hints


class Clusters(NamedTuple):
    """Generalised least squares for a random intercept, as a part of each cluster's mean removed.

    A term that varies within clusters then keeps the precision that comparisons within them have.
    """

    cluster: Integers  # in runs
    removed: Floats | None  # by cluster

    @classmethod
    def of(cls, cluster: Integers, residual: Floats) -> "Clusters":
        """The intraclass correlation is the residuals', by analysis of variance."""
        sizes, people = np.bincount(cluster), len(cluster)
        if not 2 < len(sizes) < people:
            return cls(cluster, None)
        means = np.bincount(cluster, residual) / sizes
        within = np.square(residual - means[cluster]).sum() / (people - len(sizes))
        typical = (people - sizes @ sizes / people) / (len(sizes) - 1)
        between = max(sizes @ means**2 / (len(sizes) - 2) - within, 0) / typical
        share = min(between / (between + within + 1e-300), MOST_WITHIN)
        return cls(cluster, 1 - np.sqrt((1 - share) / (1 - share + sizes * share)))

    def among(self, start: int, end: int) -> "Clusters":
        """Of rows that hold whole clusters."""
        if self.removed is None:
            return self
        first, last = self.cluster[[start, end - 1]]
        return Clusters(self.cluster[start:end] - first, self.removed[first : last + 1])

    def whiten(self, values: Floats) -> Floats:
        if self.removed is None:
            return values
        sums = np.add.reduceat(values, np.flatnonzero(np.diff(self.cluster, prepend=-1)))
        return values - (sums.T * self.removed / np.bincount(self.cluster)).T[self.cluster]


class Regression(NamedTuple):
    coefficients: Floats
    covariance: Floats
    influence: Floats
    residual: Floats  # times `inflation`, which makes up for what the fit took from it
    inflation: float = 1.0


def regress(
    adjustment: Adjustment | None, columns: Floats, outcome: Floats, least: float
) -> Regression:
    """Least squares beyond the `adjustment`, whatever the columns' rank.

    The covariance is the plain one, widened in each direction where the sandwich's is larger, so
    that it neither assumes even noise nor trusts a few residuals. `least` floors their variance.
    """
    left, remainder = columns, outcome
    if adjustment:
        left, remainder = adjustment.left(columns), adjustment.left(outcome)
    root = whitener(left.T @ columns)
    influence = combined([left], root @ root.T)
    coefficients = outcome @ influence
    residual = remainder - left @ coefficients
    spent = root.shape[1] + (adjustment.spent if adjustment else 0)
    residual *= (inflation := float(np.sqrt(len(outcome) / max(len(outcome) - spent, 1))))
    plain = max(np.mean(residual**2), 1e-12 * np.mean(outcome**2), least)
    products = influence.T @ influence
    sandwich = np.square(residual) @ np.square(influence) / (products.diagonal() + 1e-300)
    spreads = np.sqrt(np.maximum(sandwich, plain))
    covariance = products * np.outer(spreads, spreads)
    return Regression(coefficients, covariance, influence, residual, inflation)


def adjusted(
    library: TermLibrary,
    heights: BasisEvaluator,
    terms: Sequence[Term],
    given: Sequence[Floats],
    clusters: Clusters,
    ridge: Ridge,
) -> Adjustment:
    """For the `given` columns and the `terms` freely, and for all lines under a ridge."""
    free = list(map(clusters.whiten, [*given, heights.design(terms)]))
    ridge = ridge if clusters.removed is None else Ridge()
    lines = clusters.whiten(all_lines(library, heights, ridge))
    return Adjustment.of(free, lines, clusters.cluster, ridge)


def all_lines(library: TermLibrary, heights: BasisEvaluator, ridge: Ridge) -> Floats:
    """The `ridge` may still have them."""
    if ridge.columns is None:
        return heights.stored_design([*library.lines, *library.scores])
    return ridge.columns
