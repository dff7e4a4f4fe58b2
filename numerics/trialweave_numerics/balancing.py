"""Weights under which a trial has a target's means, exactly or nearly, and what they do to errors.

All are exponential tilts: the weights nearest to equal, in entropy, that meet their constraints.
A column's penalty lets its mean miss the target's by the penalty times its tilt; 0 is exact.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from trialweave_numerics.regression import corrected_hessian
from trialweave_numerics.tall_matrices import row_blocks, squared_lengths, weighted_products
from trialweave_protocol.wire import Floats, Integers

_MOST_STEPS = 200
_TOLERANCE = 1e-11  # in standard deviations
# The prior variance of the log density ratio beyond its linear part, shared among the features.
_CURVATURE = 0.1
_TUNING_PENALTIES = (30, 3, 1, 0.3, 0.1, 0.03, 0.01)
_SHORTFALL_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)

Acceptable = Callable[[Floats], bool]


class NoOverlap(ArithmeticError):
    """The target's means lie outside the convex hull of the trial's rows."""


class Balance(NamedTuple):
    weights: Floats  # they sum to 1
    penalties: Floats  # per column, in its own units squared; infinite where it is not balanced


def effective_size(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def normalised(exponents: Floats) -> tuple[float, Floats]:
    """The log of the exponentials' sum, and their shares of it."""
    weights = np.exp(exponents - exponents.max())
    return float(exponents.max() + np.log(weights.sum())), weights / weights.sum()


def tilt(gaps: Floats, penalties: Floats) -> Floats:
    """The log weights' slopes on the columns less their targets, by Newton's method on the dual."""
    active = np.isfinite(penalties)
    scaled = np.asfortranarray(gaps[:, active], dtype=np.float64)
    spreads = np.array([column.std() if np.ptp(column) else 1 for column in scaled.T])
    scaled /= spreads
    ridge = penalties[active] / spreads**2

    def dual(slopes: Floats) -> tuple[float, Floats]:
        total, weights = normalised(scaled @ slopes)
        return total + ridge @ slopes**2 / 2, weights

    slopes = np.zeros(len(spreads))
    value, weights = dual(slopes)
    gradient = step = np.zeros(len(spreads))
    hessian = np.eye(len(spreads))
    for _ in range(_MOST_STEPS):
        means = weights @ scaled
        earlier, gradient = gradient, means + ridge * slopes
        if np.abs(gradient).max(initial=0) < _TOLERANCE:
            found = np.zeros(len(penalties))
            found[active] = slopes / spreads
            return found
        # Where exact weights exist, the dual's least value is their entropy, which is not negative.
        if value < -1e-8 and not ridge.any():
            break
        if (corrected := corrected_hessian(hessian, step, earlier, gradient)) is not None:
            hessian = corrected
        else:
            hessian = weighted_products(scaled, weights) - np.outer(means, means)
            hessian += np.diag(ridge + 1e-13 * (1 + np.abs(hessian.diagonal())))
        step = np.linalg.solve(hessian, gradient)
        while (reached := dual(slopes - step))[0] > value + 1e-13 * (1 + abs(value)):
            step /= 2
        slopes, (value, weights) = slopes - step, reached
    raise NoOverlap


def balance(gaps: Floats, penalties: Floats) -> Balance:
    return Balance(normalised(gaps @ tilt(gaps, penalties))[1], penalties)


def balance_terms(gaps: Floats, terms: int) -> Balance:
    """Entropy balancing of the first `terms` columns."""
    return balance(gaps, np.where(np.arange(gaps.shape[1]) < terms, 0, np.inf))


def adaptive_penalties(gaps: Floats, linear: Balance, target_size: int) -> Floats:
    """Match a feature closely where it is plainly out of balance, and loosely otherwise.

    The outcome models catch the features that matter much, and these weights the features that
    differ much. Only a feature that does neither is missed, and its bias is the product of both.
    """
    weights, features = linear.weights, np.isinf(linear.penalties)
    squares, variances = _beyond_terms(gaps, linear)
    noise = np.square(weights) @ squares + variances / target_size
    excess = np.maximum(np.square((weights @ gaps)[features]) - 2 * noise, 0) / variances
    prior = excess + _CURVATURE / features.sum()
    return _with_features(linear, variances / (effective_size(weights) * prior))


