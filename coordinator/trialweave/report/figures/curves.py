"""The effect along each covariate, in panels that share one axis so that slopes can be compared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import TICKS_HEIGHT, Axis, Scale
from trialweave.report.figures.intervals import axis_title, interval_plot
from trialweave.report.figures.lettering import text_width, wrapped
from trialweave.report.figures.style import BLUE, LEADING, PALE_BLUE, POINT, QUIET, SMALL, WIDE
from trialweave.report.formats import significant
from trialweave.report.measures import Measure
from trialweave.report.parts import Part
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.cate import findings
    from trialweave.report.figures.sheet import Sheet

_MOST_LEVELS = 4  # whose names fit under one panel
_GAP = 16


class Curve(NamedTuple):
    at: Sequence[float | str]
    effect: Sequence[float]
    lower: Sequence[float]
    upper: Sequence[float]


class Point(NamedTuple):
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
        points = map(Point, curve.effect, curve.lower, curve.upper)
        plot = interval_plot(name, dict(zip(map(str, curve.at), points, strict=True)), measure)
        yield Part(f"The effect by {name}", plot, caption, caution=caution)


@dataclass(frozen=True)
class CurvePlot(Figure):
    curves: Mapping[str, "Curve | findings.Curve"]  # by the title of their horizontal axis
    measure: Measure
    along: Measure | None = None  # the horizontal axes' scale, if they are of logarithms
    marks: Mapping[str, float] = field(default_factory=dict)  # of an upright line, by title

    @cached_property
    def _effects(self) -> Axis:
        ends = [end for curve in self.curves.values() for end in (*curve.lower, *curve.upper)]
        return Axis.covering(ends, self.measure)

    def table(self) -> Table:
        return Table.of(
            ["Covariate", "Value", self.measure.heading, "95% CI lower", "95% CI upper"],
            (
                [
                    name,
                    _label(self._across(at)),
                    *(self.measure.value(value, 3) for value in values),
                ]
                for name, c in self.curves.items()
                for at, *values in zip(c.at, c.effect, c.lower, c.upper, strict=True)
            ),
        )

    def _across(self, at: float | str) -> float | str:
        return self.along.shown(at) if self.along and not isinstance(at, str) else at

    def draw(self, sheet: "Sheet") -> float:
        width, names = sheet.width, list(self.curves)
        across = 1 if width < WIDE else 2 if len(names) == 4 else min(len(names), 3)
        height = 150 if width < WIDE or across == 3 else 200
        margin = max(text_width(label, SMALL) for _, label in self._effects.ticks) + 12
        step = (width - margin) / across
        title = f"{axis_title(self.measure, None)}, with 95% limits"
        y = sheet.lines(0, 0, wrapped(title, width, bold=True), bold=True)
        for start in range(0, len(names), across):
            top, bottom = y + 18, y + 18 + height
            for place, name in enumerate(names[start : start + across]):
                left = margin + place * step
                box = left, left + step - _GAP, top, bottom
                y = max(y, self._draw_panel(sheet, name, box, first=not place))
        return y

    def _draw_panel(
        self, sheet: "Sheet", name: str, box: tuple[float, float, float, float], first: bool
    ) -> float:
        curve, effects, (left, right, _, bottom) = self.curves[name], self._effects, box
        up = effects.scale(() if first else [""] * len(effects.ticks))
        effect, lower, upper = (
            [*map(effects.shown, values)] for values in (curve.effect, curve.lower, curve.upper)
        )
        numbers = [value for value in curve.at if not isinstance(value, str)]
        below = bottom + TICKS_HEIGHT
        if len(numbers) > 2:
            along = Axis(numbers[0], numbers[-1], self.along or Measure(name))
            panel = sheet.panel(*box, along.across(left, right, sheet.width), up, grid=True)
            numbers = [*map(along.shown, numbers)]
            panel.band(numbers, lower, upper, PALE_BLUE)
            panel.line(numbers, effect, color=BLUE, linewidth=2 * POINT, label="effect")
            if name in self.marks:
                at = along.shown(self.marks[name])
                panel.line([at, at], [up.start, up.end], color=QUIET, label="mark")
        else:
            places, slot = range(len(curve.at)), (right - left) / len(curve.at)
            labels = [wrapped(_label(at), slot - 4, SMALL) for at in curve.at]
            across = Scale(-0.5, len(places) - 0.5, [*enumerate(map("\n".join, labels))])
            panel = sheet.panel(*box, across, up, grid=True)
            panel.uprights(
                places, lower, upper, color=BLUE, linewidth=1.5 * POINT, label="interval"
            )
            panel.points(places, effect, "o", color=BLUE, markersize=7 * POINT, label="effect")
            below += LEADING * (max(map(len, labels)) - 1)
        panel.level(effects.shown(0), color=QUIET, linestyle="--", label="no effect")
        return sheet.axis_title(panel, (left + right) / 2, below, wrapped(name, right - left))


def _label(at: float | str) -> str:
    return at if isinstance(at, str) else significant(at)
