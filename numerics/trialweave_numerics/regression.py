"""Linear and logistic regression with an intercept, for working and outcome models."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialweave_protocol.wire import Floats

_MOST_STEPS = 60
_BLOCK = 2048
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


def row_blocks(count: int) -> list[slice]:
    """Few enough rows at a time that their columns stay in the processor's cache."""
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]


def squared_lengths(columns: Floats, transform: Floats) -> Floats:
    """Of each row of `columns @ transform`, which is never held whole."""
    lengths = np.empty(len(columns))
    for rows in row_blocks(len(columns)):
        block = transform.T @ columns[rows].T
        lengths[rows] = np.einsum("ij,ij->j", block, block)
    return lengths


def highest_leverages(design: Floats) -> Floats:
    """The largest leverage in a regression on the first column, on the first two, and so on."""
    products = design.T @ design
    # With this, a column that earlier ones span adds nothing, where it would stop the factoring.
    products += np.diag(1e-12 * products.diagonal() + np.finfo(float).tiny)
    whitening = np.linalg.inv(np.linalg.cholesky(products))
    blocks = (np.square(whitening @ design[rows].T) for rows in row_blocks(len(design)))
    return np.max([block.cumsum(axis=0).max(axis=1) for block in blocks], axis=0)


def weighted_products(columns: Floats, weights: Floats) -> Floats:
    """X′WX for weights that are not negative, a block at a time so that X is never copied."""
    products, roots = np.zeros((columns.shape[1],) * 2), np.sqrt(weights)[:, None]
    for rows in row_blocks(len(columns)):
        block = columns[rows] * roots[rows]
        products += block.T @ block
    return products


def signed_products(columns: Floats, weights: Floats) -> Floats:
    """X′WX for weights of either sign, at twice the cost."""
    products = np.zeros((columns.shape[1],) * 2)
    for rows in row_blocks(len(columns)):
        products += (columns[rows].T * weights[rows]) @ columns[rows]
    return products


def standardise(columns: Floats) -> tuple[Floats, Floats]:
    """Centre and scale in place. Gives the means, and the spreads: infinite for a constant."""
    centres, varies = columns.mean(axis=0), np.ptp(columns, axis=0) > 0
    columns -= centres
    squares = np.einsum("ij,ij->j", columns, columns)
    spreads = np.where(varies, np.sqrt(squares / len(columns)), np.inf)
    columns /= spreads
    return centres, spreads


def mean_outcome(coefficients: Floats, columns: Floats, logistic: bool) -> Floats:
    linear = coefficients[0] + columns @ coefficients[1:]
    return expit(linear) if logistic else linear


@dataclass(frozen=True)
class Regression:
    coefficients: Floats  # the intercept comes first
    residuals: Floats
    weights: Floats  # the variance function at each row
    leverage: Floats
    logistic: bool
    exact: bool  # no residual is left to estimate a variance from
    design: Floats  # standardised
    solver: Floats

    @cached_property
    def sensitivity(self) -> Floats:
        """Rows × coefficients: their change per unit of a row's residual."""
        return self.design @ self.solver

    def covariance(self, robust: bool) -> Floats:
        """HC3, or the model's own."""
        n, width = self.sensitivity.shape
        if self.exact:
            raise NotEstimable("the model fits the outcome exactly")
        if robust:
            if self.leverage.max() > 1 - 1e-10:
                raise NotEstimable("a row has leverage 1")
            variances = np.square(self.residuals / (1 - self.leverage))
        elif self.logistic:
            variances = self.weights
        else:
            variances = np.full(n, self.residuals @ self.residuals / (n - width))
        return weighted_products(self.sensitivity, variances)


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
        leverage=weights * squared_lengths(design, whitening),
        design=design,
        solver=whitening @ (to_original @ whitening).T,
        logistic=logistic,
        exact=bool(np.std(outcome - fitted) < 1e-9 * outcome.std()),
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
