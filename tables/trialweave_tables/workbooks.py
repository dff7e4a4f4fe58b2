"""Excel and OpenDocument workbooks."""

import re
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables import layout
from trialweave_tables.cells import fold, shared_mark, text_of
from trialweave_tables.column import Origin
from trialweave_tables.files import Source, check_shape, no_rows, parsing, too_many
from trialweave_tables.layout import SAMPLED_ROWS, Header, Row
from trialweave_tables.table import Table

MOST_UNPACKED_BYTES = 1_000_000_000
# calamine's own limit. It holds a sheet as a full rectangle, however few cells are filled.
MOST_SHEET_CELLS = 100_000_000
_MERGED = re.compile(rb'number-rows-spanned="(?!1")')


def read_workbook(source: Source) -> Table:
    # An empty form has the data's header, and a codebook may have more rows than the data.
    if not (sheets := {name: each for name, each in _headers(source).items() if each.below}):
        raise no_rows(str(source.path))
    best = max(sheets, key=lambda name: _merit(sheets[name]))
    rivals = [repr(name) for name, each in sheets.items() if each.hits == sheets[best].hits > 0]
    if len(rivals) > 1:
        raise InputError(
            f"{source.path} has the expected columns on several sheets: {', '.join(rivals)}. "
            "Name one as `sheet`, or save it as a file of its own."
        )
    names = sheets[best].names(name := f"{source.path} (sheet {best!r})")
    rows = layout.data_rows(name, names, sheets[best].below, len(names))
    positions, body, _ = zip(*rows, strict=True)
    mark = cache(lambda: shared_mark(zip(*body[:SAMPLED_ROWS], strict=True)))
    read = layout.chosen(names, source.only)
    cells = {index: pd.Series([row[index] for row in body], dtype=object) for index in read}
    return layout.table_of(Origin(name, names, "row", np.array(positions), mark), cells, rows[-1])


def _merit(header: Header) -> tuple[int, int, int]:
    top = (cell for row in header.below[:SAMPLED_ROWS] for cell in row.cells)
    return header.hits, sum(isinstance(cell, float | int) for cell in top), len(header.below)


def _headers(source: Source) -> dict[str, Header]:
    """Of the sheet that was asked for, or else of all that are visible and hold something."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    with parsing(path := source.path, "workbook"), path.open("rb") as stream:
        if zipfile.is_zipfile(path):
            _check_archive(path)
        book = CalamineWorkbook.from_filelike(stream)
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        if source.sheet is not None:
            names = [name for name in book.sheet_names if fold(name) == fold(source.sheet)]
            if not names:
                known = ", ".join(map(repr, book.sheet_names))
                raise InputError(f"{path} has no sheet {source.sheet!r}. Its sheets are {known}.")
        try:
            sheets = {name: _rows(path, book, name) for name in names}
        except CalamineError as error:
            if "Cell limit" in str(error):
                raise too_many(str(path), MOST_SHEET_CELLS, "cells") from None
            raise
    return {name: layout.find_header(own, source.expected) for name, own in sheets.items() if own}


def _rows(path: Path, book: Any, name: str) -> list[Row]:
    """Those that are filled. A cell merged downwards gives its value to each row that it spans."""
    knows_merges = path.suffix.lower() != ".ods"
    sheet = book.get_sheet_by_name(name, load_merged_cells=knows_merges)
    check_shape(str(path), sheet.total_height, sheet.total_width, MOST_SHEET_CELLS)
    grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if knows_merges else ():
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return [Row(number, cells) for number, cells in enumerate(grid, 1) if _is_filled(cells)]


def _is_filled(cells: list[Any]) -> bool:
    # Counting is the quicker, and one stray cell can leave a million empty rows above it.
    return cells.count("") < len(cells) and any(map(text_of, cells))


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
            raise InputError(
                f"{path} unpacks to over the limit of {MOST_UNPACKED_BYTES // 10**6:,} MB. "
                "Save the data as CSV."
            )
        # calamine cannot tell which of OpenDocument's cells are merged, and gives them as blanks.
        if "content.xml" in archive.namelist() and _MERGED.search(archive.read("content.xml")):
            raise InputError(f"{path} has cells that are merged downwards. Save it as .xlsx.")
