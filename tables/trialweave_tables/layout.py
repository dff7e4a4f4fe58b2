"""Finding a table in a grid that people laid out: below its titles, above its totals and notes."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import eq
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import fold, fold_name, number_of, readings, text_of
from trialweave_tables.column import Column, Origin
from trialweave_tables.files import no_rows
from trialweave_tables.table import Table

SEARCHED_ROWS = 60
CLOSING_ROWS = 30
SAMPLED_ROWS = 1000

_PERSON = "u?subj(ect)?|pat(ient)?|pt|participant|person|record"
_ID = re.compile(rf"id|pid(num)?|mrn|case ?(id|no)|({_PERSON}) ?(id|no|nr|num|number|code)?")
_NOTE = re.compile(r"[*†‡(`]|#\D|[^\W\d][\w ]*:( |$)")
_LEFT = re.compile(r"\b(withdr[ae]w|lost|dropped|died)")
_TOTAL = re.compile(r"((grand )?totals?|sum|overall|pooled)( ?\(.*\))?:?")


class Row(NamedTuple):
    position: int
    cells: Sequence[Any]
    ragged: bool = False  # whether it has too few or too many cells


class Header(NamedTuple):
    row: Row
    below: Sequence[Row]
    hits: int  # among the expected names

    @property
    def has_words(self) -> bool:
        return any(text and not readings(text) for text in map(text_of, self.row.cells))

    def names(self, source: str) -> list[str]:
        if not self.has_words:
            raise InputError(f"{source} has no header. Put a row of column names above the data.")
        return list(map(text_of, self.row.cells))


def find_header(rows: Sequence[Row], expected: Collection[str]) -> Header:
    """Of filled rows, the one with most expected names, or else the first as full as the data."""
    wanted, first = set(map(fold_name, expected)), list(map(text_of, rows[0].cells))
    # No other row could do better, and folding them all takes longer than parsing a small file.
    if len(wanted) > 1 and all(first) and wanted <= set(map(fold_name, first)):
        return Header(rows[0], rows[1:], len(wanted))
    texts = [list(map(text_of, row.cells)) for row in rows[:SEARCHED_ROWS]]
    filled = [len(row) - row.count("") for row in texts]
    typical = median_high(filled[len(texts) // 2 :])
    hits = [len(wanted.intersection(map(fold_name, row))) for row in texts]

    def merit(index: int) -> tuple[int, bool]:
        # Data can hold an expected name by chance, as an arm called "treatment" does.
        chance = hits[index] == 1 and any(map(readings, texts[index]))
        # R and pandas leave the first column, of row names, unnamed.
        return hits[index] - chance, filled[index] + (texts[index][0] == "") >= typical

    best = max(range(len(texts)), key=merit)
    return Header(rows[best], rows[best + 1 :], hits[best])


def names_an_id(name: str) -> bool:
    return bool(_ID.fullmatch(fold_name(name)))


def chosen(names: Sequence[str], only: Collection[str] | None) -> list[int]:
    """The positions of the columns to read."""
    # The first column tells data from totals, and an id shows whether people have several rows.
    wanted = set(map(fold_name, names if only is None else [*only, next(filter(None, names), "")]))
    return [i for i, name in enumerate(names) if fold_name(name) in wanted or names_an_id(name)]


def data_rows(
    source: str, names: Sequence[str], rows: Iterable[Row], most: int, closing: bool = True
) -> list[Row]:
    """Without repeated headers and, if they are `closing`, notes. Each may have `most` cells."""
    titles, kept = list(map(fold, names[: max(_filled(names)) + 1])), []
    for position, cells, _ in rows:
        if len(cells) < len(titles) or not all(map(eq, titles, map(fold, map(text_of, cells)))):
            fits = len(titles) <= len(cells) <= most and not _filled(cells[len(names) :])
            kept.append(Row(position, cells, not fits))
    if closing:
        kept[-CLOSING_ROWS:] = _above_notes(kept[-CLOSING_ROWS:], len(_filled(names)))
    if row := next((row for row in kept if row.ragged), None):
        cure = (
            "Complete or delete the line; the file may have been cut short."
            if (count := len(row.cells)) < len(titles)
            else "Put quotation marks around cells that hold the separator, and name every column."
        )
        raise InputError(
            f"{source}, line {row.position}: the row has {count} cell{'s' * (count > 1)} "
            f"but the header has {len(titles)}. {cure}"
        )
    if not kept:
        raise no_rows(source)
    return kept


def _above_notes(rows: list[Row], width: int) -> list[Row]:
    """Notes are too bare to be data, and worded or placed as a note."""
    start = len(rows)
    while start > 1 and is_bare(rows[start - 1], width):
        start -= 1
    for index, row in enumerate(rows[start:], start):
        if _is_note(row, rows[:start], width, row.position > rows[index - 1].position + 1):
            return rows[:index]
    return rows


def is_bare(row: Row, width: int) -> bool:
    first, *rest = _filled(row.cells).values()
    sparse = 2 * len(rest) + 2 <= width and (not rest or bool(_NOTE.match(first)))
    return (sparse or row.ragged) and not readings(first)


def _is_note(row: Row, above: Sequence[Row], width: int, apart: bool) -> bool:
    """A person with one filled cell looks like the people above, in a way that a note does not."""
    (place, text), *rest = _filled(row.cells).items()
    column = [text_of(cell) for each in above for cell in each.cells[place : place + 1]]
    marked = _NOTE.match(text) and not any(map(_NOTE.match, column))
    if _starts_with_a_new_id(text, column) or (_LEFT.search(fold(text)) and not marked):
        return False
    most_spaces = max((cell.count(" ") for cell in column), default=0)
    # A row that was cut short would have no more words than those above it.
    wordy = not rest and text.count(" ") > (min(most_spaces, 1) if row.ragged else most_spaces + 1)
    return bool(marked or wordy or (apart and 2 * len(rest) + 2 <= width and text not in column))


def _starts_with_a_new_id(text: str, column: Sequence[str]) -> bool:
    """As P10 (withdrew) does below P8 and P9. A footnote's number is lower than the ids."""
    shapes = {re.sub(r"\d+", r"\\d+", re.escape(cell)) for cell in column if re.search(r"\d", cell)}
    found = shapes and re.match(rf"\*?({'|'.join(sorted(shapes))})(?![\w/-])", text)
    if not found or len({*column, found[1]}) <= len(column):
        return False
    return not all(number_of(found[1], ".") < number_of(cell, ".") for cell in column)


