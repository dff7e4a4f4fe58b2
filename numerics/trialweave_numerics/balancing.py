"""Entropy balancing: the weights nearest to equal under which a trial has a target's means."""

import numpy as np

from trialweave_numerics.regression import with_intercept
from trialweave_protocol.wire import Floats

_MOST_STEPS = 200
_TOLERANCE = 1e-11  # in standard deviations


class NoOverlap(ArithmeticError):
    """The target's means lie outside the convex hull of the trial's rows."""


def entropy_weights(columns: Floats, target_means: Floats) -> Floats:
    """Weights that sum to 1, by Newton's method on the convex dual."""
    spreads = np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), 1 + np.abs(target_means))
    gaps = (columns - target_means) / spreads

    def dual(tilt: Floats) -> tuple[float, Floats]:
        exponents = gaps @ tilt
        weights = np.exp(exponents - exponents.max())
        return float(exponents.max() + np.log(weights.sum())), weights / weights.sum()

    tilt = np.zeros(columns.shape[1])
    value, weights = dual(tilt)
    for _ in range(_MOST_STEPS):
        gradient = weights @ gaps
        if np.abs(gradient).max() < _TOLERANCE:
            return weights
        # Where weights exist, the dual's least value is their entropy, which is never negative.
        if value < -1e-8:
            break
        hessian = (gaps.T * weights) @ gaps - np.outer(gradient, gradient)
        step = np.linalg.solve(hessian + 1e-13 * np.eye(len(tilt)), gradient)
        while (reached := dual(tilt - step))[0] > value + 1e-13:
            step /= 2
        tilt, (value, weights) = tilt - step, reached
    raise NoOverlap


def effective_size(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def balanced_variance(scores: Floats, columns: Floats, weights: Floats) -> tuple[float, Floats]:
    """The trial's part of the variance of `weights @ scores`, and its slopes on the target's means.

    Balancing removes whatever the columns explain, and hands it to the target's sampling error.
    """
    spreads = columns.std(axis=0)
    roots = np.sqrt(weights)
    design = roots[:, None] * with_intercept((columns - weights @ columns) / spreads)
    solver = np.linalg.pinv(design, rcond=1e-5)
    coefficients = solver @ (roots * scores)
    residuals = roots * scores - design @ coefficients
    # Heavy rows pull the fit towards themselves, so their residuals are too small.
    leverage = np.minimum(np.einsum("ij,ji->i", design, solver), 0.9)
    return float(weights @ np.square(residuals / (1 - leverage))), coefficients[1:] / spreads