def tuned_penalties(gaps: Floats, linear: Balance, folds: Integers) -> Floats:
    """The one penalty for all features whose density ratio has the least held-out loss."""
    variances = _beyond_terms(gaps, linear)[1]

    def held_out_loss(penalties: Floats) -> float:
        # The Kullback-Leibler loss, as the dual has it. The terms get a slight penalty here,
        # because part of a trial may miss a target that the whole reaches.
        loose = np.where(penalties == 0, 1e-3 * gaps.var(axis=0) + 1e-12, penalties)
        exponents = np.empty(len(gaps))
        for fold in np.unique(folds):
            exponents[folds == fold] = gaps[folds == fold] @ tilt(gaps[folds != fold], loose)
        return normalised(exponents)[0]

    ladder = (_with_features(linear, each * variances) for each in _TUNING_PENALTIES)
    return min(ladder, key=held_out_loss)


def balance_features(
    gaps: Floats, linear: Balance, penalties: Floats, acceptable: Acceptable
) -> Balance:
    """Loosened until the weights are acceptable and keep a quarter of their effective size."""
    for loosening in (1, 4, 16, 64):
        try:
            found = balance(gaps, loosening * penalties)
        except NoOverlap:
            continue
        kept = effective_size(found.weights) / effective_size(linear.weights)
        if kept >= 0.25 and acceptable(found.weights):
            return found
    return linear


def nearest_balance(gaps: Floats, terms: int, acceptable: Acceptable) -> Balance:
    """As near the target's means as a trial gets with half of its effective size."""
    movable = (np.arange(gaps.shape[1]) < terms) & (np.ptp(gaps, axis=0) > 0)
    for penalty in _SHORTFALL_PENALTIES:
        try:
            found = balance(gaps, np.where(movable, penalty * gaps.var(axis=0), np.inf))
        except NoOverlap:
            continue  # so far off, a slight penalty leaves one person all the weight
        if effective_size(found.weights) >= len(gaps) / 2 and acceptable(found.weights):
            return found
    return balance_terms(gaps, 0)


class Projection(NamedTuple):
    slopes: Floats  # columns × responses
    residuals: Floats


class Projector:
    """Weighted ridge regressions on the same columns, with an intercept.

    With a balance's own weights and penalties they are that balance's linearisation: the slopes
    hand on the target's sampling error, and the residuals are what is left of the trial's.
    """

    def __init__(self, columns: Floats, weights: Floats, penalties: Floats) -> None:
        self._columns, self._weights = columns, weights
        self._active = np.isfinite(penalties) & (columns != columns[:1]).any(axis=0)
        self._centres = (weights @ columns)[self._active]
        gram, roots = np.diag(penalties[self._active]).astype(np.float64), np.sqrt(weights)[:, None]
        for rows, block in self._blocks():
            block *= roots[rows]
            gram += block.T @ block
        spreads = np.array([column.std() for column in compress(columns.T, self._active)])
        values, vectors = np.linalg.eigh(gram / np.outer(spreads, spreads))
        spanned = values > 1e-9 * values.max(initial=0)
        self._whitening = vectors[:, spanned] / np.sqrt(values[spanned]) / spreads[:, None]

    def fit(self, responses: Floats) -> Projection:
        residuals = responses - self._weights @ responses
        weights = self._weights[:, None]
        cross = sum(block.T @ (weights[rows] * residuals[rows]) for rows, block in self._blocks())
        slopes = np.zeros((len(self._active), responses.shape[1]))
        slopes[self._active] = found = self._whitening @ (self._whitening.T @ cross)
        for rows, block in self._blocks():
            residuals[rows] -= block @ found
        return Projection(slopes, residuals)

    @cached_property
    def leverage(self) -> Floats:
        lengths = [squared_lengths(block, self._whitening) for _, block in self._blocks()]
        return self._weights * (1 + np.concatenate(lengths))

    def _blocks(self) -> Iterator[tuple[slice, Floats]]:
        for rows in row_blocks(len(self._columns)):
            block = self._columns[rows, self._active]
            block -= self._centres
            yield rows, block


def _beyond_terms(gaps: Floats, linear: Balance) -> tuple[Floats, Floats]:
    """The squares of what the terms leave of each feature, and their means: NaN for nothing."""
    features = gaps[:, np.isinf(linear.penalties)]
    novel = Projector(gaps, *linear).fit(features).residuals
    squares = np.square(novel, out=novel)
    variances = linear.weights @ squares
    return squares, np.where(variances > 1e-8, variances, np.nan)


def _with_features(linear: Balance, penalties: Floats) -> Floats:
    merged = linear.penalties.copy()
    merged[np.isinf(merged)] = np.where(np.isnan(penalties), np.inf, penalties)
    return merged
