"""Labelled rows with numbers beside marks on one axis: forest plots, love plots, bars and trees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import Axis
from trialweave.report.figures.drawing import (
    BLUE,
    INK,
    LEADING,
    QUIET,
    RULE,
    SMALL,
    TINT,
    Drawing,
    legible,
    text_width,
    wrapped,
)
from trialweave.report.figures.marks import Mark, Shape
from trialweave.report.measures import Measure
from trialweave.report.tables import Table

_ROWS_PER_PAGE = 46
_GAP, _INDENT = 14, 16
_LEAST_STRIP = 100
_KEY_AXIS = Axis(-1, 1, Measure(""))


class Column(NamedTuple):
    heading: str
    before: bool = False  # whether it stands left of the marks
    optional: bool = False  # whether a phone can do without it


@dataclass(frozen=True)
class Row:
    label: str
    cells: Sequence[str] = ()
    marks: Sequence[Mark] = ()
    bold: bool = False
    depth: int = 0  # in a tree, whose root is 0


class _Layout(NamedTuple):
    label: float  # the room for labels
    edges: dict[int, float]  # each shown column's right edge
    left: float
    right: float
    stacked: bool  # whether the marks go under the text, for want of room beside it


@dataclass(frozen=True)
class RowPlot(Figure):
    heading: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    axis: Axis
    axis_title: str
    guides: Sequence[float] = ()  # dashed lines
    sides: tuple[str, str] | None = None  # what lies left and right of no effect
    key: Sequence[tuple[Shape, str]] = ()
    note: str = ""
    numbers: Table | None = None  # where the columns do not hold all that is drawn
    whole: "RowPlot | None" = None  # that this is a piece of, and takes its layout from

    def table(self) -> Table:
        headings = [self.heading, *(column.heading for column in self.columns)]
        rows = ([row.label, *row.cells] for row in self.rows if row.cells)
        return self.numbers or Table.of(headings, rows)

    def pieces(self) -> Sequence[Figure]:
        size = math.ceil(len(self.rows) / math.ceil(len(self.rows) / _ROWS_PER_PAGE))
        *first, last = [self.rows[at : at + size] for at in range(0, len(self.rows), size)]
        if not first:
            return [self]
        final = replace(self, rows=last, whole=self)
        return [
            *(replace(final, rows=r, key=(), note="Continued in the next panel.") for r in first),
            final,
        ]

    def draw(self, width: int) -> Drawing:
        drawing, layout = Drawing(width), (self.whole or self)._layout(width)
        top = (self.whole or self)._draw_headings(drawing, layout)
        labels = [
            wrapped(row.label, layout.label - _INDENT * row.depth, bold=row.bold)
            for row in self.rows
        ]
        padding = 3 if len(self.rows) > 12 else 7
        tops = [top]
        for row, lines in zip(self.rows, labels, strict=True):
            strip = LEADING * (layout.stacked and bool(row.marks))
            tops.append(tops[-1] + LEADING * len(lines) + padding + strip)
        for index in range(1, len(self.rows), 2):
            drawing.box(0, tops[index], width, tops[index + 1] - tops[index], TINT)
        if not layout.stacked:
            self._draw_guides(drawing, layout, top, tops[-1])
        for index, (row, lines) in enumerate(zip(self.rows, labels, strict=True)):
            start, end = tops[index] + padding / 2, tops[index + 1] - padding / 2
            below = drawing.lines(_INDENT * row.depth, start, lines, bold=row.bold)
            y = (start + below) / 2
            for column, cell in enumerate(row.cells):
                if column in layout.edges:
                    drawing.text(layout.edges[column], y, cell, "end", bold=row.bold)
            if layout.stacked and row.marks:
                y = (below + end) / 2
                self._draw_guides(drawing, layout, below, tops[index + 1])
            for mark in row.marks:
                mark.draw(drawing, self.axis, layout.left, layout.right, y)
        self._draw_branches(drawing, [each + (padding + LEADING) / 2 for each in tops])
        drawing.height = self._draw_foot(drawing, layout, tops[-1]) + 2
        return drawing

    def _layout(self, width: int) -> _Layout:
        widths = {
            index: _GAP + self._column_width(index)
            for index in range(len(self.columns))
            if any(row.cells[index] for row in self.rows if row.cells)
        }
        longest = max(
            text_width(legible(row.label), bold=row.bold) + _INDENT * row.depth + 1
            for row in [Row(self.heading, bold=True), *self.rows]
        )
        label = min(longest, 0.32 * width)
        essential = {i: each for i, each in widths.items() if not self.columns[i].optional}
        for shown in widths, essential:
            before = [index for index in shown if self.columns[index].before]
            after = [index for index in shown if index not in before]
            left = label + sum(shown[index] for index in before)
            right = width - sum(shown[index] for index in after)
            # A label that had to wrap on a phone is better off with a line to itself.
            if right - left - _GAP >= _LEAST_STRIP * (1 + (longest > label)):
                edges = _edges(left, before, shown) | _edges(width, after, shown)
                return _Layout(label, edges, left + _GAP, right - 4, False)
        room = max(width - sum(essential.values()), width / 4)
        left = 8 + _INDENT * max(row.depth for row in self.rows)
        return _Layout(room, _edges(width, list(essential), essential), left, width - 8, True)

    def _column_width(self, index: int) -> float:
        cells = [text_width(legible(r.cells[index]), bold=r.bold) for r in self.rows if r.cells]
        # Room for the heading on two lines: all but its last word, and then that word.
        lines = legible(self.columns[index].heading).rsplit(" ", 1)
        return max(*cells, *(min(text_width(line, SMALL, True) + 1, 90) for line in lines))

    def _draw_headings(self, drawing: Drawing, layout: _Layout) -> float:
        headings = {
            edge: wrapped(self.columns[index].heading, self._column_width(index), SMALL, True)
            for index, edge in layout.edges.items()
        }
        headings[0] = wrapped(self.heading, layout.label, SMALL, True)
        bottom = LEADING * max(map(len, headings.values()))
        for x, lines in headings.items():
            top = bottom - LEADING * len(lines)
            drawing.lines(x, top, lines, "end" if x else "start", size=SMALL, bold=True)
        drawing.line(0, bottom + 3, drawing.width, bottom + 3, INK)
        return bottom + 4

    def _draw_guides(self, drawing: Drawing, layout: _Layout, top: float, bottom: float) -> None:
        for index, value in enumerate([0, *self.guides]):
            x = self.axis.place(value, layout.left, layout.right)
            drawing.line(x, top, x, bottom, BLUE if index else QUIET, dashed=bool(index))

    def _draw_branches(self, drawing: Drawing, middles: Sequence[float]) -> None:
        parents: dict[int, float] = {}
        for row, y in zip(self.rows, middles, strict=False):
            parents[row.depth] = y
            if row.depth:
                x = _INDENT * (row.depth - 1) + 4
                drawing.line(x, parents[row.depth - 1] + 8, x, y, QUIET)
                drawing.line(x, y, x + _INDENT - 7, y, QUIET)

    def _draw_foot(self, drawing: Drawing, layout: _Layout, top: float) -> float:
        width = drawing.width
        drawing.line(0, top, width, top, RULE)
        y = self.axis.draw(drawing, layout.left, layout.right, top)
        if self.sides:
            null = self.axis.place(0, layout.left, layout.right)
            lower, higher = f"← {self.sides[0]}", f"{self.sides[1]} →"
            if text_width(lower, SMALL) < null - 6:
                drawing.text(null - 6, y + 6, lower, "end", size=SMALL, colour=QUIET)
            if text_width(higher, SMALL) < width - null - 6:
                drawing.text(null + 6, y + 6, higher, size=SMALL, colour=QUIET)
            y += LEADING
        title = wrapped(self.axis_title, width - 8)
        reach = max(map(text_width, title)) / 2 + 4
        middle = min(max((layout.left + layout.right) / 2, reach), width - reach)
        y = drawing.lines(middle, y, title, "middle") + 4
        x = width
        for shape, words in self.key:
            extent = 30 + text_width(words, SMALL)
            if x + extent > width:
                x, y = 0, y + LEADING + 2
            Mark(shape, 0, (-1, 1)).draw(drawing, _KEY_AXIS, x + 1, x + 24, y - 8)
            drawing.text(x + 30, y - 8, words, size=SMALL, colour=QUIET)
            x += round(extent) + 18
        note = wrapped(self.note, width - 4, SMALL) if self.note else []
        return drawing.lines(0, y + 2, note, size=SMALL, colour=QUIET)


def _edges(right: float, columns: Sequence[int], widths: dict[int, float]) -> dict[int, float]:
    """Of columns that end at `right`."""
    edges = {}
    for index in reversed(columns):
        edges[index], right = right, right - widths[index]
    return edges
