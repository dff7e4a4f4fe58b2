"""Linear and logistic regression with an intercept, for working and outcome models."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialweave_numerics.tall_matrices import (
    may_exceed,
    squared_lengths,
    standardise,
    weighted_products,
)
from trialweave_protocol.wire import Floats

_MOST_STEPS = 60
_LARGEST_VARIANCE = 1e6  # of a standardised log odds ratio; beyond it the outcome is separated
_SMALLEST_EIGENVALUE = 1e-11
_LARGEST_EXPONENT = 700.0


class NotEstimable(ArithmeticError):
    """The data give no finite estimate."""


def expit(log_odds: Floats) -> Floats:
    return 1 / (1 + np.exp(np.minimum(-log_odds, _LARGEST_EXPONENT)))


def softplus(values: Floats) -> Floats:
    """log(1 + exp(x)), several times as fast as NumPy's `logaddexp`."""
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


def with_intercept(*columns: Floats) -> Floats:
    return np.vstack([np.ones(len(columns[0])), *map(np.transpose, columns)]).T


def mean_outcome(coefficients: Floats, columns: Floats, logistic: bool) -> Floats:
    linear = coefficients[0] + columns @ coefficients[1:]
    return expit(linear) if logistic else linear


@dataclass(frozen=True)
class Regression:
    coefficients: Floats  # the intercept comes first
    residuals: Floats
    weights: Floats  # the variance function at each row
    logistic: bool
    design: Floats  # standardised
    whitening: Floats
    solver: Floats

    @cached_property
    def leverage(self) -> Floats:
        return self.weights * squared_lengths(self.design, self.whitening)

    def has_leverage(self, limit: float) -> bool:
        """Whether some row's reaches the limit."""
        suspects = may_exceed(self.design, self.whitening, limit / self.weights.max())
        return bool(suspects.any() and self.leverage.max() >= limit)

    @cached_property
    def sensitivity(self) -> Floats:
        """Rows × coefficients: their change per unit of a row's residual."""
        return self.design @ self.solver


def regress(columns: Floats, outcome: Floats, logistic: bool, ridge: float = 0.0) -> Regression:
    """Fit an intercept and `columns`. `ridge` penalises their standardised coefficients."""
    if np.ptp(outcome) == 0:
        raise NotEstimable("the outcome is constant")
    design = np.ones((len(columns), 1 + columns.shape[1]), order="F")
    design[:, 1:] = columns
    centres, spreads = standardise(design[:, 1:])
    penalty = np.diag([0.0] + [ridge] * columns.shape[1])
    information = design.T @ design + penalty
    if np.linalg.eigvalsh(information)[0] < _SMALLEST_EIGENVALUE * len(design):
        raise NotEstimable("the design is not of full rank")

    if logistic:
        standardised = _maximise_likelihood(design, outcome, penalty)
        fitted = expit(design @ standardised)
        weights = fitted * (1 - fitted)
        information = weighted_products(design, weights) + penalty
    else:
        standardised = np.linalg.solve(information, design.T @ outcome)
        fitted, weights = design @ standardised, np.ones(len(design))
    whitening = np.linalg.inv(np.linalg.cholesky(information)).T

    to_original = np.diag(np.append(1, 1 / spreads))
    to_original[0, 1:] = -centres / spreads
    return Regression(
        coefficients=to_original @ standardised,
        residuals=outcome - fitted,
        weights=weights,
        design=design,
        whitening=whitening,
        solver=whitening @ (to_original @ whitening).T,
        logistic=logistic,
    )


def _maximise_likelihood(design: Floats, outcome: Floats, penalty: Floats) -> Floats:
    def loss(coefficients: Floats) -> float:
        margins = (1 - 2 * outcome) * (design @ coefficients)
        return float(softplus(margins).sum() + coefficients @ penalty @ coefficients / 2)

    coefficients = np.zeros(design.shape[1])
    current = loss(coefficients)
    for _ in range(_MOST_STEPS):
        fitted = expit(design @ coefficients)
        information = weighted_products(design, fitted * (1 - fitted)) + penalty
        if np.linalg.eigvalsh(information)[0] < 1 / _LARGEST_VARIANCE:
            break
        step = np.linalg.solve(information, design.T @ (outcome - fitted) - penalty @ coefficients)
        if np.abs(step).max() < 1e-8:
            return coefficients + step
        while (reached := loss(coefficients + step)) > current * (1 + 1e-12):
            step /= 2
        coefficients, current = coefficients + step, reached
    raise NotEstimable("the outcome is separated")
