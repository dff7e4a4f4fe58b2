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
    count = 0
    for index in range(len(closing) - 1, 0, -1):
        row = closing[index]
        texts = list(filter(None, map(text_of, row.cells)))
        marked, lone = bool(_NOTE.match(texts[0])), len(texts) == 1 < width
        if readings(texts[0]) or not (lone or row.ragged or (marked and 2 * len(texts) <= width)):
            break
        apart = row.position > closing[index - 1].position + 1
        if marked or (lone and texts[0].count(" ") > 1) or (apart and 2 * len(texts) <= width):
            count = len(closing) - index
    return count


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
    first, text = next(found for found in enumerate(map(text_of, last.cells)) if found[1])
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
