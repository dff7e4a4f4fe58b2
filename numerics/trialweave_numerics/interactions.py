"""Regressions of an outcome on terms times the contrast, with each trial's own main effects.

The contrast is treatment less its chance. Each trial takes its main effects out of both sides, so
its scores can be added to other trials', and differences between trials do not count in them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import dtrmm

from trialweave_numerics.tall_matrices import inverse_root
from trialweave_protocol.wire import Flags, Floats, Integers

_LEAST_LEFT = 0.05  # of a residual's variance, after fitting
_SHRINKING_STEPS = 30
_DRAWS = 3999
# A term counts as measured if its information is this many times the noise in it.
_RESOLVED = 3.0


class Scores(NamedTuple):
    information: Floats  # terms × terms
    scores: Floats
    variances: Floats  # of the scores, by the sandwich
    residual_squares: float


@dataclass(frozen=True)
class Adjustment:
    """A ridge regression on main effects. Randomisation keeps it valid, however poor its fit."""

    # Side by side, these are W. The fit to any column is W @ W.T @ column.
    whitened: tuple[Floats, ...]
    cluster: Integers  # in runs

    @classmethod
    def of(cls, free: Floats, shrunk: Floats, cluster: Integers) -> Self:
        """Beside an intercept. Together, the `shrunk` columns may explain as much as the noise."""
        first = 1 + free.shape[1]
        columns = np.empty((len(free), first + shrunk.shape[1]), order="F")
        columns[:, 0], columns[:, 1:first] = 1, free
        np.subtract(shrunk, shrunk.mean(axis=0), out=columns[:, first:])
        products = columns.T @ columns
        squares = np.diag(products)
        penalties = squares * (np.arange(len(squares)) >= first) * shrunk.shape[1] / len(free)
        root = np.linalg.cholesky(products + np.diag(penalties + 1e-9 * squares + 1e-18))
        inverse = solve_triangular(root, np.eye(len(root)), lower=True)
        return cls((dtrmm(1.0, inverse.T, columns, side=1, overwrite_b=True),), cluster)

    def beside(self, *free: Floats) -> Self:
        """With more columns that are not shrunk, at a fraction of a new fit's cost."""
        columns = np.column_stack(free)
        left, squares = self.left(columns), np.square(columns).sum(axis=0)
        root = np.linalg.cholesky(columns.T @ left + np.diag(1e-9 * squares + 1e-18))
        return replace(
            self, whitened=(*self.whitened, solve_triangular(root, left.T, lower=True).T)
        )

    @cached_property
    def spent(self) -> float:
        """The fit's degrees of freedom."""
        return float(sum(np.einsum("ij,ij->", each, each) for each in self.whitened))

    def left(self, values: Floats) -> Floats:
        left = values
        for each in self.whitened:
            # Transposed, so that the fit keeps each column's values together.
            fit = ((values.T @ each) @ each.T).T
            left = np.subtract(left, fit, out=fit)
        return left

    def by_cluster(self, values: Floats) -> Floats:
        return values if len(self._starts) == len(values) else np.add.reduceat(values, self._starts)

    @cached_property
    def _starts(self) -> Integers:
        return np.flatnonzero(np.diff(self.cluster, prepend=-1))

    def _kept(self, fitted: int) -> Floats:
        """By cluster, the share of its residual's variance that the fits leave."""
        sizes, sums = (
            self.by_cluster(np.ones(len(self.cluster))),
            map(self.by_cluster, self.whitened),
        )
        leverage = np.sum([np.einsum("ij,ij->i", each, each) for each in sums], axis=0) / sizes
        return np.maximum(1 - leverage - fitted / len(sizes), _LEAST_LEFT)

    def cluster_scores(self, columns: Floats, residual: Floats, fitted: int = 0) -> Floats:
        """Enlarged for what this fit, and one of `fitted` more columns, took from the residual."""
        return self.by_cluster(columns * residual[:, None]) / np.sqrt(self._kept(fitted))[:, None]

    def scores(self, columns: Floats, outcome: Floats, residual: Floats | None = None) -> Scores:
        """By default the variances hold where none of the columns matters."""
        left = self.left(columns)
        residual = self.left(outcome) if residual is None else residual
        information, scores = columns.T @ left, outcome @ left
        # What the ridge leaves of the main effects varies too.
        widening = np.diag(information) / np.einsum("ij,ij->j", left, left).clip(min=1e-12)
        parts = self.by_cluster(np.multiply(left, residual[:, None], out=left))
        variances = 1 / self._kept(0) @ np.square(parts, out=parts) * widening
        return Scores(information, scores, variances, float(residual @ residual))


def measured_columns(information: Floats, noise: float) -> Flags:
    """The columns that earlier ones do not explain, as far as `noise` in each entry can show."""
    width = len(information)
    left, kept = information.copy(), np.zeros(width, dtype=bool)
    weights = np.eye(width)  # each column less its fit, as a combination of the columns
    for place, whole in enumerate(np.diag(information)):
        doubt = _RESOLVED * noise * weights[place] @ weights[place]
        if (pivot := left[place, place]) > max(doubt, 1e-9 * whole, 1e-9):
            kept[place] = True
            slopes = left[place] / pivot
            weights -= np.outer(slopes, weights[place])
            left -= np.outer(slopes, left[place])
    return kept


def shrunk_slopes(information: Floats, scores: Floats, dispersion: float, noise: float) -> Floats:
    """Posterior means under a long-tailed prior whose scale is learnt, so that few slopes stay.

    `dispersion` is the outcome's residual variance. `noise` is in each entry of `information`.
    """
    roots, vectors = np.linalg.eigh(information)
    least = max(noise * np.sqrt(len(scores)), 1e-6 * roots.max(initial=0), 1e-9)
    precision = (vectors * roots.clip(min=least)) @ vectors.T / dispersion
    priors = 1 / np.diag(precision)
    slopes = np.zeros(len(scores))
    for _ in range(_SHRINKING_STEPS if len(scores) else 0):
        root = inverse_root(precision, 1 / priors)
        slopes = root @ scores @ root / dispersion
        squares = slopes**2 + np.square(root).sum(axis=0)
        priors = (squares + np.exp(np.log(squares).mean()) / 2) / 1.5
    return slopes


def no_interaction_p(scores: Floats, covariance: Floats, linear: Flags) -> float | None:
    """The best of three statistics, against its own simulated null distribution.

    They are the sum of squared scores of the `linear` terms, that of the others, and the largest.
    """
    if not len(scores):
        return None
    spreads = np.sqrt(np.diag(covariance))
    root = np.linalg.cholesky(covariance / np.outer(spreads, spreads) + 1e-8 * np.eye(len(scores)))
    draws = np.random.default_rng(0).standard_normal((_DRAWS, len(scores))) @ root.T
    squares = np.square(np.vstack([scores / spreads, draws]))
    statistics = (
        squares[:, linear].sum(axis=1),
        squares[:, ~linear].sum(axis=1),
        squares.max(axis=1),
    )
    tails = np.array([len(each) - np.searchsorted(np.sort(each), each) for each in statistics])
    # Lines are the likeliest modifiers, so their sum gets half of the test's size.
    best = (tails / np.array([[2], [1], [1]])).min(axis=0)
    return float(np.mean(best <= best[0]))
