"""Pooling one estimate per trial. Trials lie along the first axis."""

from dataclasses import dataclass
from typing import Literal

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

    def rising(tau2: float) -> bool:
        weights = 1 / (variances + tau2)
        residuals = estimates - np.average(estimates, weights=weights)
        trace = weights.sum() - weights @ weights / weights.sum()
        return bool(np.square(weights * residuals).sum() > trace)

    low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) else (low, middle)
    return float(low)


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
