"""From each site's coarse marginals to public axes, and back to clamped covariates."""

import math
from collections.abc import Sequence

import numpy as np

from trialweave_numerics.grids import public_grid
from trialweave_protocol.axes import Axis, Marginal
from trialweave_protocol.wire import Floats

FINEST_SHARES = 100
PEOPLE_BETWEEN_KNOTS = 50


def describe(values: Floats, levels: int, smallest_cell: int) -> Marginal:
    known = np.sort(values[~np.isnan(values)])
    blanks = len(values) - len(known) >= max(smallest_cell, 1)
    points = np.empty(0) if levels else public_grid(known, smallest_cell)
    if not len(points):
        return Marginal(blanks=blanks)
    # One step of a share is at least twice the smallest cell, so no count follows from it.
    steps = int(np.clip(len(known) // (2 * max(smallest_cell, 1)), 2, FINEST_SHARES))
    shares = np.round(np.searchsorted(known, points, "right") / len(known) * steps) / steps
    return Marginal(
        points=tuple(points.tolist()),
        shares=tuple(shares.round(3).tolist()),
        whole=bool((known == known.round()).all()),
        blanks=blanks,
    )


def pool_axis(marginals: Sequence[Marginal], sizes: Sequence[int], levels: int) -> Axis:
    blanks = any(marginal.blanks for marginal in marginals)
    described = [(each, size) for each, size in zip(marginals, sizes, strict=True) if each.points]
    if levels or not described:
        return Axis(levels=levels, blanks=blanks)
    total = sum(size for _, size in described)
    curves = [(*_distribution(each), size / total) for each, size in described]
    points = np.unique(np.concatenate([curve[0] for curve in curves]))
    below = sum(weight * np.interp(points, at, shares) for at, shares, weight in curves)
    steps = int(np.clip(total // PEOPLE_BETWEEN_KNOTS, 12, 80))
    quantiles = np.interp(np.linspace(0, 1, steps + 1), below, points)
    # Effects continue in a straight line as far as the ends, so put them beyond nearly everyone.
    inner = max(steps // 7, 2)
    quantiles[0] = min(quantiles[0], 2 * quantiles[1] - quantiles[inner])
    quantiles[-1] = max(quantiles[-1], 2 * quantiles[-2] - quantiles[-1 - inner])
    if all(each.whole for each, _ in described):
        rounded = np.concatenate([np.floor(quantiles[:1]), np.ceil(quantiles[1:] - 1e-9)])
    else:
        gaps = np.maximum(1.7 * np.gradient(quantiles), 1e-12 * np.ptp(quantiles))
        gaps[[0, -1]] /= 4
        rounded = np.sort([_round(*pair) for pair in zip(quantiles, gaps, strict=True)])
    if rounded[0] == rounded[-1]:
        return Axis(blanks=blanks)
    return Axis(quantiles=tuple((rounded + 0.0).tolist()), blanks=blanks)


def _distribution(marginal: Marginal) -> tuple[Floats, Floats]:
    """The marginal as a continuous distribution function that runs from 0 to 1."""
    points, shares = np.array(marginal.points), np.clip(marginal.shares, 0.002, 0.998)
    reach = np.diff(points)[[0, -1]] if len(points) > 1 else np.full(2, abs(points[0]) or 0.5)
    ends = np.concatenate([[points[0] - reach[0]], points, [points[-1] + reach[1]]])
    return ends, np.concatenate([[0], shares, [1]])


def _round(value: float, gap: float) -> float:
    """To the largest 1-2-5 step within `gap`."""
    exponent = math.floor(math.log10(gap))
    digit = max(digit for digit in (1, 2, 5) if digit == 1 or digit * 10.0**exponent <= gap)
    return float(f"{round(value / (digit * 10.0**exponent)) * digit}e{exponent}")


def typical_values(axis: Axis, count: int = 400) -> Floats:
    """Ascending values that stand for the pooled distribution, and for no person."""
    if not axis.quantiles:
        return (np.arange(count) * max(axis.levels, 1) // count).astype(np.float64)
    quantiles = np.array(axis.quantiles)
    quantiles[[0, -1]] = (quantiles[[0, -1]] + quantiles[[1, -2]]) / 2  # tails thin out
    values = np.interp(
        (np.arange(count) + 0.5) / count, np.linspace(0, 1, len(quantiles)), quantiles
    )
    return values.round() if (np.array(axis.quantiles) % 1 == 0).all() else values


def recentre_tails(values: Floats, clamped: Floats, axis: Axis) -> Floats:
    """Give clamped people the axis's own mean beyond the clamp, which is public too.

    Leaving them at the clamp itself would steepen every slope.
    """
    typical, recentred = typical_values(axis), clamped.copy()
    for beyond in (np.less, np.greater):
        moved = beyond(values, clamped)
        if moved.any() and (tail := typical[beyond(typical, clamped[moved][0])]).size:
            recentred[moved] = tail.mean()
    return recentred
