"""Each arm's curve with its band, above the numbers at risk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import TICKS_HEIGHT, Axis, Scale, thinned
from trialweave.report.figures.lettering import text_width, wrapped
from trialweave.report.figures.style import BLUE, INK, LEADING, ORANGE, POINT, SMALL, WIDE
from trialweave.report.formats import about, number, percent, significant
from trialweave.report.measures import Measure
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.survival.result import Curve
    from trialweave.report.figures.sheet import Sheet

# The control first. A dash tells the arms apart where colour does not.
_STYLES = ((ORANGE, "--"), (BLUE, "-"), ("#00795c", "-."), ("#8a3f8f", ":"), (INK, "-"))
_SAMPLE = 26  # the width of a line in the key
_HIGH = 0.6  # curves that stay above this are shown from nearer up


class Arm(NamedTuple):
    curve: "Curve"
    at_risk: Sequence[int]  # at time 0, and then at each time


@dataclass(frozen=True)
class SurvivalPlot(Figure):
    quantity: str
    time_title: str
    times: Sequence[float]
    arms: Mapping[str, Arm]
    start: float  # 1 for survival, and 0 for incidence
    blurred: bool

    def table(self) -> Table:
        counted = about if self.blurred else lambda count: count
        return Table.of(
            ["Arm", self.time_title, "At risk", self.quantity, "95% CI lower", "95% CI upper"],
            (
                [name, significant(time, 6), counted(number(n)), *(percent(v, 1) for v in values)]
                for name, (c, at_risk) in self.arms.items()
                for time, n, *values in zip(
                    self.times, at_risk[1:], c.estimate, c.lower, c.upper, strict=True
                )
            ),
        )

    def draw(self, sheet: "Sheet") -> float:
        width, times = sheet.width, [0, *self.times]
        counts = [[number(n) for n in arm.at_risk] for arm in self.arms.values()]
        columns = [max(each, key=len) for each in zip(*counts, strict=True)]
        labels = [significant(time, 6) for time in times]
        widest = [max(pair, key=len) for pair in zip(columns, labels, strict=True)]
        # On a phone an arm's name has a line of its own.
        names = max(text_width(name, SMALL) for name in self.arms) + _SAMPLE + 8
        beside = width >= WIDE and names < width / 3
        left = max(names * beside + text_width(widest[0], SMALL) / 2 + 6, 34)
        right = width - text_width(widest[-1], SMALL) / 2 - 4
        top = sheet.lines(0, 0, wrapped(f"{self.quantity}, %", width, bold=True), bold=True) + 12
        bottom = top + (260 if width >= WIDE else 190)

        places = [left + (right - left) * time / times[-1] for time in times]
        named = [bool(each) for each in thinned(widest, places, 0, width)]
        ticks = [(t, label * kept) for t, label, kept in zip(times, labels, named, strict=True)]
        scales = Scale(0, times[-1], ticks), self._heights.scale()
        panel = sheet.panel(left, right, top, bottom, *scales, grid=True)
        title = wrapped(self.time_title, right - left)
        y = sheet.axis_title(panel, (left + right) / 2, bottom + TICKS_HEIGHT, title) + 4
        heading = "Number at risk" + ", blurred" * self.blurred
        y = sheet.lines(0, y, [heading], size=SMALL, bold=True)
        for (name, (curve, _)), own, (ink, dash) in zip(self.arms.items(), counts, cycle(_STYLES)):
            middle, lower, upper = (
                [100 * value for value in (self.start, *values)]
                for values in (curve.estimate, curve.lower, curve.upper)
            )
            line: dict[str, Any] = {"color": ink, "linestyle": dash, "linewidth": 2 * POINT}
            panel.band(times, lower, upper, ink, alpha=0.14)
            panel.line(times, middle, label=name, clip_on=False, **line)
            sheet.line([0, _SAMPLE], [y + LEADING / 2] * 2, **line)
            lines = wrapped(name, width - _SAMPLE - 6, SMALL)
            y = sheet.lines(_SAMPLE + 6, y, lines, size=SMALL) - LEADING * beside
            for count, place, kept in zip(own, places, named, strict=True):
                sheet.text(place, y + LEADING / 2, count * kept, "center", size=SMALL)
            y += LEADING
        return y

    @property
    def _heights(self) -> Axis:
        ends = [end for curve, _ in self.arms.values() for end in (*curve.lower, *curve.upper)]
        low, high = 0.0, min(1.1 * max(ends) + 0.005, 1)
        if self.start:
            low, high = 1.25 * min(ends) - 0.255 if min(ends) > _HIGH else 0, 1
        return Axis(low, high, Measure(self.quantity, factor=100))
