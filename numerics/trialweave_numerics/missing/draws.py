"""Proper draws of one variable given the others, for many imputations at once.

Predictors are imputations × people × columns, or people × columns where all imputations share them.
They have no intercept, and are on a common scale.
"""

import numpy as np
from numpy.random import Generator
from scipy.special import logit, ndtr

from trialweave_numerics.regression import expit
from trialweave_protocol.wire import Flags, Floats

_FEWEST_DF = 3  # with fewer, a drawn variance has no mean
_FEWEST_TO_BALANCE = 5
_MOST_STEPS, _LONGEST_STEP = 30, 4.0


def _with_penalty(predictors: Floats) -> tuple[Floats, Floats]:
    """And with a free intercept."""
    design = np.concatenate([np.ones((*predictors.shape[:-1], 1)), predictors], axis=-1)
    return design, _penalty(predictors.shape[-1])


def _penalty(width: int) -> Floats:
    """The prior gives the linear predictor an SD of about 3, in residual deviations or log odds: it
    matters only where the people cannot tell."""
    return np.diag(np.append(1e-9, np.full(width, max(width / 8, 0.25))))


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[..., None])[..., 0]


def balanced_normal(count: int, width: int, random: Generator) -> Floats:
    """Standard normal draws that cancel over the imputations, so that a result owes little to
    their luck."""
    draws = random.standard_normal((count, width))
    if count < _FEWEST_TO_BALANCE:
        return draws
    return (draws - draws.mean(axis=0)) * (count / (count - 1)) ** 0.5


def drawn_numbers(
    predictors: Floats, values: Floats, known: Flags, count: int, random: Generator
) -> Floats:
    """For everyone, `count` draws from a normal regression's posterior predictive distribution."""
    whole, level = _with_penalty(predictors)[0], values[known].mean()
    both = np.concatenate([whole, whole[..., :1] * (values - level)[:, None]], axis=-1)
    seen = both[..., known, :]
    slopes, sd = drawn_regression(seen.swapaxes(-1, -2) @ seen, count, random)
    return level + _times(whole, slopes) + sd * balanced_normal(count, len(known), random)


def drawn_regression(products: Floats, count: int, random: Generator) -> tuple[Floats, Floats]:
    """Coefficients and residual deviations from the posterior.

    `products` are the cross-products of an intercept, the predictors and, last, the response.
    """
    gram, cross, penalty = (
        products[..., :-1, :-1],
        products[..., -1, :-1],
        _penalty(products.shape[-1] - 2),
    )
    inverse = np.asarray(np.linalg.inv(gram + penalty), dtype=np.float64)
    best = _times(inverse, cross)
    squares = products[..., -1, -1] - np.sum(best * (cross + best @ penalty), axis=-1)
    df = gram[..., 0, 0] - len(penalty) + np.einsum("...ii,i", inverse, np.diag(penalty))
    sd = np.sqrt(squares.clip(0) / random.chisquare(np.maximum(df, _FEWEST_DF), count))[:, None]
    root = np.asarray(np.linalg.cholesky(inverse), dtype=np.float64)
    return best + sd * _times(root, balanced_normal(count, len(penalty), random)), sd


def drawn_events(
    predictors: Floats, events: Floats, known: Flags, count: int, random: Generator
) -> Floats:
    """The same from a logistic regression, by the Bayesian bootstrap. Draws from its normal
    approximation would invent events in an arm that has few."""
    whole, penalty = _with_penalty(predictors)
    design, events = whole[..., known, :], events[known]
    if np.ptp(events) == 0:
        return np.full((count, len(known)), events[0])
    across, weights = design.swapaxes(-1, -2), random.standard_exponential((count, len(events)))
    coefficients = np.zeros((count, len(penalty)))
    coefficients[:, 0] = logit(weights @ events / weights.sum(axis=1))
    for _ in range(_MOST_STEPS):
        risks = expit(_times(design, coefficients))
        score = _times(across, weights * (events - risks)) - coefficients @ penalty
        information = across * (weights * risks * (1 - risks))[:, None] @ design + penalty
        step = np.asarray(np.linalg.solve(information, score[..., None])[..., 0], dtype=np.float64)
        longest = np.abs(_times(design, step)).max(axis=1, keepdims=True)
        # A full step can overshoot where events are rare.
        coefficients += step / np.maximum(longest / _LONGEST_STEP, 1)
        if longest.max() < 1e-4:
            break
    return 1.0 * (
        ndtr(balanced_normal(count, len(known), random)) < expit(_times(whole, coefficients))
    )
