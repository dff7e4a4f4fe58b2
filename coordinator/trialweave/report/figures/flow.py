"""The flow of sites and people into an analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trialweave.report.figures import Figure
from trialweave.report.figures.drawing import (
    BLUE,
    LEADING,
    QUIET,
    RULE,
    TINT,
    WHITE,
    WIDE,
    Drawing,
    wrapped,
)
from trialweave.report.tables import Table

_PADDING, _ARROW = 7, 20


class Box(NamedTuple):
    title: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class FlowChart(Figure):
    asked: Box
    left_out: Box | None
    analysed: Box
    arms: Sequence[Box]  # two, or none

    def table(self) -> Table:
        boxes = filter(None, [self.asked, self.left_out, self.analysed, *self.arms])
        return Table(["Step", "Details"], [[box.title, "; ".join(box.details)] for box in boxes])

    def draw(self, width: int) -> Drawing:
        drawing, middle = Drawing(width), width / 2
        main = 340 if width == WIDE else width - 2
        half = min(middle - 8, 260)
        y = start = _draw_boxes(drawing, {middle: self.asked}, 1, main)
        if self.left_out:
            room = middle - (60 if width == WIDE else 14)
            aside = {width - 1 - room / 2: self.left_out}
            y = _draw_boxes(drawing, aside, start + 10, room, WHITE, RULE)
            drawing.line(
                middle, (start + 10 + y) / 2, width - 1 - room, (start + 10 + y) / 2, QUIET
            )
            y -= 6
        y = _draw_boxes(
            drawing, {middle: self.analysed}, _draw_arrow(drawing, middle, start, y), main
        )
        if self.arms:
            places = middle - half / 2 - 7, middle + half / 2 + 7
            drawing.line(middle, y, middle, y + 10, QUIET)
            drawing.line(places[0], y + 10, places[1], y + 10, QUIET)
            top, _ = (_draw_arrow(drawing, x, y + 10, y + 6) for x in places)
            y = _draw_boxes(drawing, dict(zip(places, self.arms, strict=True)), top, half)
        drawing.height = y + 2
        return drawing


def _draw_arrow(drawing: Drawing, x: float, start: float, past: float) -> float:
    tip = past + _ARROW
    drawing.line(x, start, x, tip - 6, QUIET)
    drawing.polygon([(x, tip), (x - 4, tip - 7), (x + 4, tip - 7)], QUIET)
    return tip


def _draw_boxes(
    drawing: Drawing,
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
        drawing.box(x - width / 2, top, width, height, fill, edge)
        below = drawing.lines(x, top + _PADDING, title, "middle", bold=True)
        drawing.lines(x, below, rest, "middle")
    return top + height
