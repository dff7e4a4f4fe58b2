"""The flow of sites and people into an analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from trialweave.report.figures import Figure
from trialweave.report.figures.lettering import wrapped
from trialweave.report.figures.style import BLUE, LEADING, POINT, RULE, TINT, WHITE, WIDE
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet

_PADDING, _ARROW, _GAP, _WIDEST_ARM = 7, 20, 14, 260


class Box(NamedTuple):
    title: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class FlowChart(Figure):
    asked: Box
    left_out: Box | None
    analysed: Box
    arms: Sequence[Box]

    def table(self) -> Table:
        boxes = filter(None, [self.asked, self.left_out, self.analysed, *self.arms])
        return Table(["Step", "Details"], [[box.title, "; ".join(box.details)] for box in boxes])

    def draw(self, sheet: "Sheet") -> float:
        width, middle = sheet.width, sheet.width / 2
        main = 340 if width == WIDE else width - 2
        y = start = _draw_boxes(sheet, {middle: self.asked}, 1, main)
        if self.left_out:
            room = middle - (60 if width == WIDE else 14)
            aside = {width - 1 - room / 2: self.left_out}
            y = _draw_boxes(sheet, aside, start + 10, room, WHITE, RULE)
            sheet.line([middle, width - 1 - room], [(start + 10 + y) / 2] * 2)
            y -= 6
        y = _draw_boxes(sheet, {middle: self.analysed}, _draw_arrow(sheet, middle, start, y), main)
        # Three fit side by side on a page. More go in pairs, either side of a line that runs on.
        abreast = 3 if len(self.arms) == 3 and width == WIDE else 2
        each, fork = min((width - 2 + _GAP) / abreast - _GAP, _WIDEST_ARM), y
        for first in range(0, len(self.arms), abreast):
            row = self.arms[first : first + abreast]
            places = [middle + (k - (abreast - 1) / 2) * (each + _GAP) for k in range(len(row))]
            sheet.line([middle, middle], [fork, fork := y + 10])
            sheet.line([places[0], max(places[-1], middle)], [fork] * 2)
            top, *_ = (_draw_arrow(sheet, x, fork, y + 6) for x in places)
            y = _draw_boxes(sheet, dict(zip(places, row, strict=True)), top, each)
        return y


def _draw_arrow(sheet: "Sheet", x: float, start: float, past: float) -> float:
    tip = past + _ARROW
    sheet.line([x, x], [start, tip - 4], marker="v", markevery=[1], markersize=6 * POINT)
    return tip


def _draw_boxes(
    sheet: "Sheet",
    boxes: dict[float, Box],
    top: float,
    width: float,
    fill: str = TINT,
    edge: str = BLUE,
) -> float:
    """Side by side and equally tall, each by its middle. Returns the height below them."""
    room = width - 2 * _PADDING
    texts = {
        x: (
            wrapped(box.title, room, bold=True),
            [line for detail in box.details for line in wrapped(detail, room)],
        )
        for x, box in boxes.items()
    }
    height = 2 * _PADDING + LEADING * max(len(title + rest) for title, rest in texts.values())
    for x, (title, rest) in texts.items():
        sheet.boxes([(x - width / 2, x + width / 2, top, top + height)], fill, edge)
        below = sheet.lines(x, top + _PADDING, title, "center", bold=True)
        sheet.lines(x, below, rest, "center")
    return top + height
