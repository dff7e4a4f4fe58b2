"""Pooling one estimate per trial. Trials lie along the first axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from trialweave_protocol.wire import Floats

Pooling = Literal["reml", "dl", "common"]


@dataclass(frozen=True)
class Pooled:
    estimate: float
    variance: float
    tau2: float
    i2: float  # a share, from 0 to 1
    q: float
    hartung_knapp: float  # the factor on the variance, before any truncation
    weights: Floats


def weighted_mean(estimates: Floats, variances: Floats) -> tuple[Floats, Floats, Floats]:
    """The inverse-variance mean, its variance, and the weighted sum of squares about it."""
    weights = 1 / variances
    variance = 1 / weights.sum(axis=0)
    mean = variance * (weights * estimates).sum(axis=0)
    return mean, variance, (weights * np.square(estimates - mean)).sum(axis=0)


def _typical_variance(variances: Floats) -> Floats:
    weights = 1 / variances
    total = weights.sum(axis=0)
    return (len(weights) - 1) * total / (weights * (total - weights)).sum(axis=0)


def dersimonian_laird(estimates: Floats, variances: Floats) -> Floats:
    q = weighted_mean(estimates, variances)[2]
    return np.maximum(q / (len(estimates) - 1) - 1, 0) * _typical_variance(variances)


def restricted_maximum_likelihood(estimates: Floats, variances: Floats) -> float:
    """The between-trial variance. A grid comes first, as the likelihood can have two peaks."""
    ceiling = 4 * (np.ptp(estimates) ** 2 + variances.max())
    grid = np.append(0, np.geomspace(variances.min() * 1e-4, ceiling, 200))
    totals = variances[:, None] + grid
    _, variance, q = weighted_mean(estimates[:, None], totals)
    best = int(np.argmin(np.log(totals).sum(axis=0) - np.log(variance) + q))

    def slope(tau2: float) -> float:
        weights = 1 / (variances + tau2)
        total = weights.sum()
        residuals = weights * (estimates - weights @ estimates / total)
        return float(residuals @ residuals - weights @ (total - weights) / total)

    return _crossing(slope, grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)])


def regression_reml(estimates: Floats, variances: Floats, design: Floats) -> float:
    """The same about a regression, whose `design` must be of full rank."""

    def fitted(tau2: float) -> tuple[Floats, Floats, Floats]:
        weights = 1 / (variances + tau2)
        information = (design.T * weights) @ design
        coefficients = np.linalg.solve(information, (weights * estimates) @ design)
        return weights, information, estimates - design @ coefficients

    def deviance(tau2: float) -> float:
        weights, information, residuals = fitted(tau2)
        determinants = np.linalg.slogdet(information)[1] - np.log(weights).sum()
        return float(determinants + weights @ residuals**2)

    def slope(tau2: float) -> float:
        weights, information, residuals = fitted(tau2)
        lost = np.trace(np.linalg.solve(information, (design.T * weights**2) @ design))
        return float(np.square(weights * residuals).sum() - weights.sum() + lost)

    ceiling = 4 * (np.square(fitted(0)[2]).sum() + variances.max())
    grid = np.append(0, np.geomspace(variances.min() * 1e-2, ceiling, 50))
    best = int(np.argmin([deviance(each) for each in grid]))
    return _crossing(slope, grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)])


def _crossing(falling: Callable[[float], float], low: float, high: float) -> float:
    """Where a falling function crosses zero, or the end nearest to that."""
    if falling(low) <= 0:
        return float(low)
    if falling(high) >= 0:
        return float(high)
    from scipy.optimize import brentq  # only now, since it takes a fifth of a second

    return float(brentq(falling, low, high, xtol=1e-14 * high, rtol=1e-12))


class Heterogeneity(NamedTuple):
    """What is left once the estimates are regressed on a design with a row per trial."""

    q: float
    df: int
    typical_variance: float

    @property
    def dersimonian_laird(self) -> float:
        return max(self.q / self.df - 1, 0) * self.typical_variance if self.df else 0.0


def heterogeneity(estimates: Floats, variances: Floats, design: Floats) -> Heterogeneity:
    """`design` must be of full rank."""
    roots, df = 1 / np.sqrt(variances), len(design) - design.shape[1]
    basis = np.linalg.qr(design * roots[:, None])[0]
    residuals = roots * estimates - basis @ (basis.T @ (roots * estimates))
    trace = (1 - np.square(basis).sum(axis=1)) @ (1 / variances)
    return Heterogeneity(float(residuals @ residuals), df, float(df / trace) if df else math.inf)


def q_profile(estimates: Floats, variances: Floats, design: Floats, quantile: float) -> float:
    """The between-trial variance at which Q falls to this quantile of its distribution."""
    ceiling = len(estimates) * float(estimates.var()) / quantile
    return _crossing(
        lambda tau2: heterogeneity(estimates, variances + tau2, design).q - quantile, 0, ceiling
    )


def pool(estimates: Floats, variances: Floats, pooling: Pooling) -> Pooled:
    trials = len(estimates)
    if trials == 1:
        return Pooled(float(estimates[0]), float(variances[0]), 0.0, 0.0, 0.0, 1.0, np.ones(1))
    excess = float(dersimonian_laird(estimates, variances))
    if pooling == "reml":
        excess = restricted_maximum_likelihood(estimates, variances)
    tau2 = 0.0 if pooling == "common" else excess
    mean, variance, spread = weighted_mean(estimates, variances + tau2)
    return Pooled(
        estimate=float(mean),
        variance=float(variance),
        tau2=tau2,
        i2=float(excess / (excess + _typical_variance(variances))),
        q=float(weighted_mean(estimates, variances)[2]),
        hartung_knapp=float(spread / (trials - 1)),
        weights=variance / (variances + tau2),
    )
