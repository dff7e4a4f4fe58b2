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
# The first Hessians are of an eighth of the rows, but of no fewer than so many for each column.
_ROUGH_HESSIANS, _ROUGH_SHARE, _ROUGH_ROWS = 8, 8, 100


class NoOverlap(ArithmeticError):
    """The target's means lie outside the convex hull of the trial's rows."""


def effective_size(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def normalised(exponents: Floats) -> tuple[float, Floats]:
    """The log of the exponentials' sum, and their shares of it."""
    weights = np.exp(exponents - exponents.max())
    return float(exponents.max() + np.log(weights.sum())), weights / weights.sum()


def tilt(
    columns: Floats,
    penalties: Floats,
    offsets: Floats | float = 0.0,
    targets: Floats | None = None,
    variances: Floats | None = None,
) -> Floats:
    """The log weights' slopes on the columns, by Newton's method on the dual.

    The `targets` are zero by default. `variances` are the columns', if they are at hand.
    """
    active = np.isfinite(penalties)
    columns = np.asfortranarray(take_columns(columns, active), dtype=np.float64)
    variances = column_variances(columns) if variances is None else variances[active]
    spreads = np.where(constant_columns(columns), 1, np.sqrt(variances))
    ridge = penalties[active] / spreads**2
    wanted = 0 * spreads if targets is None else targets[active] / spreads

    def dual(slopes: Floats) -> tuple[float, Floats]:
        total, weights = normalised(offsets + columns @ (slopes / spreads) - wanted @ slopes)
        return total + ridge @ slopes**2 / 2, weights

    def curvature(weights: Floats, rows: int) -> Floats:
        own, shares = columns[:rows], weights[:rows] / (weights[:rows].sum() + 1e-300)
        means = shares @ own / spreads
        hessian = weighted_products(own, shares) / np.outer(spreads, spreads)
        hessian -= np.outer(means, means)
        return hessian + np.diag(ridge + 1e-13 * (1 + np.abs(hessian.diagonal())))

    slopes = np.zeros(len(spreads))
    value, weights = dual(slopes)
    gradient = step = np.zeros(len(spreads))
    hessian = np.eye(len(spreads))
    # Only the gradient must be exact. Where a rough Hessian misleads, all rows give the next.
    part = max(len(columns) // _ROUGH_SHARE, _ROUGH_ROWS * max(len(spreads), _ROUGH_ROWS))
    rough = _ROUGH_HESSIANS * (2 * part < len(columns))
    for _ in range(_MOST_STEPS + rough):
        earlier, gradient = gradient, weights @ columns / spreads - wanted + ridge * slopes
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
            hessian, rough = curvature(weights, part if rough > 0 else len(columns)), rough - 1
        step = np.linalg.solve(hessian, gradient)
        while (reached := dual(slopes - step))[0] > value + 1e-13 * (1 + abs(value)):
            step, rough = step / 2 * (rough <= 0), 0
        slopes, (value, weights) = slopes - step, reached
    raise NoOverlap


def nearest_weights(
    columns: Floats, base: Floats, kept: float = 0.1, targets: Floats | None = None
) -> Floats:
    """As near the target's means as people get while a share is `kept` in effect. They sum to 1."""
    movable, offsets = ~constant_columns(columns), np.log(base)
    fewest = max(kept * len(columns), min(_FEWEST, len(columns) / 2))
    variances = column_variances(columns)
    for penalty in _PENALTIES:
        penalties = np.where(movable, penalty * variances, np.inf)
        try:
            slopes = tilt(columns, penalties, offsets, targets, variances)
        except (NoOverlap, np.linalg.LinAlgError):
            continue
        if effective_size(weights := normalised(offsets + columns @ slopes)[1]) >= fewest:
            return weights
    return base / base.sum()
