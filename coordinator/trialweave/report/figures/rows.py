"""Labelled rows with numbers beside marks on one axis: forest plots, love plots, bars and trees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import TICKS_HEIGHT, Axis, Scale
from trialweave.report.figures.lettering import legible, text_width, wrapped
from trialweave.report.figures.marks import Mark, Shape, draw_marks, draw_sample
from trialweave.report.figures.style import BLUE, INK, LEADING, QUIET, RULE, SMALL, TINT, WHITE
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.report.figures.panel import Panel
    from trialweave.report.figures.sheet import Sheet

_ROWS_PER_PAGE = 46
_GAP, _INDENT = 14, 16
_LEAST_STRIP = 100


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

    @property
    def spans(self) -> bool:
        """A heading has the whole width."""
        return self.bold and not (self.cells or self.marks)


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

    def draw(self, sheet: "Sheet") -> float:
        layout = (self.whole or self)._layout(sheet.width)
        top = (self.whole or self)._draw_headings(sheet, layout)
        labels = [
            wrapped(row.label, room - _INDENT * row.depth, bold=row.bold)
            for row in self.rows
            for room in [sheet.width if row.spans else layout.label]
        ]
        padding = 3 if len(self.rows) > 12 else 7
        tops = [top]
        for row, lines in zip(self.rows, labels, strict=True):
            strip = LEADING * (layout.stacked and bool(row.marks))
            tops.append(tops[-1] + LEADING * len(lines) + padding + strip)
        sheet.boxes(((0, sheet.width, *band) for band in list(pairwise(tops))[1::2]), TINT)
        placed: list[tuple[Mark, float]] = []
        strips: list[tuple[float, float]] = []
        for row, lines, (start, end) in zip(self.rows, labels, pairwise(tops), strict=True):
            below = sheet.lines(_INDENT * row.depth, start + padding / 2, lines, bold=row.bold)
            y = below - LEADING * len(lines) / 2
            for column, cell in enumerate(row.cells):
                if column in layout.edges:
                    sheet.text(layout.edges[column], y, cell, "right", bold=row.bold)
            if layout.stacked and row.marks:
                y = below + LEADING / 2
                strips.append((below, end))
            elif not layout.stacked and text_width(lines[0], bold=True) * row.spans < layout.left:
                strips.append(
                    (strips.pop()[0] if strips and strips[-1][1] == start else start, end)
                )
            placed += [(mark, y) for mark in row.marks]
        across = self.axis.across(layout.left, layout.right, sheet.width)
        panel = sheet.panel(layout.left, layout.right, top, tops[-1], across, Scale(tops[-1], top))
        self._draw_guides(panel, strips)
        draw_marks(panel, self.axis, placed)
        self._name_bars(sheet, layout, placed)
        self._draw_branches(sheet, [each + (padding + LEADING) / 2 for each in tops])
        return self._draw_foot(sheet, panel, layout, tops[-1])

    def _layout(self, width: int) -> _Layout:
        widths = {
            index: _GAP + self._column_width(index)
            for index in range(len(self.columns))
            if any(row.cells[index] for row in self.rows if row.cells)
        }
        longest = max(
            text_width(legible(row.label), bold=row.bold) + _INDENT * row.depth + 1
            for row in [Row(self.heading, [""], bold=True), *self.rows]
            if not row.spans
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
        return _Layout(room, _edges(width, list(essential), essential), left, width - 10, True)

    def _column_width(self, index: int) -> float:
        cells = [text_width(legible(r.cells[index]), bold=r.bold) for r in self.rows if r.cells]
        # Room for the heading on two lines: all but its last word, and then that word.
        lines = legible(self.columns[index].heading).rsplit(" ", 1)
        return max(*cells, *(min(text_width(line, SMALL, True) + 1, 90) for line in lines))

    def _draw_headings(self, sheet: "Sheet", layout: _Layout) -> float:
        headings = {
            edge: wrapped(self.columns[index].heading, self._column_width(index), SMALL, True)
            for index, edge in layout.edges.items()
        }
        headings[0] = wrapped(self.heading, layout.label, SMALL, True)
        bottom = LEADING * max(map(len, headings.values()))
        for x, lines in headings.items():
            top = bottom - LEADING * len(lines)
            sheet.lines(x, top, lines, "right" if x else "left", size=SMALL, bold=True)
        sheet.line([0, sheet.width], [bottom + 3] * 2, color=INK)
        return bottom + 4

    def _draw_guides(self, panel: "Panel", strips: Sequence[tuple[float, float]]) -> None:
        ys = [y for strip in strips for y in (*strip, math.nan)]
        panel.line([self.axis.shown(0)] * len(ys), ys, color=QUIET, label="no effect")
        for value in self.guides:
            xs = [self.axis.shown(value)] * len(ys)
            panel.line(xs, ys, linestyle="--", color=BLUE, label="guide")

    def _name_bars(
        self, sheet: "Sheet", layout: _Layout, placed: Sequence[tuple[Mark, float]]
    ) -> None:
        for mark, y in placed:
            start, end = (self.axis.place(each, layout.left, layout.right) for each in mark.span)
            if text_width(legible(mark.label), SMALL) < end - start - 6:
                ink = WHITE if mark.shape == "bar" else INK
                sheet.text((start + end) / 2, y, mark.label, "center", size=SMALL, ink=ink)

    def _draw_branches(self, sheet: "Sheet", middles: Sequence[float]) -> None:
        parents: dict[int, float] = {}
        for row, y in zip(self.rows, middles, strict=False):
            parents[row.depth] = y
            if row.depth:
                x = _INDENT * (row.depth - 1) + 4
                sheet.line([x, x, x + _INDENT - 7], [parents[row.depth - 1] + 8, y, y])

    def _draw_foot(self, sheet: "Sheet", panel: "Panel", layout: _Layout, top: float) -> float:
        width, y = sheet.width, top + TICKS_HEIGHT
        sheet.line([0, width], [top, top], color=RULE, zorder=-1)
        if self.sides:
            null = self.axis.place(0, layout.left, layout.right)
            lower, higher = f"← {self.sides[0]}", f"{self.sides[1]} →"
            if text_width(lower, SMALL) < null - 6:
                sheet.text(null - 6, y + 6, lower, "right", size=SMALL, ink=QUIET)
            if text_width(higher, SMALL) < width - null - 6:
                sheet.text(null + 6, y + 6, higher, size=SMALL, ink=QUIET)
            y += LEADING
        title = wrapped(self.axis_title, width - 8)
        reach = max(map(text_width, title)) / 2 + 4
        middle = min(max((layout.left + layout.right) / 2, reach), width - reach)
        y = sheet.axis_title(panel, middle, y, title) + 4
        x = width
        for shape, words in self.key:
            extent = 30 + text_width(words, SMALL)
            if x + extent > width:
                x, y = 0, y + LEADING + 2
            draw_sample(sheet, shape, x + 1, x + 24, y - 8)
            sheet.text(x + 30, y - 8, words, size=SMALL, ink=QUIET)
            x += round(extent) + 18
        return sheet.note(y + 2, self.note)


def _edges(right: float, columns: Sequence[int], widths: dict[int, float]) -> dict[int, float]:
    """Of columns that end at `right`."""
    edges = {}
    for index in reversed(columns):
        edges[index], right = right, right - widths[index]
    return edges
