"""What can stand on a row of a plot. Shapes, not colours, tell them apart."""

from dataclasses import dataclass
from typing import Literal

from trialweave.report.figures.axes import Axis
from trialweave.report.figures.drawing import (
    BLUE,
    INK,
    ORANGE,
    PALE_BLUE,
    SMALL,
    WHITE,
    Drawing,
    legible,
    text_width,
)

Shape = Literal["square", "diamond", "hollow diamond", "band", "dot", "ring", "bar", "pale bar"]


@dataclass(frozen=True)
class Mark:
    shape: Shape
    at: float = 0
    ends: tuple[float, float] | None = None
    size: float = 7  # a square's side
    label: str = ""  # written in a bar that has room

    def draw(self, drawing: Drawing, axis: Axis, left: float, right: float, y: float) -> None:
        ends = self.ends or (self.at, self.at)
        x, start, end = (axis.place(value, left, right) for value in (self.at, *ends))
        match self.shape:
            case "square":
                drawing.line(start, y, end, y, INK, 1.2)
                if axis.holds(self.at):
                    drawing.box(x - self.size / 2, y - self.size / 2, self.size, self.size, INK)
            case "diamond" | "hollow diamond":
                corners = [(start, y), (x, y - 6), (end, y), (x, y + 6)]
                drawing.polygon(corners, BLUE if self.shape == "diamond" else WHITE, BLUE)
            case "band":
                drawing.line(start, y, end, y, ORANGE, 4)
            case "dot":
                drawing.circle(x, y, 3.5, BLUE)
            case "ring":
                drawing.circle(x, y, 5, "none", ORANGE)
                drawing.circle(x, y, 4.3, "none", ORANGE)
            case "bar" | "pale bar":
                fill, ink = (BLUE, WHITE) if self.shape == "bar" else (PALE_BLUE, INK)
                drawing.box(start, y - 7, end - start, 14, fill, WHITE)
                if text_width(legible(self.label), SMALL) < end - start - 6:
                    drawing.text((start + end) / 2, y, self.label, "middle", size=SMALL, colour=ink)
        colour = ORANGE if self.shape == "band" else INK
        for beyond, tip, back in (ends[0] < axis.low, left, 1), (ends[1] > axis.high, right, -1):
            if beyond:
                base = tip + 4 * back
                drawing.polygon([(tip - 4 * back, y), (base, y - 4), (base, y + 4)], colour)
