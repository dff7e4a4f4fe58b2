"""One trial's likelihood as a function of its slopes: the intercept or baseline hazard is its own.

Expansions of several trials therefore add up to that of a model stratified by trial.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialweave_numerics.regression import NotEstimable, expit, softplus, with_intercept
from trialweave_numerics.survival import partial_likelihood
from trialweave_numerics.tall_matrices import row_blocks, weighted_products
from trialweave_protocol.regression_models import Family
from trialweave_protocol.wire import Flags, Floats, Integers

_MOST_STEPS = 200
_LEAST_INFORMATION = 1e-6  # about a standardised slope; with less, the outcome is separated
_SMALLEST_EIGENVALUE = 1e-11


@dataclass(frozen=True)
class Outcomes:
    family: Family
    values: Floats  # for a Cox model, the times
    event: Flags
    cluster: Integers | None = None
    efron: bool = True

    @property
    def informative(self) -> bool:
        """Whether the likelihood depends on the slopes at all."""
        if self.family == "linear":
            return len(self.values) > 0
        return bool(self.event.any() and not (self.family == "logistic" and self.event.all()))


@dataclass(frozen=True)
class Expansion:
    """A log-likelihood to second order about `coefficients`."""

    outcomes: Outcomes
    coefficients: Floats
    value: float
    information: Floats
    # Each person's part of the score: a multiple of their centred row or, in a Cox model, a row.
    parts: Floats
    weights: Floats  # the variance function at each person; in a Cox model, the relative risk
    residuals: Floats  # empty in a Cox model
    centred: Floats  # the design less its weighted means
    level: Floats  # those means, and then the linear predictor's

    @property
    def score(self) -> Floats:
        return self.parts @ self.centred if self.parts.ndim == 1 else self.parts.sum(axis=0)

    def products(self) -> Floats:
        """Weighted cross-products of the centred design and, last, the working outcome."""
        slopes = self.information @ self.coefficients + self.score
        if self.outcomes.family == "linear":
            squares = len(self.weights) * self.outcomes.values.var()
        else:
            # No estimate depends on this entry. It is what a residual variance of 1 would give.
            squares = slopes @ pseudo_inverse(self.information) @ slopes + len(self.weights)
        return np.block([[self.information, slopes[:, None]], [slopes, squares]])

    @cached_property
    def _own_leverage(self) -> Floats:
        cox = self.outcomes.family == "cox"
        products = weighted_products(self.centred, self.weights) if cox else self.information
        return self.leverage(pseudo_inverse(products))

    def leverage(self, bread: Floats | None = None) -> Floats:
        """By default in a fit to these rows alone."""
        if bread is None:
            return self._own_leverage
        spread = np.empty(len(self.weights))
        for rows in row_blocks(len(spread)):
            block = self.centred[rows].T
            spread[rows] = np.einsum("ij,ij->j", bread @ block, block)
        return self.weights * (1 / self.weights.sum() + spread)

    def meat(self, bread: Floats | None) -> Floats:
        """The score's robust variance, with each person or cluster left out of the fit in turn.

        `bread` is the inverse information of the whole fit. This is HC3 for people and CR3 for
        clusters. For a Cox model, or with no `bread`, it is the plain sandwich's.
        """
        cluster, parts = self.outcomes.cluster, self.parts
        if self.outcomes.family == "cox":
            parts = parts if cluster is None else _by_cluster(parts, cluster)
        elif cluster is None:
            if bread is not None:
                slack = 1 - self.leverage(bread)
                parts = parts / np.where(slack > 1e-10, slack, np.inf)
            return weighted_products(self.centred, np.square(parts))
        elif bread is None:
            parts = _by_cluster(self.centred * parts[:, None], cluster)
        else:
            design = with_intercept(self.centred)
            inverse = np.pad(bread, (1, 0))
            inverse[0, 0] = 1 / self.weights.sum()
            scales = np.sqrt(np.where(np.diag(inverse) > 0, np.diag(inverse), 1))
            design, inverse = design * scales, inverse / np.outer(scales, scales)
            weighted = design * self.weights[:, None]
            own = np.stack([_by_cluster(weighted * x[:, None], cluster) for x in design.T], axis=1)
            scores = _by_cluster(design * self.residuals[:, None], cluster)[:, :, None]
            slack = np.eye(len(inverse)) - own @ inverse
            parts = ((np.linalg.pinv(slack, 1e-9) @ scores)[:, :, 0] / scales)[:, 1:]
        return parts.T @ parts


def _by_cluster(values: Floats, cluster: Integers) -> Floats:
    position = np.unique(cluster, return_inverse=True)[1]
    return np.column_stack([np.bincount(position, column) for column in values.T])


def square_root(products: Floats) -> Floats:
    """R with R'R = `products`, whatever the columns' scales, and no more rows than its rank."""
    scales = np.sqrt(np.maximum(np.diag(products), 0))
    divisors = np.where(scales > 0, scales, np.inf)
    values, vectors = np.linalg.eigh(products / np.outer(divisors, divisors))
    spanned = values > _SMALLEST_EIGENVALUE
    return (vectors[:, spanned] * np.sqrt(values[spanned])).T * scales


def repeatable_root(products: Floats) -> Floats:
    """That root, turned one way whichever eigenvectors a machine's LAPACK happens to choose."""
    root = square_root(products)
    guide = np.random.default_rng(0).standard_normal(root.T.shape)
    left, _, right = np.linalg.svd(root / np.linalg.norm(root, axis=0).clip(1e-150) @ guide)
    return np.asarray(root.T @ left @ right).T


