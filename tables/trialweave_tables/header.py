"""Finding a table in a grid that people laid out, between its titles and its totals."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import median_high
from typing import NamedTuple

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import fold, readings, text_of, tidy
from trialweave_tables.column import Column

SEARCHED_ROWS = 60
_TOTALS = frozenset({"total", "totals", "grand total", "sum", "overall", "pooled"})


class Header(NamedTuple):
    row: int
    hits: int
    has_words: bool


def find_header(rows: Sequence[Sequence[str]], expected: Collection[str]) -> Header:
    """The row with most expected names, or else the first that is as full as the data.

    No row may be empty.
    """
    wanted = {fold(name) for name in expected}
    folded = [list(map(fold, row)) for row in rows]
    filled = [len(row) - row.count("") for row in folded]
    typical = median_high(filled[len(rows) // 2 :])
    hits = [len(wanted.intersection(row)) for row in folded]

    def merit(index: int) -> tuple[int, bool]:
        row = folded[index]
        # Data can hold an expected name by chance, as an arm called "treatment" does.
        chance = hits[index] == 1 and any(map(readings, row))
        # R and pandas leave the first column, of row names, unnamed.
        full = filled[index] + (row[0] == "") >= typical
        return hits[index] - chance, full

    best = max(range(len(rows)), key=merit)
    return Header(best, hits[best], any(cell and not readings(cell) for cell in folded[best]))


def column_names(source: str, cells: Sequence[str], header: Header) -> list[str]:
    if not header.has_words:
        raise InputError(f"{source} has no header. Put a row of column names above the data.")
    return [tidy(cell) for cell in cells]


def data_columns(columns: Sequence[Column], last_row: Sequence[object]) -> list[Column]:
    """The columns that have a name or a value. A closing row of totals is refused."""
    texts = zip(columns, map(text_of, last_row), strict=True)
    first, text = next((column, text) for column, text in texts if text)
    # A value that other rows share, such as a total knee replacement, is data.
    is_total = fold(text).rstrip(":") in _TOTALS and len(first.codes) > 2
    if is_total and first.codes[-1] not in first.codes[:-1]:
        origin = first.origin
        raise InputError(
            f"{origin.name}, {origin.unit} {origin.positions[-1]}: {text!r} looks like a row of "
            "totals. Delete it or, if it is data, move it above another row."
        )
    return [
        column if column.name else replace(column, name=f"column {number}")
        for number, column in enumerate(columns, start=1)
        if column.name or any(map(text_of, column.cells))
    ]


def no_rows(source: str) -> InputError:
    return InputError(f"{source} is empty: it needs a row of column names and rows of data.")
