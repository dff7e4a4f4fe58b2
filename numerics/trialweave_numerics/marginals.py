"""A number's distribution from blurred counts alone, with its ties, spikes and skew.

Its range is split at round points wherever a blurred count shows many people. The site counts as
the splitting asks, and a reader of the counts repeats the splitting to learn the points.
"""

import math
from collections.abc import Generator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trialweave_protocol.operations.describe import MOST_SPLITS, Marginal
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.wire import Floats

FEWEST_TO_SPLIT = 12
INNER_CELLS, TAIL_CELLS = 14, 60  # a cell is split while it has more than one in so many people
DEEPEST = 14
HEAP_WIDTH = 0.1  # in SDs
TAIL = np.array([0, 0.5, 1, 2, 4])  # in units of its scale
_FALLS, _WHOLE_FALL = np.diff(np.exp(-TAIL)).tolist(), float(np.expm1(-TAIL[-1]))


class Cell(NamedTuple):
    """The people strictly between two points."""

    low: float
    high: float
    people: float

    def is_crowded(self, known: float) -> bool:
        parts = INNER_CELLS if math.isfinite(self.high - self.low) else TAIL_CELLS
        return self.people >= max(FEWEST_TO_SPLIT, known / parts)


class Split(NamedTuple):
    low: float
    point: float


# Yields a round's splits, is sent two counts for each, and returns the cells and the ties.
Splitting = Generator[list[Split], tuple[int, ...], tuple[list[Cell], dict[float, float]]]


def splitting(people: int, marginal: Marginal) -> Splitting:
    """Only the lower part of a cell is counted, so that a small count is not looked at twice."""
    moments, known = marginal.moments, people - marginal.missing[0]
    if moments is None or moments.means[0] is None:
        return [], {}
    mean, sd = moments.means[0], moments.sds[0] or 0.0
    cells, left, whole = [Cell(-math.inf, math.inf, known)], MOST_SPLITS, is_whole(marginal)
    ties: dict[float, float] = {}
    for depth in range(DEEPEST):
        chosen: dict[Cell, float] = {}
        for cell in sorted(cells, key=lambda each: -each.people):
            if len(chosen) < left and (not depth or cell.is_crowded(known)):
                point = _point(cell, mean, sd, whole)
                if cell.low < point < cell.high:
                    chosen[cell] = point
        if not chosen:
            break
        counts = yield [Split(cell.low, point) for cell, point in chosen.items()]
        cells, left = [cell for cell in cells if cell not in chosen], left - len(chosen)
        for (cell, point), below, at in zip(
            chosen.items(), counts[::2], counts[1::2], strict=False
        ):
            ties[point] = at * (at >= SURELY_SOMEONE)
            above = cell.people - below - ties[point]
            cells += [Cell(cell.low, point, below), Cell(point, cell.high, above)]
    return sorted(cells), ties


def is_whole(marginal: Marginal) -> bool:
    return marginal.fractional[0] < SURELY_SOMEONE


def _point(cell: Cell, mean: float, sd: float, whole: bool) -> float:
    """Zero where it is near, since spikes are commonest there. Else a round point in the middle."""
    low, high = cell.low, cell.high
    if low < 0 < high and abs(mean) <= 4 * sd:
        return 0.0
    if math.isinf(low) and math.isinf(high):
        low, high = mean - sd, mean + sd
    elif math.isinf(low):
        low = high - max(1.5 * sd, mean - high, 2 * whole)
    elif math.isinf(high):
        high = low + max(1.5 * sd, low - mean, 2 * whole)
    middle, width = (low + high) / 2, high - low
    if not 1e-100 < width < 1e100:
        return middle
    return rounded(middle, max(0.55 * width, whole))


@lru_cache(maxsize=2**12)  # cells have round ends, so the trials keep asking the same
def rounded(value: float, gap: float) -> float:
    """To the largest 1-2-5 step within `gap`."""
    exponent = math.floor(math.log10(gap))
    digit = max(digit for digit in (1, 2, 5) if digit == 1 or digit * 10.0**exponent <= gap)
    # Parsing gives the double nearest to the decimal, where 3 * 0.2 gives 0.6000000000000001.
    return float(f"{round(value / (digit * 10.0**exponent)) * digit}e{exponent}")


class Distribution(NamedTuple):
    """Straight lines through the points. One that is listed twice is a jump."""

    points: Floats
    shares: Floats
    # Narrow cells that many people share, as at a value that is not round. Where in such a cell
    # they are is unknown.
    heaps: tuple[Cell, ...] = ()

    def below(self, points: Floats, inclusive: bool) -> Floats:
        after = np.searchsorted(self.points, points, "right" if inclusive else "left")
        before, after = (after - 1).clip(0), after.clip(max=len(self.points) - 1)
        width = self.points[after] - self.points[before]
        along = (points - self.points[before]) / np.where(width > 0, width, np.inf)
        return np.asarray(self.shares[before] + along * (self.shares[after] - self.shares[before]))


# Every number at every trial, or the axes' would be gone when next wanted.
@lru_cache(maxsize=2**15)
def distribution(people: int, marginal: Marginal) -> Distribution | None:
    """Of the people who have a value, if there are any."""
    steps, used = splitting(people, marginal), 0
    try:
        splits = next(steps)
        while True:
            splits = steps.send(marginal.splits[used : (used := used + 2 * len(splits))])
    except StopIteration as stop:
        cells, ties = stop.value
    if len(cells) < 2 or marginal.moments is None:
        return None
    whole, sd = is_whole(marginal), marginal.moments.sds[0] or 0.0
    points, masses = list[float](), list[float]()
    for place, (low, high, count) in enumerate(cells):
        # Beside a tie, or between whole numbers, a few people are likelier noise than real.
        spike = max(ties.get(low, 0), ties.get(high, 0)) > 0
        count *= not (whole and high - low <= 1) and (count >= 2 * SURELY_SOMEONE or not spike)
        if math.isinf(high - low):
            # A tail thins out exponentially from the density of the cell beside it.
            inner = cells[1 if place == 0 else -2]
            scale = (inner.high - inner.low) * count / max(inner.people, count, 1)
            scale = max(scale, sd / 3) if math.isfinite(scale) else sd
            reach = scale * TAIL + 0.5 * whole
            ends = (high - reach if place == 0 else low + reach).tolist()
            points += [*ends[::-1], high, high] if place == 0 else ends
            parts = [count * fall / _WHOLE_FALL for fall in _FALLS]
            masses += [0, *parts[::-1], 0, ties.get(high, 0)] if place == 0 else [0, *parts]
            continue
        # A whole number stands for the half unit either side of it, unless it is a point itself.
        inset = 0.5 * (whole and high - low > 1)
        points += [low + inset, high - inset, high, high]
        masses += [0, count, 0, ties.get(high, 0)]
    below = np.maximum.accumulate(np.cumsum(masses).clip(0))
    if below[-1] <= 0:
        return None
    known, widths = people - marginal.missing[0], [cell.high - cell.low for cell in cells]
    heaps = tuple(
        cell
        for cell, width in zip(cells, widths, strict=True)
        if cell.is_crowded(known) and whole < width < sd * HEAP_WIDTH
    )
    return Distribution(np.array(points), below / below[-1], heaps)
