"""Linear and logistic regression with an intercept, for working and outcome models."""

import numpy as np

from trialweave_numerics.tall_matrices import standardise, weighted_products
from trialweave_protocol.wire import Floats

_MOST_STEPS = 60
_LARGEST_VARIANCE = 1e6  # of a standardised log odds ratio; beyond it the outcome is separated
_SMALLEST_EIGENVALUE = 1e-11
_LARGEST_EXPONENT = 700.0
_MANY_COLUMNS = 40
_BRISK = 0.3  # the most that a step may leave of the gradient, for its Hessian to be kept


class NotEstimable(ArithmeticError):
    """The data give no finite estimate."""


def expit(log_odds: Floats) -> Floats:
    return 1 / (1 + np.exp(np.minimum(-log_odds, _LARGEST_EXPONENT)))


def softplus(values: Floats) -> Floats:
    """log(1 + exp(x)), several times as fast as NumPy's `logaddexp`."""
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


def with_intercept(*columns: Floats) -> Floats:
    return np.vstack([np.ones(len(columns[0])), *map(np.transpose, columns)]).T


def regress(columns: Floats, outcome: Floats, logistic: bool, ridge: float = 0.0) -> Floats:
    """Coefficients of an intercept and `columns`. `ridge` penalises the latter, standardised."""
    if np.ptp(outcome) == 0:
        raise NotEstimable("the outcome is constant")
    design = np.ones((len(columns), 1 + columns.shape[1]), order="F")
    design[:, 1:] = columns
    centres, spreads = standardise(design[:, 1:])
    penalty = np.diag([0.0] + [ridge] * columns.shape[1])
    gram = design.T @ design
    information = gram + penalty
    if np.linalg.eigvalsh(information)[0] < _SMALLEST_EIGENVALUE * len(design):
        raise NotEstimable("the design is not of full rank")

    if logistic:
        standardised = _maximise_likelihood(design, outcome, penalty, gram)
    else:
        standardised = np.linalg.solve(information, design.T @ outcome)

    to_original = np.diag(np.append(1, 1 / spreads))
    to_original[0, 1:] = -centres / spreads
    return to_original @ standardised


def corrected_hessian(
    hessian: Floats, step: Floats, before: Floats, after: Floats
) -> Floats | None:
    """BFGS's update for a step that took the gradient from `before` to `after`, if it was brisk.

    With many columns, forming a Hessian afresh costs as much as many steps. None says to do so.
    """
    if len(step) < _MANY_COLUMNS:
        return None
    change, expected = before - after, hessian @ step
    if not (np.abs(after).max() < _BRISK * np.abs(before).max() and change @ step > 0):
        return None
    gained = np.outer(change, change) / (change @ step)
    return np.asarray(hessian + gained - np.outer(expected, expected) / (expected @ step))


def _maximise_likelihood(design: Floats, outcome: Floats, penalty: Floats, gram: Floats) -> Floats:
    def loss(coefficients: Floats) -> tuple[float, Floats]:
        log_odds = design @ coefficients
        misfit = softplus((1 - 2 * outcome) * log_odds).sum()
        return float(misfit + coefficients @ penalty @ coefficients / 2), log_odds

    coefficients, information = np.zeros(design.shape[1]), gram / 4 + penalty
    current, score = loss(coefficients)[0], design.T @ (outcome - 0.5)
    for _ in range(_MOST_STEPS):
        if np.linalg.eigvalsh(information)[0] < 1 / _LARGEST_VARIANCE:
            break
        step = np.asarray(np.linalg.solve(information, score), dtype=np.float64)
        if np.abs(step).max() < 1e-8:
            return coefficients + step
        while (reached := loss(coefficients + step))[0] > current * (1 + 1e-12):
            step /= 2
        coefficients, current, fitted = coefficients + step, reached[0], expit(reached[1])
        before, score = score, design.T @ (outcome - fitted) - penalty @ coefficients
        if (corrected := corrected_hessian(information, step, before, score)) is None:
            corrected = weighted_products(design, fitted * (1 - fitted)) + penalty
        information = corrected
    raise NotEstimable("the outcome is separated")
