"""An axis of effects: its range and its ticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from trialweave.report.figures.lettering import legible, text_width
from trialweave.report.figures.style import SMALL
from trialweave.report.formats import significant
from trialweave.report.measures import Measure

TICKS_HEIGHT = 22  # of the ticks and their labels, under an axis
_MOST_TICKS = 7
_MARGIN = 0.04
_LARGEST_LOG = 69  # of a ratio on an axis, which is 1e30
_LEAST_LOG = 1e-5  # over a shorter axis, every ratio would be labelled 1


class Scale(NamedTuple):
    """As it is drawn: from the left or the bottom, in the values that people read."""

    start: float
    end: float
    ticks: Sequence[tuple[float, str]] = ()  # a label may be blank, or have several lines
    log: bool = False


@dataclass(frozen=True)
class Axis:
    """`low` and `high` are on the scale of results.json, which is logarithmic for a ratio."""

    low: float
    high: float
    measure: Measure

    @classmethod
    def covering(cls, values: list[float], measure: Measure) -> "Axis":
        """No effect is always in view."""
        low, high = min(0, *values), max(0, *values)
        margin = _MARGIN * (high - low) if high - low > _LEAST_LOG * measure.ratio else 1
        limit = _LARGEST_LOG if measure.ratio else math.inf
        return cls(max(low - margin, -limit), min(high + margin, limit), measure)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def shown(self, value: float) -> float:
        """Values beyond the axis stop at its ends."""
        return self.measure.shown(min(max(value, self.low), self.high))

    def place(self, value: float, start: float, end: float) -> float:
        return start + (end - start) * (value - self.low) / (self.high - self.low)

    def across(self, left: float, right: float, width: float) -> Scale:
        """With as many labels as have room, between these places on a sheet of this width."""
        values, labels = zip(*self.ticks, strict=True)
        places = [self.place(value, left, right) for value in values]
        return self.scale(thinned(labels, places, values.index(0) if 0 in values else 0, width))

    def scale(self, labels: Sequence[str] = ()) -> Scale:
        """By default with every label."""
        values, own = zip(*self.ticks, strict=True)
        ticks = list(zip(map(self.shown, values), labels or own, strict=True))
        return Scale(self.shown(self.low), self.shown(self.high), ticks, self.measure.ratio)

    @cached_property
    def ticks(self) -> list[tuple[float, str]]:
        """Values and their labels."""
        from matplotlib.ticker import Locator, LogLocator, MaxNLocator

        low, high, ratio = self.shown(self.low), self.shown(self.high), self.measure.ratio
        locators: list[Locator] = [MaxNLocator(bins, steps=[1, 2, 5, 10]) for bins in (8, 6)]
        # Over a short range a log axis is nearly even, and 1, 2, 5 would leave it bare.
        if ratio and high >= 4 * low:
            multiples = (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)
            locators = [LogLocator(subs=each, numticks=999) for each in multiples]
            locators.append(LogLocator(numticks=5))
        for locator in locators:
            marks = [float(each) for each in locator.tick_values(low, high) if low <= each <= high]
            if len(marks) <= _MOST_TICKS:
                break
        return [
            (math.log(each) if ratio else each / self.measure.factor, legible(significant(each, 6)))
            for each in marks
        ]


def thinned(labels: Sequence[str], places: Sequence[float], kept: int, width: float) -> list[str]:
    """Every so many, so that none touches the next or leaves the sheet. The rest are blank."""
    reach = [text_width(label, SMALL) / 2 for label in labels]
    for stride in range(1, len(labels) + 1):
        named = range(kept % stride, len(labels), stride)
        if all(places[b] - places[a] > reach[a] + reach[b] + 6 for a, b in pairwise(named)):
            break
    return [
        label if i in named and reach[i] - 2 <= places[i] <= width + 2 - reach[i] else ""
        for i, label in enumerate(labels)
    ]
