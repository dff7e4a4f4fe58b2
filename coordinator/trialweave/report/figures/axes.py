"""An axis: its range, its ticks, and where on a drawing a value falls."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from trialweave.report.figures.drawing import QUIET, SMALL, Drawing, text_width
from trialweave.report.formats import significant
from trialweave.report.measures import Measure

_MOST_TICKS = 7
_MARGIN = 0.04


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
        margin = _MARGIN * (high - low) or 1
        return cls(low - margin, high + margin, measure)

    def place(self, value: float, start: float, end: float) -> float:
        """Values beyond the axis stop at its ends."""
        share = (value - self.low) / (self.high - self.low)
        return start + (end - start) * min(max(share, 0), 1)

    def draw(self, drawing: Drawing, left: float, right: float, y: float) -> float:
        """Horizontally, with as many labels as have room. Returns the height below them."""
        drawing.line(left, y, right, y, QUIET)
        ticks = [(self.place(value, left, right), label) for value, label in self.ticks]
        null = next((index for index, (value, _) in enumerate(self.ticks) if value == 0), 0)
        for stride in range(1, len(ticks) + 1):
            named = ticks[null % stride :: stride]
            if all(
                there - here > text_width(first + second, SMALL) / 2 + 6
                for (here, first), (there, second) in pairwise(named)
            ):
                break
        for x, label in ticks:
            drawing.line(x, y, x, y + 4, QUIET)
            if (x, label) in named:
                reach = text_width(label, SMALL) / 2
                inside = min(max(x, reach), drawing.width - reach)
                drawing.text(inside, y + 13, label, "middle", size=SMALL)
        return y + 22

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    @cached_property
    def ticks(self) -> list[tuple[float, str]]:
        """Values and their labels."""
        low, high = self.measure.shown(self.low), self.measure.shown(self.high)
        if not self.measure.ratio:
            marks = {each / self.measure.factor: each for each in _even_steps(low, high)}
        else:
            # Over a short range a log axis is nearly even, and 1, 2, 5 would leave it bare.
            ratios = _even_steps(low, high) if high < 4 * low else self._round_ratios()
            marks = {math.log(each): each for each in ratios}
        return [(value, significant(shown, 6)) for value, shown in marks.items()]

    def _round_ratios(self) -> list[float]:
        first, last = (max(min(end / math.log(10), 300), -300) for end in (self.low, self.high))
        powers = range(math.floor(first), math.ceil(last))
        for multiples in (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,):
            ratios = [multiple * 10.0**power for power in powers for multiple in multiples]
            ratios = [ratio for ratio in ratios if self.holds(math.log(ratio))]
            if len(ratios) <= _MOST_TICKS:
                return ratios
        # Labels this far out are long, so there are fewer of them.
        stride = math.ceil(len(powers) / 4)
        return [10.0**power for power in powers if power % stride == 0 and power >= first]


def _even_steps(low: float, high: float) -> list[float]:
    least = (high - low) / _MOST_TICKS
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(multiple * unit for multiple in (1, 2, 5, 10) if multiple * unit > least)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
