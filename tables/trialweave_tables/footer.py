"""Finding where a table ends, above its totals and notes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import fold, readings, text_of
from trialweave_tables.column import Column, Origin
from trialweave_tables.storage import Cells

CLOSING_ROWS = 30

_NOTE = re.compile(r"[*†‡(`]|#\D|[^\W\d][\w ]*:( |$)")
_TOTAL = re.compile(r"((grand )?totals?|sum|overall|pooled)( ?\(.*\))?:?")


class Row(NamedTuple):
    position: int
    cells: Sequence[object]
    ragged: bool = False  # whether it has too few or too many cells


def count_notes(closing: Sequence[Row], width: int) -> int:
    """How many of the last rows are notes: too bare to be data, and worded or placed as a note."""
    start = len(closing)
    while start > 1 and _is_bare(closing[start - 1], width):
        start -= 1
    for index in range(start, len(closing)):
        if _is_note(closing[index], closing[:index], width):
            return len(closing) - index
    return 0


def _is_note(row: Row, above: Sequence[Row], width: int) -> bool:
    """A person with one filled cell looks like the people above, in a way that a note does not."""
    (place, text), n_filled = _first_cell(row), len(_filled(row))
    column = [text_of(cell) for each in above for cell in each.cells[place : place + 1]]
    most_spaces = max((cell.count(" ") for cell in column), default=0)
    marked = _NOTE.match(text) and not any(map(_NOTE.match, column))
    # A row that was cut short would have no more words than those above it.
    wordy = n_filled == 1 and text.count(" ") > (
        min(most_spaces, 1) if row.ragged else most_spaces + 1
    )
    apart = row.position > above[-1].position + 1 and 2 * n_filled <= width
    return bool(marked or wordy or (apart and text not in column))


def _filled(row: Row) -> list[str]:
    return list(filter(None, map(text_of, row.cells)))


def _first_cell(row: Row) -> tuple[int, str]:
    return next(found for found in enumerate(map(text_of, row.cells)) if found[1])


def _is_bare(row: Row, width: int) -> bool:
    first, *rest = _filled(row)
    sparse = 2 * len(rest) + 2 <= width and (not rest or bool(_NOTE.match(first)))
    return (sparse or row.ragged) and not readings(first)


def data_columns(origin: Origin, cells: Mapping[int, Cells], last: Row) -> list[Column]:
    """The columns that have a name or a value, without a closing row of totals."""
    rows = np.arange(len(origin.positions))
    if _ends_in_totals(origin, cells, last):
        origin = replace(origin, positions=origin.positions[:-1])
        rows = rows[:-1]
    return [
        Column(origin.titles[index] or f"column {index + 1}", origin, own)
        for index, own in cells.items()
        if origin.titles[index] or any(map(text_of, own.distinct(rows)[1]))
    ]


def _ends_in_totals(origin: Origin, cells: Mapping[int, Cells], last: Row) -> bool:
    first, text = _first_cell(last)
    rows = np.arange(len(origin.positions))
    if len(rows) < 3 or not _TOTAL.fullmatch(fold(text)):
        return False
    # A value that other rows share, such as a total knee replacement, is data.
    if first in cells and fold(text) in map(
        fold, map(text_of, cells[first].distinct(rows[:-1])[1])
    ):
        return False
    for own in cells.values():
        column = Column("", origin, own)
        codes, found = column.distinct(rows)
        numbers = np.nan_to_num([column.number(cell) for cell in found])[codes]
        if np.count_nonzero(numbers) > 2 and math.isclose(numbers[:-1].sum(), numbers[-1]):
            return True
    raise InputError(
        f"{origin.name}, {origin.unit} {last.position}: {text!r} looks like a row of totals. "
        "Delete it or, if it is data, move it above another row."
    )
