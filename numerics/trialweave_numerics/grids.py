"""Round public numbers for knots and cut points, so that none is a person's value."""

import math
from collections.abc import Iterator
from itertools import count, dropwhile

import numpy as np

from trialweave_protocol.wire import Floats

MOST_POINTS = 40
STEPS_PER_SPREAD = 20
# Each step serves this many of its multiples either side of the median; beyond, the next takes
# over. People are sparse in a long tail, where a fine point would come close to one of them.
REACHES = (12, 8, 5, 3, 2, 1)


def public_grid(values: Floats, smallest_cell: int) -> Floats:
    """Ascending round points, with `smallest_cell` values strictly beyond each end.

    Every point is a multiple of a 1-2-5 step no finer than `finest_step(values)`. No two points
    divide the people alike, so a column with few values gets few points, and a constant one none.
    """
    ordered = np.sort(values[np.isfinite(values)])
    cell = max(smallest_cell, 1)
    if len(ordered) < 2 * cell or ordered[cell - 1] == ordered[-cell]:
        return np.empty(0)
    for reach in REACHES:
        points = _points(ordered, cell, reach)
        if len(points) <= MOST_POINTS:
            break
    return points


def robust_spread(values: Floats) -> float:
    """The range of the middle 80%; where those are all alike, the others' median distance."""
    known = values[np.isfinite(values)]
    if not len(known):
        return 0.0
    low, high = np.quantile(known, [0.1, 0.9])
    if high > low:
        return float(high - low)
    distances = np.abs(known[known != low] - low)
    return float(np.median(distances)) if len(distances) else 0.0


def finest_step(values: Floats) -> float:
    """The smallest 1-2-5 step that is at least a twentieth of the robust spread."""
    return _decimal(*next(_steps(robust_spread(values) or 1.0)))


def _decimal(digits: int, exponent: int) -> float:
    # Parsing gives the double nearest to the decimal, where 3 * 0.2 gives 0.6000000000000001.
    return float(f"{digits}e{exponent}")


def _steps(spread: float) -> Iterator[tuple[int, int]]:
    """The permitted steps in ascending order, each as its leading digit and its exponent."""
    least = spread / STEPS_PER_SPREAD
    exponents = count(math.floor(math.log10(least)))
    series = ((digit, exponent) for exponent in exponents for digit in (1, 2, 5))
    return dropwhile(lambda step: _decimal(*step) < least, series)


def _points(ordered: Floats, cell: int, reach: int) -> Floats:
    low, high, median = ordered[cell - 1], ordered[-cell], ordered[len(ordered) // 2]
    roundness: dict[float, float] = {}
    for digit, exponent in _steps(robust_spread(ordered)):
        step = _decimal(digit, exponent)
        middle = round(median / step)
        for multiple in range(middle - reach, middle + reach + 1):
            point = _decimal(multiple * digit, exponent)
            if low < point < high:
                roundness[point] = step
        if step > high - low:
            break
    # Of the points that divide the people alike, the roundest says least about them.
    points = np.array(sorted(roundness, key=lambda point: (-roundness[point], point)))
    division = np.searchsorted(ordered, points, "left") + np.searchsorted(ordered, points, "right")
    return points[np.unique(division, return_index=True)[1]]
