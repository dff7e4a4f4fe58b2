"""Excel and OpenDocument workbooks."""

import re
import zipfile
import zlib
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables import layout
from trialweave_tables.cells import fold, shared_mark, text_of
from trialweave_tables.column import Origin
from trialweave_tables.files import Source, check_shape, no_rows, unreadable
from trialweave_tables.layout import SAMPLED_ROWS, Header, Row
from trialweave_tables.table import Table

MOST_UNPACKED_BYTES = 1_000_000_000
# A sheet is held as a full rectangle of objects, however few cells are filled.
MOST_SHEET_CELLS = 25_000_000
_DIMENSION = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*><[^/]')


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

    path, wanted, headers = source.path, source.sheet, {}
    try:
        _check_size(path)
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            if wanted is not None:
                names = [name for name in book.sheet_names if fold(name) == fold(wanted)]
                if not names:
                    known = ", ".join(map(repr, book.sheet_names))
                    raise InputError(f"{path} has no sheet {wanted!r}. Its sheets are {known}.")
            for name in names:
                sheet = book.get_sheet_by_name(name, load_merged_cells=True)
                check_shape(str(path), sheet.total_height, sheet.total_width, MOST_SHEET_CELLS)
                if rows := _rows(sheet):
                    headers[name] = layout.find_header(rows, source.expected)
    except (CalamineError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise unreadable(path, "workbook", error) from None
    return headers


def _rows(sheet: Any) -> list[Row]:
    """Those that are filled. A cell merged downwards gives its value to each row that it spans."""
    grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return [Row(number, cells) for number, cells in enumerate(grid, 1) if any(map(text_of, cells))]


def _check_size(path: Path) -> None:
    """Refuse a workbook that is small on disk but would fill the memory once opened."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
            raise InputError(
                f"{path} unpacks to over the limit of {MOST_UNPACKED_BYTES // 10**6:,} MB. "
                "Save the data as CSV."
            )
        for member in archive.namelist():
            if member.startswith("xl/worksheets/") and member.endswith(".xml"):
                with archive.open(member) as stream:
                    _check_extent(path, stream)


def _check_extent(path: Path, sheet: IO[bytes]) -> None:
    height = width = 0
    while part := sheet.read(2**22):
        declared = _DIMENSION.search(part)
        if declared and _column_number(declared[1]) * int(declared[2]) <= MOST_SHEET_CELLS:
            return
        # Formatting alone can stretch the declared range to the sheet's last row.
        if filled := _FILLED_CELL.findall(part):
            width = max(width, *map(_column_number, {letters for letters, _ in filled}))
            height = max(height, int(filled[-1][1]))
            check_shape(str(path), height, width, MOST_SHEET_CELLS)


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters[::-1]))
