"""SVG shapes and text. Styles are attributes, so a drawing looks the same wherever it is put."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from html import escape
from typing import Literal

from trialweave.report.formats import Shown
from trialweave_protocol.text import printable

WIDE, NARROW = 720, 340  # in pixels: a page's column, and a phone's
SIZE, SMALL, LEADING = 12, 11, 15

# Blue and orange stay apart under every common colour blindness, and neither is ever the only cue.
INK, QUIET, RULE, TINT, WHITE = "#1b1f24", "#565e68", "#c9ced4", "#f3f5f7", "#fff"
BLUE, PALE_BLUE, ORANGE, PALE_ORANGE = "#0b5c9c", "#cfe0ee", "#b35400", "#f6dcc2"

# The first three have the same widths. The last comes with the PDF writer, so is always there.
_FONTS = "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif, Libertinus Serif"
_EMS = {
    **dict.fromkeys("ijl'|", 0.23),
    **dict.fromkeys(" \xa0ftI.,:;!/[]\\", 0.28),
    **dict.fromkeys('r()-{}"²', 0.34),
    **dict.fromkeys("cksvxyzJ", 0.5),
    **dict.fromkeys("abdeghnopqu0123456789_L", 0.56),
    **dict.fromkeys("−+=<>≤≥", 0.59),
    **dict.fromkeys("mM%", 0.87),
    **dict.fromkeys("W@←→", 1.0),
}
_NOT_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_MARGIN = 12

Anchor = Literal["start", "middle", "end"]


def legible(text: str) -> str:
    """On one line, with true minus signs in numbers and nothing that XML forbids."""
    if isinstance(text, Shown):
        return text.replace("-", "−")
    return _NOT_XML.sub("\ufffd", printable(text)).replace("\n", " ")


def _ems(letter: str) -> float:
    if unicodedata.combining(letter):
        return 0
    return 1 if unicodedata.east_asian_width(letter) in "WF" else 0.72


@lru_cache(maxsize=4096)
def text_width(text: str, size: float = SIZE, bold: bool = False) -> float:
    """An estimate, since the reader's machine chooses the font."""
    return size * sum(_EMS.get(letter) or _ems(letter) for letter in text) * (1.09 if bold else 1)


def wrapped(text: str, room: float, size: float = SIZE, bold: bool = False) -> list[str]:
    """Lines that fit. Nothing is cut short, since two labels may differ only at the end."""
    lines = [""]
    for word in filter(None, legible(text).split(" ")):
        joined = f"{lines[-1]} {word}".lstrip()
        if text_width(joined, size, bold) <= room:
            lines[-1] = joined
            continue
        lines += [""] * bool(lines[-1])
        for letter in word:
            if lines[-1] and text_width(lines[-1] + letter, size, bold) > room:
                lines.append("")
            lines[-1] += letter
    return lines


class Drawing:
    """Coordinates are pixels from the top left. Text is centred on its `y`."""

    def __init__(self, width: int) -> None:
        self.width, self.height = width, 0.0
        self._shapes: list[str] = []

    def text(
        self,
        x: float,
        y: float,
        text: str,
        anchor: Anchor = "start",
        *,
        size: float = SIZE,
        bold: bool = False,
        colour: str = INK,
    ) -> None:
        style = f' text-anchor="{anchor}"' * (anchor != "start") + ' font-weight="bold"' * bold
        style += f' font-size="{size}"' * (size != SIZE) + f' fill="{colour}"' * (colour != INK)
        if text:
            place = f'x="{x:.1f}" y="{y + 0.35 * size:.1f}"'
            self._shapes.append(f"<text {place}{style}>{escape(legible(text))}</text>")

    def lines(
        self,
        x: float,
        top: float,
        lines: Sequence[str],
        anchor: Anchor = "start",
        *,
        size: float = SIZE,
        bold: bool = False,
        colour: str = INK,
    ) -> float:
        """Returns the height below them."""
        for index, line in enumerate(lines):
            y = top + LEADING * (index + 0.5)
            self.text(x, y, line, anchor, size=size, bold=bold, colour=colour)
        return top + LEADING * len(lines)

    def line(
        self,
        x1: float,
        y1: float,
        x2: float,
        y2: float,
        colour: str = INK,
        width: float = 1,
        *,
        dashed: bool = False,
    ) -> None:
        ends = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
        style = f' stroke-width="{width}"' * (width != 1) + ' stroke-dasharray="3 3"' * dashed
        self._shapes.append(f'<line {ends} stroke="{colour}"{style}/>')

    def box(
        self, x: float, y: float, width: float, height: float, fill: str, edge: str | None = None
    ) -> None:
        place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
        self._add("rect", place, fill, edge)

    def circle(self, x: float, y: float, radius: float, fill: str, edge: str | None = None) -> None:
        self._add("circle", f'cx="{x:.1f}" cy="{y:.1f}" r="{radius}"', fill, edge)

    def polygon(
        self, points: Iterable[tuple[float, float]], fill: str, edge: str | None = None
    ) -> None:
        self._add("polygon", _points(points), fill, edge)

    def curve(self, points: Iterable[tuple[float, float]], colour: str) -> None:
        self._add("polyline", f'{_points(points)} stroke-width="2"', "none", colour)

    def _add(self, tag: str, geometry: str, fill: str, edge: str | None) -> None:
        stroke = f' stroke="{edge}"' if edge else ""
        self._shapes.append(f'<{tag} {geometry} fill="{fill}"{stroke}/>')

    def inline(self) -> str:
        """For the page, which scales it."""
        return f'<svg viewBox="0 0 {self.width} {self.height:.0f}">{self._group()}</svg>'

    def standalone(self, title: str, subtitle: str, caution: str) -> str:
        """A file of its own, on white and under its title."""
        head = Drawing(self.width)
        top = head.lines(0, 0, wrapped(title, self.width, 14, True), size=14, bold=True)
        for text, colour in (subtitle, QUIET), (caution, ORANGE):
            if text:
                top = head.lines(0, top + 3, wrapped(text, self.width), colour=colour)
        top += 12
        width, height = self.width + 2 * _MARGIN, round(top + self.height) + 2 * _MARGIN
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}"><title>{escape(legible(title))}</title>'
            f'<rect width="{width}" height="{height}" fill="{WHITE}"/>'
            f'<g transform="translate({_MARGIN} {_MARGIN})">{head._group()}'
            f'<g transform="translate(0 {top})">{self._group()}</g></g></svg>\n'
        )

    def _group(self) -> str:
        shapes = "\n".join(self._shapes)
        return f'<g font-family="{_FONTS}" font-size="{SIZE}" fill="{INK}">{shapes}</g>'


def _points(points: Iterable[tuple[float, float]]) -> str:
    return 'points="' + " ".join(f"{x:.1f},{y:.1f}" for x, y in points) + '"'
