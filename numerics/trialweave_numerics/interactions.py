"""Regressions of an outcome on terms times the contrast, with each trial's own main effects.

The contrast is treatment less its chance. Each trial takes its main effects out of both sides, so
its scores can be added to other trials', and differences between trials do not count in them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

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

    whitened: Floats  # the fit to any column is whitened @ whitened.T @ column
    cluster: Integers  # in runs

    @classmethod
    def of(cls, free: Floats, shrunk: Floats, cluster: Integers) -> Self:
        """Beside an intercept. Together, the `shrunk` columns may explain as much as the noise."""
        centred = shrunk - shrunk.mean(axis=0)
        columns = np.column_stack([np.ones(len(free)), free, centred])
        spreads = centred.std(axis=0)
        penalties = np.append(np.zeros(1 + free.shape[1]), len(spreads) * spreads**2)
        products = columns.T @ columns
        products += np.diag(penalties + 1e-9 * np.diag(products) + 1e-18)
        return cls(np.linalg.solve(np.linalg.cholesky(products), columns.T).T, cluster)

    def left(self, values: Floats) -> Floats:
        return values - self.whitened @ (self.whitened.T @ values)

    def by_cluster(self, values: Floats) -> Floats:
        return np.add.reduceat(values, np.flatnonzero(np.diff(self.cluster, prepend=-1)))

    def cluster_scores(self, columns: Floats, residual: Floats, fitted: int = 0) -> Floats:
        """Enlarged for what this fit, and one of `fitted` more columns, took from the residual."""
        sizes = self.by_cluster(np.ones(len(residual)))
        leverage = np.square(self.by_cluster(self.whitened)).sum(axis=1) / sizes
        left = (1 - leverage - fitted / len(sizes)).clip(min=_LEAST_LEFT)
        return self.by_cluster(columns * residual[:, None]) / np.sqrt(left)[:, None]

    def scores(self, columns: Floats, outcome: Floats, residual: Floats | None = None) -> Scores:
        """By default the variances hold where none of the columns matters."""
        left = self.left(columns)
        residual = self.left(outcome) if residual is None else residual
        information = columns.T @ left
        # What the ridge leaves of the main effects varies too.
        widening = np.diag(information) / np.square(left).sum(axis=0).clip(min=1e-12)
        variances = np.square(self.cluster_scores(left, residual)).sum(axis=0) * widening
        return Scores(information, outcome @ left, variances, float(residual @ residual))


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
        covariance = np.linalg.inv(precision + np.diag(1 / priors))
        slopes = covariance @ scores / dispersion
        squares = slopes**2 + np.diag(covariance)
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
