"""Regressions of an outcome on terms times the contrast, with each trial's own main effects.

The contrast is treatment less its chance. Each trial takes its main effects out of both sides, so
its scores can be added to other trials', and differences between trials do not count in them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from trialweave_numerics.tall_matrices import (
    inverse_root,
    multiplied_products,
    quadratic_forms,
    row_blocks,
    subtract_fit,
)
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


@dataclass
class Ridge:
    """What is costly about a ridge on some columns, kept for their next fit."""

    columns: Floats | None = None  # as large as the site's data, and so soon let go
    products: Floats | None = None
    inverse: Floats | None = None
    squares: Floats | None = None  # by cluster, for the leverages


@dataclass(frozen=True)
class Adjustment:
    """A ridge regression on main effects. Randomisation keeps it valid, however poor its fit."""

    shrunk: Floats  # centred
    inverse: Floats  # of their penalised cross-products
    free: tuple[Floats, ...]  # each block less its fit to all before it, and whitened
    spent: float  # the fit's degrees of freedom
    cluster: Integers  # in runs
    ridge: Ridge

    @classmethod
    def of(
        cls, free: Floats, shrunk: Floats, cluster: Integers, ridge: Ridge | None = None
    ) -> Self:
        """Beside an intercept. Together, the `shrunk` columns may explain as much as the noise.

        They are centred in place, since they can be larger than all of a site's data. Fits to the
        same `shrunk` columns and clusters can share a `ridge`.
        """
        ridge = ridge or Ridge()
        if shrunk is not ridge.columns:
            shrunk -= shrunk.mean(axis=0)
            ridge.columns = shrunk
        if ridge.products is None or ridge.inverse is None:
            products = ridge.products = shrunk.T @ shrunk
            penalties = np.diag(products) * (shrunk.shape[1] / len(shrunk) + 1e-9) + 1e-18
            ridge.inverse = np.asarray(np.linalg.inv(products + np.diag(penalties)), np.float64)
        spent = float(np.sum(ridge.inverse * ridge.products))
        alone = cls(shrunk, ridge.inverse, (), spent, cluster, ridge)
        return alone.beside(np.ones(len(shrunk)), free)

    def beside(self, *free: Floats) -> Self:
        """With more columns that are not shrunk, at a fraction of a new fit's cost."""
        columns = np.vstack([each.T for each in free]).T
        left, squares = self.left(columns), np.einsum("ij,ij->j", columns, columns)
        whitened = (inverse_root(columns.T @ left, 1e-9 * squares + 1e-18) @ left.T).T
        spent = self.spent + float(np.einsum("ij,ij->", whitened, whitened))
        return replace(self, free=(*self.free, whitened), spent=spent)

    def left(self, values: Floats) -> Floats:
        left = np.array(values, order="F")
        slopes = self._slopes([each.T @ left for each in (self.shrunk, *self.free)])
        for columns, own in zip((self.shrunk, *self.free), slopes, strict=True):
            subtract_fit(left, columns, own)
        return left

    def _slopes(self, sums: list[Floats]) -> list[Floats]:
        return [self.inverse @ sums[0], *sums[1:]]

    def by_cluster(self, values: Floats) -> Floats:
        return values if len(self._starts) == len(values) else np.add.reduceat(values, self._starts)

    @cached_property
    def _starts(self) -> Integers:
        return np.flatnonzero(np.diff(self.cluster, prepend=-1))

    @cached_property
    def _leverages(self) -> Floats:
        """By cluster."""
        if self.ridge.squares is None:
            self.ridge.squares = quadratic_forms(self.by_cluster(self.shrunk), self.inverse)
        squares = self.ridge.squares.copy()
        for sums in map(self.by_cluster, self.free):
            squares += np.einsum("ij,ij->i", sums, sums)
        return squares / self.by_cluster(np.ones(len(self.cluster)))

    def _kept(self, fitted: int) -> Floats:
        """By cluster, the share of its residual's variance that the fits leave."""
        return np.maximum(1 - self._leverages - fitted / len(self._leverages), _LEAST_LEFT)

    def cluster_scores(self, columns: Floats, residual: Floats, fitted: int = 0) -> Floats:
        """Enlarged for what this fit, and one of `fitted` more columns, took from the residual."""
        return self.by_cluster(columns * residual[:, None]) / np.sqrt(self._kept(fitted))[:, None]

    def scores(self, columns: Floats, outcome: Floats, residual: Floats | None = None) -> Scores:
        """By default the variances hold where none of the `columns` matters."""
        sums = [each.T @ columns for each in (self.shrunk, *self.free)]
        return self._scores(columns.__getitem__, columns.T @ columns, sums, outcome, residual)

    def interaction_scores(self, contrast: Floats, outcome: Floats) -> tuple[Scores, Floats]:
        """Of the `shrunk` columns times the contrast, and those columns' own sums of squares."""
        shrunk, times = self.shrunk, contrast[:, None]
        assert self.ridge.products is not None
        mixed, products = multiplied_products(shrunk, contrast, self.ridge.products)
        sums = [mixed, *((each * times).T @ shrunk for each in self.free)]
        found = self._scores(lambda rows: shrunk[rows] * times[rows], products, sums, outcome, None)
        return found, np.diag(products)

    def _scores(
        self,
        columns_at: Callable[[slice], Floats],
        products: Floats,
        sums: list[Floats],
        outcome: Floats,
        residual: Floats | None,
    ) -> Scores:
        """A few whole clusters at a time, so that the columns are never copied."""
        residual = self.left(outcome) if residual is None else residual
        slopes, weights = self._slopes(sums), 1 / self._kept(0)
        information = products - np.concatenate(sums).T @ np.concatenate(slopes)
        scores, squares, variances = np.zeros((3, len(products)))
        ends = np.append(self._starts[1:], len(outcome))
        for units in row_blocks(len(ends)):
            starts = self._starts[units]
            rows = slice(starts[0], ends[units][-1])
            left = np.array(columns_at(rows), order="F")
            for columns, own in zip((self.shrunk, *self.free), slopes, strict=True):
                subtract_fit(left, columns[rows], own)
            scores += outcome[rows] @ left
            squares += np.einsum("ij,ij->j", left, left)
            left *= residual[rows, None]
            parts = left if len(starts) == len(left) else np.add.reduceat(left, starts - starts[0])
            variances += weights[units] @ np.square(parts, out=parts)
        # What the ridge leaves of the main effects varies too.
        variances *= np.diag(information) / squares.clip(min=1e-12)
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
        squares = slopes**2 + np.einsum("ij,ij->j", root, root)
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
