"""Each figure and table as it stands alone: under a file's name, with the notes that explain it."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from markupsafe import Markup

from trialweave.report.contents import Contents, Exhibit
from trialweave.report.figures import Figure
from trialweave.report.figures.style import NARROW, WIDE
from trialweave.report.formats import counted, listed
from trialweave.report.notes import absences, open_policy_warning
from trialweave.report.parts import extra
from trialweave.report.tables import Table
from trialweave.report.variables import contrast
from trialweave.stored_results import StoredResults

if TYPE_CHECKING:
    import matplotlib.figure

    from trialweave.report.figures.drawing import Drawing
    from trialweave.report.figures.sheet import Sheet
    from trialweave.report.figures.svg import Svg

_LONGEST_NAME = 70


@dataclass(frozen=True)
class Plate:
    exhibit: Exhibit
    contents: Contents

    @property
    def name(self) -> str:
        """Its number keeps it apart from the others, whatever is lost of the labels."""
        kind, number, part, analysis = self.exhibit
        words = f"{kind} {number:02} {analysis[:20]} {part.title}"
        plain = unicodedata.normalize("NFKD", words).encode("ascii", "ignore").decode().lower()
        return "-".join(re.findall("[a-z0-9]+", plain.replace("'", "")[:_LONGEST_NAME]))

    def notes(self) -> list[str]:
        """Its caption, and then what the page says of it further off."""
        return [*filter(None, [self.exhibit.part.caption, " ".join(self._source())])]

    def _source(self) -> Iterator[str]:
        results, account = self.contents.results, self.contents.accounts.get(self.exhibit.analysis)
        if title := results.plan.title:
            yield title if title.endswith((".", "?", "!")) else f"{title}."
        if account:
            if (treatment := account.treatment) and not treatment.arms:
                yield f"It compares {contrast(treatment)}."
            yield account.byline
            yield from (f"{what}: {listed(sites)}." for what, sites in absences(account.result))
            if warnings := account.result.warnings:
                yield f"The report has {counted(len(warnings), 'warning')} on this analysis."
        if warning := open_policy_warning(results.policies):
            yield warning

    def rows(self) -> list[tuple[object, ...]]:
        """For a CSV file. The notes get a last column, so that it stays a plain table."""
        part = self.exhibit.part
        table = part.content if isinstance(part.content, Table) else part.content.table()
        notes = [f"{part.title}.", part.caution, extra(part.content, "note"), *self.notes()]
        headings, *rows = table.unrounded()
        column = [" ".join(filter(None, notes)), *[None] * len(rows)]
        return [(*headings, "Notes"), *((*row, n) for row, n in zip(rows, column, strict=False))]


class FigurePlate(Plate):
    """One drawing serves the page, the SVG file and the PDF. Only a phone needs another.

    Write those within `house_style`.
    """

    @property
    def _plot(self) -> Figure:
        assert isinstance(self.exhibit.part.content, Figure)
        return self.exhibit.part.content

    def _sheet(self, caption: bool = True) -> "Sheet":
        from trialweave.report.figures.sheet import Sheet

        sheet, part = Sheet(self._plot, WIDE), self.exhibit.part
        if caption:
            sheet.caption(part.title, part.caution, self.notes())
        return sheet

    @property
    def _title(self) -> str:
        kind, number, part, analysis = self.exhibit
        return f"{kind} {number}. {part.title}" + f" ({analysis})" * bool(analysis)

    @cached_property
    def _drawn(self) -> tuple["Drawing", "Svg"]:
        from trialweave.report.figures.drawing import Drawing
        from trialweave.report.figures.svg import Svg

        drawing = Drawing(self._sheet())
        return drawing, Svg(drawing, self.name, self._title)

    def figure(self, caption: bool) -> "matplotlib.figure.Figure":
        from trialweave.report.figures.sheet import house_style

        with house_style():
            return self._sheet(caption).editable()

    def svg(self) -> bytes:
        return self._drawn[1].file()

    def pdf(self) -> bytes:
        from trialweave.report.figures.pdf import pdf_file

        return pdf_file(self._drawn[0], self._title)

    def inline(self) -> Markup:
        """At two widths, of which the style sheet shows one. Beside text, only the narrow."""
        from trialweave.report.figures.drawing import Drawing
        from trialweave.report.figures.sheet import Sheet
        from trialweave.report.figures.svg import Svg

        def drawn(plot: Figure, width: int, part: str = "") -> str:
            drawing = Drawing(Sheet(plot, width))
            return Svg(drawing, f"{self.name} {width}{part}", self._title + part).inline()

        if self.exhibit.part.beside:
            return Markup(drawn(self._plot, NARROW))
        if len(pieces := self._plot.pieces()) > 1:
            wide = "".join(drawn(piece, WIDE, f", part {i}") for i, piece in enumerate(pieces, 1))
        else:
            wide = self._drawn[1].inline()
        narrow = drawn(self._plot, NARROW)
        return Markup(f'<div class="wide">{wide}</div><div class="narrow">{narrow}</div>')


class Plates:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.by_label = {
            each.label: (FigurePlate if each.kind == "Figure" else Plate)(each, contents)
            for each in contents.exhibits
        }
        self.figures = {p.name: p for p in self.by_label.values() if isinstance(p, FigurePlate)}


def figures_of(results: StoredResults) -> dict[str, FigurePlate]:
    return Plates(Contents(results)).figures
