"""Excel and OpenDocument workbooks."""

import re
import zipfile
import zlib
from collections.abc import Collection
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables import layout
from trialweave_tables.cells import fold, shared_mark
from trialweave_tables.column import Column, Origin
from trialweave_tables.files import check_shape, no_rows, unreadable
from trialweave_tables.layout import Header, Row

WORKBOOKS = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})

MOST_UNPACKED_BYTES = 1_000_000_000
# A sheet is held as a full rectangle of objects, however few cells are filled.
MOST_SHEET_CELLS = 25_000_000
_DIMENSION = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*><[^/]')


class _Sheet(NamedTuple):
    name: str
    rows: list[Row]
    header: Header


def read_workbook(
    path: Path, expected: Collection[str], only: Collection[str] | None, sheet: str | None
) -> list[Column]:
    if not (sheets := _sheets(path, expected, sheet)):
        raise no_rows(str(path))
    best = max(sheets, key=lambda found: (found.header.hits, _n_numbers(found), len(found.rows)))
    rivals = [repr(found.name) for found in sheets if found.header.hits == best.header.hits > 0]
    if len(rivals) > 1:
        raise InputError(
            f"{path} has the expected columns on several sheets: {', '.join(rivals)}. "
            "Name one as `sheet`, or save it as a file of its own."
        )
    name = f"{path} (sheet {best.name!r})"
    names = layout.column_names(name, best.rows, best.header)
    below = best.rows[best.header.row + 1 :]
    positions, last = layout.data_rows(name, names, below, len(names))
    body = list(map({row.position: row.cells for row in below}.__getitem__, positions))
    mark = cache(lambda: shared_mark(zip(*body[:1000], strict=True)))
    cells = {
        index: pd.Series([row[index] for row in body], dtype=object)
        for index in layout.chosen(names, only)
    }
    origin = Origin(name, names, "row", np.array(positions), mark)
    return list(layout.data_columns(origin, cells, last).values())


def _n_numbers(sheet: _Sheet) -> int:
    return sum(isinstance(cell, float | int) for row in sheet.rows[:1000] for cell in row.cells)


def _sheets(path: Path, expected: Collection[str], wanted: str | None) -> list[_Sheet]:
    """The sheet that was asked for, or else all that are visible and hold something."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = []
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
                if rows := list(filter(layout.is_filled, starmap(Row, enumerate(_grid(sheet), 1)))):
                    sheets.append(_Sheet(name, rows, layout.find_header(rows, expected)))
    except (CalamineError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise unreadable(path, "workbook", error) from None
    # An empty form has the data's header, and a codebook may have more rows than the data.
    return [found for found in sheets if found.rows[found.header.row + 1 :]]


def _grid(sheet: Any) -> list[list[Any]]:
    """A sheet's cells. A cell merged downwards gives its value to each row that it spans."""
    grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return grid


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
