"""The effect along each covariate, in panels that share one axis so that slopes can be compared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import Axis
from trialweave.report.figures.drawing import (
    BLUE,
    PALE_BLUE,
    QUIET,
    SMALL,
    TINT,
    WIDE,
    Drawing,
    text_width,
    wrapped,
)
from trialweave.report.figures.intervals import axis_title, interval_plot
from trialweave.report.formats import significant
from trialweave.report.measures import Measure
from trialweave.report.parts import Part
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.cate import findings

_MOST_LEVELS = 4  # whose names fit under one panel
_GAP = 16


class Curve(NamedTuple):
    at: Sequence[float | str]
    effect: Sequence[float]
    lower: Sequence[float]
    upper: Sequence[float]


class _Point(NamedTuple):
    estimate: float
    lower: float
    upper: float


def curve_parts(
    title: str,
    curves: Mapping[str, "Curve | findings.Curve"],
    measure: Measure,
    caption: str,
    caution: str = "",
    most_levels: int = _MOST_LEVELS,
) -> Iterator[Part]:
    """One figure of panels, and one more for each category with too many levels for a panel."""
    apart = [n for n, c in curves.items() if len(c.at) > most_levels and isinstance(c.at[0], str)]
    if panels := {name: curve for name, curve in curves.items() if name not in apart}:
        yield Part(title, CurvePlot(panels, measure), caption, caution=caution)
    for name in apart:
        curve = curves[name]
        points = map(_Point, curve.effect, curve.lower, curve.upper)
        plot = interval_plot(name, dict(zip(map(str, curve.at), points, strict=True)), measure)
        yield Part(f"The effect by {name}", plot, caption, caution=caution)


@dataclass(frozen=True)
class CurvePlot(Figure):
    curves: Mapping[str, "Curve | findings.Curve"]  # by the title of their horizontal axis
    measure: Measure

    @cached_property
    def _effects(self) -> Axis:
        ends = [end for curve in self.curves.values() for end in (*curve.lower, *curve.upper)]
        return Axis.covering(ends, self.measure)

    def table(self) -> Table:
        return Table.of(
            ["Covariate", "Value", self.measure.heading, "95% CI lower", "95% CI upper"],
            (
                [name, _label(at), *(self.measure.value(value, 3) for value in values)]
                for name, c in self.curves.items()
                for at, *values in zip(c.at, c.effect, c.lower, c.upper, strict=True)
            ),
        )

    def draw(self, width: int) -> Drawing:
        drawing, names = Drawing(width), list(self.curves)
        across = 1 if width < WIDE else 2 if len(names) == 4 else min(len(names), 3)
        height = 150 if width < WIDE or across == 3 else 200
        margin = max(text_width(label, SMALL) for _, label in self._effects.ticks) + 12
        step = (width - margin) / across
        title = f"{axis_title(self.measure, None)}, with 95% limits"
        y = drawing.lines(0, 0, wrapped(title, width, bold=True), bold=True)
        for start in range(0, len(names), across):
            top, bottom = y + 18, y + 18 + height
            for value, label in self._effects.ticks:
                level = self._effects.place(value, bottom, top)
                drawing.text(margin - 7, level, label, "end", size=SMALL)
            for place, name in enumerate(names[start : start + across]):
                left = margin + place * step
                y = max(y, self._draw_panel(drawing, name, left, left + step - _GAP, top, bottom))
        drawing.height = y + 2
        return drawing

    def _draw_panel(
        self, drawing: Drawing, name: str, left: float, right: float, top: float, bottom: float
    ) -> float:
        curve, effects = self.curves[name], self._effects
        for value, _ in effects.ticks:
            y = effects.place(value, bottom, top)
            drawing.line(left, y, right, y, TINT)
            drawing.line(left - 3, y, left, y, QUIET)
        effect, lower, upper = (
            [effects.place(value, bottom, top) for value in values]
            for values in (curve.effect, curve.lower, curve.upper)
        )
        numbers = [value for value in curve.at if not isinstance(value, str)]
        if len(numbers) > 2:
            axis = Axis(numbers[0], numbers[-1], Measure(name))
            xs = [axis.place(value, left, right) for value in numbers]
            outline = zip([*xs, *xs[::-1]], [*lower, *upper[::-1]], strict=True)
            drawing.polygon(outline, PALE_BLUE)
            drawing.curve(zip(xs, effect, strict=True), BLUE)
            below = axis.draw(drawing, left, right, bottom)
        else:
            drawing.line(left, bottom, right, bottom, QUIET)
            slot, below = (right - left) / len(curve.at), bottom + 22
            for index, at in enumerate(curve.at):
                x, lines = left + slot * (index + 0.5), wrapped(_label(at), slot - 4, SMALL)
                drawing.line(x, lower[index], x, upper[index], BLUE, 1.5)
                drawing.circle(x, effect[index], 4, BLUE)
                below = max(below, drawing.lines(x, bottom + 6, lines, "middle", size=SMALL))
        null = effects.place(0, bottom, top)
        drawing.line(left, null, right, null, QUIET, dashed=True)
        drawing.line(left, top, left, bottom, QUIET)
        return drawing.lines((left + right) / 2, below, wrapped(name, right - left), "middle")


def _label(at: float | str) -> str:
    return at if isinstance(at, str) else significant(at)