def _filled(cells: Sequence[Any]) -> dict[int, str]:
    return {place: text for place, text in enumerate(map(text_of, cells)) if text}


def table_of(origin: Origin, cells: Mapping[int, pd.Series], last: Row) -> Table:
    """The columns that have a name or a value, without a closing row of totals."""
    columns = {i: Column(origin.titles[i] or f"column {i + 1}", origin, cells[i]) for i in cells}
    used = [c for i, c in columns.items() if origin.titles[i] or _filled(c.distinct()[1])]
    table, (first, text) = Table.of(used), next(iter(_filled(last.cells).items()))
    if len(table) < 3 or not _TOTAL.fullmatch(fold(text)):
        return table
    # A value that other rows share, such as a total knee replacement, is data.
    if first in cells and fold(text) in (fold(text_of(cell)) for cell in cells[first].iloc[:-1]):
        return table
    for column in used:
        codes, found = column.distinct()
        numbers = np.nan_to_num([column.number(cell) for cell in found])[codes]
        if np.count_nonzero(numbers) > 2 and math.isclose(numbers[:-1].sum(), numbers[-1]):
            return table.take(np.arange(len(table) - 1))
    raise InputError(
        f"{origin.name}, {origin.unit} {last.position}: {text!r} looks like a row of totals. "
        "Delete it or, if it is data, move it above another row."
    )
