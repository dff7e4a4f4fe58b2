"""What can stand on a row of a plot. Shapes, not colours, tell them apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from trialweave.report.figures.axes import Axis
from trialweave.report.figures.style import BLUE, INK, ORANGE, PALE_BLUE, POINT, WHITE

if TYPE_CHECKING:
    from trialweave.report.figures.panel import Panel
    from trialweave.report.figures.sheet import Sheet

Shape = Literal["square", "diamond", "hollow diamond", "band", "dot", "ring", "bar", "pale bar"]

_BAR, _DIAMOND, _SQUARE = 14, 12, 7  # heights
_FILLS = {"diamond": BLUE, "hollow diamond": WHITE, "bar": BLUE, "pale bar": PALE_BLUE}
_LINES: dict[Shape, dict[str, Any]] = {
    "square": {"color": INK, "linewidth": 1.2 * POINT},
    "band": {"color": ORANGE, "linewidth": 4 * POINT},
}
_POINTS: dict[Shape, dict[str, Any]] = {
    "dot": {"marker": "o", "color": BLUE, "markersize": 7 * POINT, "markeredgewidth": 0},
    "ring": {
        "marker": "o",
        "color": ORANGE,
        "markersize": 9.5 * POINT,
        "markeredgewidth": 1.7 * POINT,
        "markerfacecolor": "none",
    },
}


@dataclass(frozen=True)
class Mark:
    shape: Shape
    at: float = 0
    ends: tuple[float, float] | None = None
    size: float = _SQUARE  # a square's side
    label: str = ""  # written in a bar that has room

    @property
    def span(self) -> tuple[float, float]:
        return self.ends or (self.at, self.at)


def draw_marks(panel: "Panel", axis: Axis, placed: Sequence[tuple[Mark, float]]) -> None:
    """Each at its height. Marks of one shape are drawn together, under that shape as a label."""
    for shape in dict.fromkeys(mark.shape for mark, _ in placed):
        own = [(mark, y) for mark, y in placed if mark.shape == shape]
        spans = [(*map(axis.shown, (mark.at, *mark.span)), y) for mark, y in own]
        inside = [(mark, y) for mark, y in own if axis.holds(mark.at)]
        points = [axis.shown(mark.at) for mark, _ in inside], [y for _, y in inside]
        if shape in _LINES:
            xs = [x for _, start, end, _ in spans for x in (start, end, math.nan)]
            ys = [y for _, y in own for _ in range(3)]
            panel.line(xs, ys, label="interval" if shape == "square" else shape, **_LINES[shape])
        if shape == "square" and inside:
            areas = [(mark.size * POINT) ** 2 for mark, _ in inside]
            panel.squares([*zip(*points, strict=True)], areas, color=INK, label=shape, zorder=2)
        if shape in _POINTS:
            panel.points(*points, label=shape, clip_on=False, **_POINTS[shape])
        if shape in _FILLS:
            outline, edge = (_bar, WHITE) if "bar" in shape else (_diamond, BLUE)
            outlines = [outline(*each) for each in spans]
            panel.shapes(outlines, _FILLS[shape], edge, label=shape, zorder=2)
        arrows = {
            ("<", axis.low): [y for mark, y in own if mark.span[0] < axis.low],
            (">", axis.high): [y for mark, y in own if mark.span[1] > axis.high],
        }
        for (marker, end), ys in arrows.items():
            if ys:
                style: dict[str, Any] = {
                    "color": ORANGE if shape == "band" else INK,
                    "markersize": 7 * POINT,
                }
                panel.points(
                    [axis.shown(end)] * len(ys), ys, marker, label="arrow", clip_on=False, **style
                )


def _bar(_: float, start: float, end: float, y: float) -> list[tuple[float, float]]:
    return [(start, y - _BAR / 2), (end, y - _BAR / 2), (end, y + _BAR / 2), (start, y + _BAR / 2)]


def _diamond(at: float, start: float, end: float, y: float) -> list[tuple[float, float]]:
    return [(start, y), (at, y - _DIAMOND / 2), (end, y), (at, y + _DIAMOND / 2)]


def draw_sample(sheet: "Sheet", shape: Shape, left: float, right: float, y: float) -> None:
    """A mark as the key shows it."""
    middle = [(left + right) / 2], [y]
    if shape in _LINES:
        sheet.line([left, right], [y, y], **_LINES[shape])
    if shape == "square":
        sheet.line(*middle, marker="s", color=INK, markersize=_SQUARE * POINT, markeredgewidth=0)
    if shape in _POINTS:
        sheet.line(*middle, **_POINTS[shape])
    if "bar" in shape:
        sheet.boxes([(left, right, y - _BAR / 2, y + _BAR / 2)], _FILLS[shape])
    if "diamond" in shape:
        corners = [(-2, 0), (0, 1), (2, 0), (0, -1), (-2, 0)]
        style: dict[str, Any] = {
            "color": BLUE,
            "markerfacecolor": _FILLS[shape],
            "markersize": 22 * POINT,
        }
        sheet.line(*middle, marker=corners, **style)
