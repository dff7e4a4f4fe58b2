"""From each trial's blurred marginals to public axes, and from an axis to typical values."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from trialweave_numerics.marginals import Distribution, distribution, is_whole, rounded
from trialweave_protocol.axes import Axis
from trialweave_protocol.operations.describe import Marginals
from trialweave_protocol.operations.standing import evident
from trialweave_protocol.wire import Floats

PEOPLE_BETWEEN_KNOTS = 50
FEWEST_STEPS, MOST_STEPS = 12, 80
RAREST_LEVEL = 0.002  # so that made-up people have every level


@lru_cache(maxsize=256)
def pool_axes(answers: tuple[Marginals, ...], levels: tuple[int, ...]) -> tuple[Axis, ...]:
    """`levels` has each covariate's number of them. An answer of another shape is ignored."""
    fitting = [each for each in answers if len(each.marginals) == len(levels)]
    return tuple(_axis(fitting, place, count) for place, count in enumerate(levels))


def _axis(answers: Sequence[Marginals], place: int, levels: int) -> Axis:
    own = [(max(each.people[0], 1), each.marginals[place]) for each in answers]
    missing = evident(marginal.missing[0] for _, marginal in own)
    share = round(min(missing / max(sum(people for people, _ in own), 1), 1), 3)
    blank = Axis(levels=levels, blanks=missing > 0, blank_share=share)
    if levels:
        counted = [each.levels for _, each in own if len(each.levels) == levels]
        counts = np.sum([(0.0,) * levels, *counted], axis=0).clip(0) + 1e-9
        shares = (counts / counts.sum()).round(4)
        return blank.model_copy(update={"shares": tuple(shares.tolist())})
    curves = [
        (curve, max(people - each.missing[0], 1), is_whole(each))
        for people, each in own
        if (curve := distribution(people, each))
    ]
    quantiles = _quantiles(*zip(*curves, strict=True)) if curves else ()
    return blank.model_copy(update={"quantiles": quantiles})


def _quantiles(
    curves: Sequence[Distribution], sizes: Sequence[int], whole: Sequence[bool]
) -> tuple[float, ...]:
    points, weights = (
        np.unique(np.concatenate([c.points for c in curves])),
        np.divide(sizes, sum(sizes)),
    )
    sides = [weights @ [each.below(points, side) for each in curves] for side in (False, True)]
    below = np.maximum.accumulate(np.column_stack(sides).ravel().round(12))
    steps = int(np.clip(sum(sizes) // PEOPLE_BETWEEN_KNOTS, FEWEST_STEPS, MOST_STEPS))
    wanted = np.linspace(0, 1, steps + 1).clip(1e-3, 1 - 1e-3)
    quantiles = np.interp(wanted, below, points.repeat(2))
    tied = np.isin(quantiles, points[sides[1] - sides[0] > 1e-9])
    # A knot inside a heap would part the made-up people there, but not the real ones.
    for low, high, _ in sorted((h for each in curves for h in each.heaps), key=lambda h: h.high):
        inside = (low < quantiles) & (quantiles <= high)
        quantiles[inside], tied[inside] = high, True
    # Effects continue in a straight line as far as the ends, so put them beyond nearly everyone.
    inner = max(steps // 7, 2)
    if not tied[0]:
        quantiles[0] = min(quantiles[0], 2 * quantiles[1] - quantiles[inner])
    if not tied[-1]:
        quantiles[-1] = max(quantiles[-1], 2 * quantiles[-2] - quantiles[-1 - inner])
    if not 0 < np.ptp(quantiles) < math.inf:
        return ()
    if all(whole):
        knots = np.round(quantiles)
    else:
        gaps = np.maximum(1.7 * np.gradient(quantiles), 1e-12 * np.ptp(quantiles))
        gaps[[0, -1]] /= 4
        # A repeated knot stands for a value that many share, so rounding must not make one.
        for _ in range(4):
            near = [rounded(*pair) for pair in zip(quantiles, gaps, strict=True)]
            knots = np.sort(np.where(tied, quantiles, near))
            same = np.diff(knots) == 0
            gaps[np.append(same, False) | np.append(False, same)] /= 2
    return tuple((knots + 0.0).tolist()) if knots[0] < knots[-1] else ()


def typical_values(axis: Axis, count: int = 400) -> Floats:
    """Ascending values that stand for the pooled distribution, and for no person."""
    ranks = (np.arange(count) + 0.5) / count
    if not axis.quantiles:
        shares = np.maximum(
            axis.shares or [1.0] * max(axis.levels, 1), max(RAREST_LEVEL, 1 / count)
        )
        return np.searchsorted(np.cumsum(shares) / shares.sum(), ranks).astype(np.float64)
    quantiles = np.array(axis.quantiles)
    whole = (quantiles % 1 == 0).all()
    if not whole or np.ptp(quantiles) > 2:
        quantiles[[0, -1]] = (quantiles[[0, -1]] + quantiles[[1, -2]]) / 2  # tails thin out
    values = np.interp(ranks, np.linspace(0, 1, len(quantiles)), quantiles)
    return values.round() if whole else values
