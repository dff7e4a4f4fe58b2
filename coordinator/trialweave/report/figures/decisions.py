"""A treatment rule as a chart to follow, and what is gained as more people are treated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import TICKS_HEIGHT, Axis
from trialweave.report.figures.lettering import text_width, wrapped
from trialweave.report.figures.style import (
    BLUE,
    INK,
    LEADING,
    ORANGE,
    PALE_BLUE,
    POINT,
    QUIET,
    SMALL,
    TINT,
    WHITE,
    WIDE,
)
from trialweave.report.formats import percent
from trialweave.report.measures import Estimated, Measure
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet

_PADDING, _GAP, _STEM, _WIDEST_BOX = 6, 8, 10, 400


class Node(NamedTuple):
    depth: int
    answer: str  # to the question above it, which leads here
    title: str
    detail: str = ""
    treat: bool | None = None  # none for a question


@dataclass(frozen=True)
class DecisionTree(Figure):
    nodes: Sequence[Node]  # each question is followed by its branches
    numbers: Table

    def table(self) -> Table:
        return self.numbers

    def draw(self, sheet: "Sheet") -> float:
        indent, y, stems = 64 if sheet.width == WIDE else 42, 1.0, {}
        for node in self.nodes:
            left = 1 + indent * node.depth
            room = min(sheet.width - left - 1, _WIDEST_BOX) - 2 * _PADDING
            title = wrapped(node.title, room, bold=True)
            detail = wrapped(node.detail, room, SMALL) if node.detail else []
            bottom = y + LEADING * len(title + detail) + 2 * _PADDING
            fills = {None: (WHITE, INK), True: (PALE_BLUE, BLUE), False: (TINT, QUIET)}
            sheet.boxes([(left, left + room + 2 * _PADDING, y, bottom)], *fills[node.treat])
            below = sheet.lines(left + _PADDING, y + _PADDING, title, bold=True)
            sheet.lines(left + _PADDING, below, detail, size=SMALL)
            stems[node.depth] = bottom
            if node.depth:
                x, middle = left - indent + _STEM, (y + bottom) / 2 + 4
                sheet.line([x, x, left], [stems[node.depth - 1], middle, middle], color=INK)
                sheet.text((x + left) / 2, middle - 8, node.answer, "center", bold=True)
            y = bottom + _GAP
        return y - _GAP


@dataclass(frozen=True)
class QiniCurve(Figure):
    points: Sequence[tuple[float, Estimated]]  # the share treated, and the gain
    rule: tuple[float, Estimated]
    measure: Measure

    def table(self) -> Table:
        named = [*(("By predicted benefit", *each) for each in self.points), ("Rule", *self.rule)]
        rows = [[name, percent(share), self.measure.cell(gain)] for name, share, gain in named]
        return Table(["Chosen", "Share treated", "Gain over treating no one (95% CI)"], rows)

    def draw(self, sheet: "Sheet") -> float:
        every = [gain for _, gain in (*self.points, self.rule)]
        gains = Axis.covering([end for e in every for end in (e.lower, e.upper)], self.measure)
        unit = f", {self.measure.unit}" if self.measure.unit else ""
        title = wrapped(f"Gain over treating no one{unit}, with 95% limits", sheet.width, bold=True)
        top = sheet.lines(0, 0, title, bold=True) + 14
        left = max(text_width(label, SMALL) for _, label in gains.ticks) + 12
        right, bottom = min(sheet.width - 14, 520), top + 220
        across = Axis(0, 100, Measure("share")).across(left, right, sheet.width)
        panel = sheet.panel(left, right, top, bottom, across, gains.scale())
        shares = [0, *(100 * share for share, _ in self.points)]
        middle, lower, upper = (
            [0, *(gains.shown(getattr(gain, end)) for _, gain in self.points)]
            for end in ("estimate", "lower", "upper")
        )
        panel.band(shares, lower, upper, PALE_BLUE)
        panel.line(shares, middle, color=BLUE, linewidth=2 * POINT, label="by predicted benefit")
        panel.line([0, 100], [0, middle[-1]], linestyle="--", color=QUIET, label="at random")
        at, gain = 100 * self.rule[0], self.rule[1]
        style: dict[str, Any] = {"color": ORANGE, "clip_on": False}
        ends = [gains.shown(gain.lower), gains.shown(gain.upper)]
        panel.line([at, at], ends, linewidth=1.5 * POINT, label="rule's interval", **style)
        panel.points(
            [at], [gains.shown(gain.estimate)], "D", markersize=7 * POINT, label="rule", **style
        )
        y = sheet.axis_title(
            panel, (left + right) / 2, bottom + TICKS_HEIGHT, ["People treated, %"]
        )
        key = "Solid: treated in order of predicted benefit. Dashed: at random. Diamond: the rule."
        return sheet.note(y + 6, key)
