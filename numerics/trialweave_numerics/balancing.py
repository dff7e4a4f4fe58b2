"""Weights under which one trial has a target's means, exactly or nearly.

All are exponential tilts: the weights nearest to equal, in entropy, that meet their constraints.
A column's penalty lets its mean miss the target's by the penalty times its tilt; 0 is exact.
"""

import numpy as np

from trialweave_numerics.regression import corrected_hessian
from trialweave_numerics.tall_matrices import (
    column_variances,
    constant_columns,
    take_columns,
    weighted_products,
)
from trialweave_protocol.wire import Floats

_MOST_STEPS = 60
_TOLERANCE = 1e-11  # in standard deviations
_PENALTIES = (0, 0.01, 0.1, 1, 10)
_FEWEST = 10


class NoOverlap(ArithmeticError):
    """The target's means lie outside the convex hull of the trial's rows."""


def effective_size(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def normalised(exponents: Floats) -> tuple[float, Floats]:
    """The log of the exponentials' sum, and their shares of it."""
    weights = np.exp(exponents - exponents.max())
    return float(exponents.max() + np.log(weights.sum())), weights / weights.sum()


def tilt(gaps: Floats, penalties: Floats, offsets: Floats | float = 0.0) -> Floats:
    """The log weights' slopes on the columns less their targets, by Newton's method on the dual."""
    active = np.isfinite(penalties)
    gaps = np.asfortranarray(take_columns(gaps, active), dtype=np.float64)
    spreads = np.where(constant_columns(gaps), 1, np.sqrt(column_variances(gaps)))
    ridge = penalties[active] / spreads**2

    def dual(slopes: Floats) -> tuple[float, Floats]:
        total, weights = normalised(offsets + gaps @ (slopes / spreads))
        return total + ridge @ slopes**2 / 2, weights

    slopes = np.zeros(len(spreads))
    value, weights = dual(slopes)
    gradient = step = np.zeros(len(spreads))
    hessian = np.eye(len(spreads))
    for _ in range(_MOST_STEPS):
        means = weights @ gaps / spreads
        earlier, gradient = gradient, means + ridge * slopes
        if np.abs(gradient).max(initial=0) < _TOLERANCE:
            found = np.zeros(len(penalties))
            found[active] = slopes / spreads
            return found
        # Where exact weights exist, the dual cannot fall below the least offset.
        if value < np.min(offsets) - 1e-8 and not ridge.any():
            break
        if (corrected := corrected_hessian(hessian, step, earlier, gradient)) is not None:
            hessian = corrected
        else:
            hessian = weighted_products(gaps, weights) / np.outer(spreads, spreads)
            hessian -= np.outer(means, means)
            hessian += np.diag(ridge + 1e-13 * (1 + np.abs(hessian.diagonal())))
        step = np.linalg.solve(hessian, gradient)
        while (reached := dual(slopes - step))[0] > value + 1e-13 * (1 + abs(value)):
            step /= 2
        slopes, (value, weights) = slopes - step, reached
    raise NoOverlap


def nearest_weights(gaps: Floats, base: Floats, kept: float = 0.1) -> Floats:
    """As near the target's means as people get while a share is `kept` in effect. They sum to 1."""
    movable, offsets = ~constant_columns(gaps), np.log(base)
    fewest = max(kept * len(gaps), min(_FEWEST, len(gaps) / 2))
    variances = column_variances(gaps)
    for penalty in _PENALTIES:
        try:
            slopes = tilt(gaps, np.where(movable, penalty * variances, np.inf), offsets)
        except (NoOverlap, np.linalg.LinAlgError):
            continue
        if effective_size(weights := normalised(offsets + gaps @ slopes)[1]) >= fewest:
            return weights
    return base / base.sum()
