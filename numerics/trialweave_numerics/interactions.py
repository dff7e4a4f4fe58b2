"""Regressions of an outcome on terms times the contrast, with each trial's own main effects.

The contrast is treatment less its chance. Each trial takes its main effects out of both sides, so
its scores can be added to other trials', and differences between trials do not count in them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from trialweave_numerics.tall_matrices import (
    are_ample,
    bordered,
    combined,
    inverse_root,
    leverages,
    multiplied_products,
    own_products,
    row_blocks,
    totals,
)
from trialweave_protocol.wire import Flags, Floats, Integers

_LEAST_LEFT = 0.05  # of a residual's variance, after fitting
_CLUSTERS_AT_ONCE = 8000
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

    def centre(self, columns: Floats) -> Floats:
        """In place, since they can be larger than all of a site's data. Gives their products."""
        if columns is not self.columns:
            means = totals([columns], np.ones(len(columns))) / max(len(columns), 1)
            columns -= means.astype(columns.dtype)
            self.columns = columns
        if self.products is None:
            self.products = own_products(columns)
        return self.products


@dataclass(frozen=True)
class Adjustment:
    """A ridge regression on main effects. Randomisation keeps it valid, however poor its fit."""

    blocks: tuple[Floats, ...]  # the shrunk columns, an intercept, and free ones; all else centred
    products: Floats
    penalties: Floats
    cluster: Integers  # in runs
    _latest: list[Floats] = field(default_factory=list, init=False)  # an outcome, and what is left

    @classmethod
    def of(
        cls,
        free: Floats | list[Floats],
        shrunk: Floats,
        cluster: Integers,
        ridge: Ridge | None = None,
    ) -> Self:
        """Beside an intercept. Together, the `shrunk` columns may explain as much as the noise.

        They are centred in place. Fits to the same ones can share a `ridge`.
        """
        products, (n, width) = (ridge or Ridge()).centre(shrunk), shrunk.shape
        penalties = np.diag(products) * (width / n + 1e-9) + 1e-18
        columns, slight = _free(np.ones(n), *(free if isinstance(free, list) else [free]))
        columns[:, 0] = 1
        return cls((shrunk,), products, penalties, cluster)._with(columns, slight)

    def beside(self, *free: Floats) -> Self:
        """With more columns that are not shrunk, at a fraction of a new fit's cost."""
        return self._with(*_free(*free))

    def _with(self, columns: Floats, penalties: Floats) -> Self:
        blocks, penalties = (*self.blocks, columns), np.append(self.penalties, penalties)
        products = bordered(self.products, totals(blocks, columns))
        return replace(self, blocks=blocks, products=products, penalties=penalties)

    @cached_property
    def _root(self) -> Floats:
        return inverse_root(self.products, self.penalties)

    @cached_property
    def spent(self) -> float:
        """The fit's degrees of freedom."""
        return float(np.sum(self._root @ self.products * self._root))

    def left(self, values: Floats) -> Floats:
        if self._latest and np.array_equal(values, self._latest[0]):
            return self._latest[1].copy()
        left = combined(self.blocks, self._root.T @ (self._root @ totals(self.blocks, values)))
        np.subtract(values, left, out=left)
        if values.ndim == 1:
            self._latest[:] = values.copy(), left.copy()
        return left

    def by_cluster(self, values: Floats) -> Floats:
        return values if len(self._starts) == len(values) else np.add.reduceat(values, self._starts)

    @cached_property
    def _starts(self) -> Integers:
        return np.flatnonzero(np.diff(self.cluster, prepend=-1))

    @cached_property
    def _leverages(self) -> Floats:
        """By cluster."""
        sums = list(map(self.by_cluster, self.blocks))
        squares = leverages(sums, self._root.T @ self._root, self.products)
        return squares / self.by_cluster(np.ones(len(self.cluster)))

    def _kept(self, fitted: int) -> Floats:
        """By cluster, the share of its residual's variance that the fits leave."""
        return np.maximum(1 - self._leverages - fitted / len(self._leverages), _LEAST_LEFT)

    def cluster_scores(self, columns: Floats, residual: Floats, fitted: int = 0) -> Floats:
        """Enlarged for what this fit, and one of `fitted` more columns, took from the residual."""
        return self.by_cluster(columns * residual[:, None]) / np.sqrt(self._kept(fitted))[:, None]

    def scores(self, columns: Floats, outcome: Floats, residual: Floats | None = None) -> Scores:
        """By default the variances hold where none of the `columns` matters."""
        sums = totals([*self.blocks, columns], columns)
        return self._scores(lambda start, end: columns[start:end], sums, outcome, residual)

    def scores_in_parts(self, columns_at: Callable[[int, int], Floats], outcome: Floats) -> Scores:
        """Of columns that are formed for a few whole clusters at a time, from a start to an end."""
        columns_at = lru_cache(1)(columns_at)

        def sums_at(start: int, end: int) -> Floats:
            columns = columns_at(start, end)
            return totals([*(each[start:end] for each in self.blocks), columns], columns)

        sums = np.sum([sums_at(start, end) for _, start, end in self._parts[::-1]], axis=0)
        return self._scores(columns_at, sums, outcome, None)

    def interaction_scores(self, contrast: Floats, outcome: Floats) -> tuple[Scores, Floats]:
        """Of the shrunk columns times the contrast, and those columns' own sums of squares."""
        (shrunk, *free), times = self.blocks, contrast[:, None]
        own = slice(shrunk.shape[1])
        mixed, products = multiplied_products(shrunk, contrast, self.products[own, own])
        sums = np.vstack([mixed, totals([shrunk], np.hstack(free) * times).T, products])
        found = self._scores(lambda a, b: shrunk[a:b] * times[a:b], sums, outcome, None)
        return found, np.diag(products)

    @cached_property
    def _parts(self) -> list[tuple[slice, int, int]]:
        """Some clusters, and the rows at which they start and end."""
        ends = np.append(self._starts[1:], len(self.cluster))
        parts = row_blocks(len(ends), _CLUSTERS_AT_ONCE)
        return [(each, int(self._starts[each][0]), int(ends[each][-1])) for each in parts]

    def _scores(
        self,
        columns_at: Callable[[int, int], Floats],
        sums: Floats,
        outcome: Floats,
        residual: Floats | None,
    ) -> Scores:
        """`sums` are the columns' products with the fit's own, and then with themselves."""
        sums, products = np.split(sums, [len(self.products)])
        explained, remainder = self._root @ sums, self.left(outcome)
        information = products - explained.T @ explained
        residual = remainder if residual is None else residual
        # The sandwich weighs each residual by what the fit leaves of the person's column. The
        # ridge's part in that is the costly one, and among ample people it is faint.
        blocks, slopes = self.blocks, self._root.T @ explained
        if are_ample(len(self._starts), len(self.products)):
            blocks, free = blocks[1:], slice(blocks[0].shape[1], None)
            root = inverse_root(self.products[free, free], self.penalties[free])
            slopes = root.T @ (root @ sums[free])
        (scores, squares, variances), weights = np.zeros((3, len(products))), 1 / self._kept(0)
        for units, start, end in self._parts:
            columns, own, starts = columns_at(start, end), residual[start:end], self._starts[units]
            scores += remainder[start:end] @ columns
            joined = np.vstack([each[start:end].T for each in blocks]).T
            left = np.matmul(joined, slopes, out=np.empty_like(columns))
            np.subtract(columns, left, out=left)
            squares += np.einsum("ij,ij->j", left, left)
            if len(starts) < len(left):
                left, own = np.add.reduceat(left * own[:, None], starts - start), np.ones(1)
            variances += (weights[units] * own**2) @ np.square(left, out=left)
        # What the ridge leaves of the main effects varies too.
        variances *= np.diag(information) / squares.clip(min=1e-12)
        return Scores(information, scores, variances, float(residual @ residual))


def _free(*blocks: Floats) -> tuple[Floats, Floats]:
    """Joined and centred, with penalties that only keep a redundant one from counting."""
    columns = np.vstack([each.T for each in blocks]).T
    penalties = 1e-9 * np.einsum("ij,ij->j", columns, columns) + 1e-18
    columns -= columns.mean(axis=0)
    return columns, penalties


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


def resolved(information: Floats, noise: float) -> Floats:
    """With no direction fainter than the `noise` in each entry could make it."""
    roots, vectors = np.linalg.eigh(information)
    least = max(noise * np.sqrt(len(roots)), 1e-6 * roots.max(initial=0), 1e-9)
    return np.asarray((vectors * roots.clip(min=least)) @ vectors.T)


def shrunk_slopes(information: Floats, scores: Floats, dispersion: float) -> Floats:
    """Posterior means under a long-tailed prior whose scale is learnt, so that few slopes stay.

    The `information` is `resolved`, and `dispersion` is the outcome's residual variance.
    """
    precision = information / dispersion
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