def pseudo_inverse(products: Floats) -> Floats:
    """A generalised inverse that does not depend on the columns' scales."""
    diagonal = np.diag(products)
    scales = np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
    outer = np.outer(scales, scales)
    return np.linalg.pinv(products / outer, _SMALLEST_EIGENVALUE, hermitian=True) / outer


def independent_columns(products: Floats) -> Flags:
    """The columns that are no combination of earlier ones."""
    products = products.copy()
    kept = np.zeros(len(products), dtype=bool)
    for position, floor in enumerate(1e-9 * np.diag(products)):
        if (pivot := products[position, position]) > max(floor, 0):
            kept[position] = True
            products -= np.outer(products[position], products[position]) / pivot
    return kept


def expand(design: Floats, outcomes: Outcomes, coefficients: Floats) -> Expansion:
    design = np.asfortranarray(design)  # NumPy sums a narrow matrix's columns far faster so
    linear, values = design @ coefficients, outcomes.values
    offset = linear - linear.mean()
    if outcomes.family == "linear":
        fitted, weights = values.mean() + offset, np.ones(len(values))
        predictor, value = fitted, -float(np.square(values - fitted).sum()) / 2
    elif outcomes.family == "logistic":
        predictor = offset + _logistic_intercept(offset, float(values.sum()))
        fitted = expit(predictor)
        weights = np.maximum(fitted * (1 - fitted), 1e-300)
        value = -float(softplus((1 - 2 * values) * predictor).sum())
    else:
        predictor = offset - offset.max()
        predictor += np.log(outcomes.event.sum() / np.exp(predictor).sum())
        fitted = weights = np.exp(predictor)
        value = float(predictor[outcomes.event].sum())

    level = np.append(weights @ design, weights @ predictor) / weights.sum()
    # Rounding must not turn a constant column into a faint one.
    varies = np.ptp(design, axis=0) > 0
    centred = design - level[:-1]
    centred[:, ~varies] = 0
    if outcomes.family == "cox":
        value, information, parts, _ = partial_likelihood(
            centred, offset, values, outcomes.event, outcomes.efron
        )
        residuals = np.empty(0)
    else:
        residuals = values - fitted
        information, parts = weighted_products(centred, weights), residuals
    return Expansion(
        outcomes, coefficients, value, information, parts, weights, residuals, centred, level
    )


def _logistic_intercept(offset: Floats, events: float) -> float:
    middle = float(np.log(events / (len(offset) - events)))
    intercept, low, high = middle, middle - offset.max(), middle - offset.min()
    for _ in range(_MOST_STEPS):
        fitted = expit(offset + intercept)
        shortfall = events - fitted.sum()
        low, high = (intercept, high) if shortfall > 0 else (low, intercept)
        step = shortfall / max(fitted @ (1 - fitted), 1e-300)
        if abs(step) < 1e-7:
            return float(intercept + step)
        intercept = intercept + step if low <= intercept + step <= high else (low + high) / 2
    return float(intercept)


def maximise(
    design: Floats,
    outcomes: Outcomes,
    ridge: float = 0.0,
    start: Floats | None = None,
    free: Flags | None = None,
) -> Expansion:
    """The expansion at the maximum. `ridge` penalises standardised slopes.

    Slopes that are not `free`, and those of constant columns, stay at their `start`.
    """
    design = np.asfortranarray(design)
    spreads = np.array([column.std() for column in design.T])
    varies = np.ptp(design, axis=0) > 0
    if not outcomes.informative or not (ridge or varies.all()):
        raise NotEstimable("the outcome or a variable is constant")
    free = varies if free is None else free & varies
    scales = spreads[free]

    def penalised(at: Expansion) -> float:
        return at.value - ridge * float(np.square(at.coefficients[free] * scales).sum()) / 2

    current = expand(design, outcomes, np.zeros(len(spreads)) if start is None else start)
    if not free.any():
        return current
    floor = _SMALLEST_EIGENVALUE * len(design)
    floor = floor if outcomes.family == "linear" else _LEAST_INFORMATION
    for _ in range(_MOST_STEPS):
        curvature = current.information[np.ix_(free, free)] / np.outer(scales, scales)
        curvature += ridge * np.eye(len(scales))
        if np.linalg.eigvalsh(curvature)[0] < floor:
            break
        slope = current.score[free] / scales - ridge * current.coefficients[free] * scales
        step = np.zeros(len(spreads))
        step[free] = np.linalg.solve(curvature, slope) / scales
        reached = expand(design, outcomes, current.coefficients + step)
        # A ridge fit is only a point to expand about, so it need not be exact.
        if outcomes.family == "linear" or np.abs(step * spreads).max() < (0.03 if ridge else 1e-6):
            return reached
        while penalised(reached) < penalised(current) - 1e-12 * abs(current.value):
            step /= 2
            reached = expand(design, outcomes, current.coefficients + step)
        current = reached
    raise NotEstimable("the outcome is separated, or the design is not of full rank")
