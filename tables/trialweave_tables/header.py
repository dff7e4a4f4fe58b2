"""Finding a table's header in a grid that people laid out, below its titles."""

import re
from collections.abc import Collection, Sequence
from statistics import median_high
from typing import NamedTuple

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import fold, fold_name, readings, tidy

SEARCHED_ROWS = 60
_ID = re.compile(
    r"id|u?subjid|(patient|pat|pt|subject|participant|person|record)[ _.]?(id|no|number)"
)


class Header(NamedTuple):
    row: int
    hits: int
    has_words: bool


def find_header(rows: Sequence[Sequence[str]], expected: Collection[str]) -> Header:
    """The row with most expected names, or else the first that is as full as the data.

    No row may be empty.
    """
    wanted = set(map(fold_name, expected))
    # No other row could do better, and folding them all takes longer than parsing a small file.
    if len(wanted) > 1 and all(rows[0]) and wanted <= set(map(fold_name, rows[0])):
        return Header(0, len(wanted), has_words=True)
    folded = [list(map(fold, row)) for row in rows]
    filled = [len(row) - row.count("") for row in folded]
    typical = median_high(filled[len(rows) // 2 :])
    hits = [len(wanted.intersection(map(fold_name, row))) for row in folded]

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


def names_an_id(name: str) -> bool:
    return bool(_ID.fullmatch(fold(name)))


def chosen(names: Sequence[str], only: Collection[str] | None) -> list[int]:
    """The positions of the columns to read."""
    if only is None:
        return list(range(len(names)))
    # The first column tells data from totals, and an id shows whether people have several rows.
    extras = [next(filter(None, names), ""), next(filter(names_an_id, names), "")]
    wanted = set(map(fold_name, [*only, *extras]))
    return [index for index, name in enumerate(names) if name and fold_name(name) in wanted]


def no_rows(source: str) -> InputError:
    return InputError(f"{source} is empty: it needs a row of column names and rows of data.")
