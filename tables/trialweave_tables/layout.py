"""Finding a table in a grid that people laid out: below its titles, above its totals and notes."""

import math
import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import fold, fold_name, number_of, readings, text_of
from trialweave_tables.column import Column, Origin
from trialweave_tables.files import no_rows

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
    hits: int
    has_words: bool
    row: int


def is_filled(row: Row) -> bool:
    return any(map(text_of, row.cells))


def find_header(rows: Sequence[Row], expected: Collection[str]) -> Header:
    """Of filled rows, the one with most expected names, or else the first as full as the data."""
    wanted, first = set(map(fold_name, expected)), list(map(text_of, rows[0].cells))
    # No other row could do better, and folding them all takes longer than parsing a small file.
    if len(wanted) > 1 and all(first) and wanted <= set(map(fold_name, first)):
        return Header(len(wanted), has_words=True, row=0)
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
    return Header(hits[best], any(cell and not readings(cell) for cell in texts[best]), best)


def column_names(source: str, rows: Sequence[Row], header: Header) -> list[str]:
    if not header.has_words:
        raise InputError(f"{source} has no header. Put a row of column names above the data.")
    return list(map(text_of, rows[header.row].cells))


def names_an_id(name: str) -> bool:
    return bool(_ID.fullmatch(fold_name(name)))


def chosen(names: Sequence[str], only: Collection[str] | None) -> list[int]:
    """The positions of the columns to read."""
    if only is None:
        return list(range(len(names)))
    # The first column tells data from totals, and an id shows whether people have several rows.
    wanted = set(map(fold_name, [*only, next(filter(None, names), "")]))
    return [i for i, name in enumerate(names) if fold_name(name) in wanted or names_an_id(name)]


def n_named(names: Sequence[str]) -> int:
    """The fewest cells that a row may have."""
    return max(index for index, name in enumerate(names) if name) + 1


def data_rows(
    source: str, names: Sequence[str], rows: Iterable[Row], most_cells: int
) -> tuple[list[int], Row]:
    """The positions of the rows that are no filler or note, and the last of those rows."""
    named = n_named(names)
    header = list(map(fold, names[:named]))
    positions, ragged, closing = [], [], deque[Row](maxlen=CLOSING_ROWS)
    for position, cells, _ in filter(is_filled, rows):
        titles = zip(header, cells, strict=False)
        if len(cells) >= named and all(title == fold(text_of(cell)) for title, cell in titles):
            continue
        # One row with a spare separator may be a shifted row. Most rows with one are a habit.
        fits = named <= len(cells) <= most_cells and not any(map(text_of, cells[len(names) :]))
        positions.append(position)
        closing.append(Row(position, cells, not fits))
        ragged += [closing[-1]] * (not fits)
        if len(ragged) > CLOSING_ROWS:
            break
    if not closing:
        raise no_rows(source)
    n_notes = _count_notes(list(closing), len(list(filter(None, names))))
    if ragged and ragged[0].position <= closing[-1 - n_notes].position:
        count = len(ragged[0].cells)
        cure = (
            "Complete or delete the line; the file may have been cut short."
            if count < named
            else "Put quotation marks around cells that hold the separator, and name every column."
        )
        raise InputError(
            f"{source}, line {ragged[0].position}: the row has {count} cell{'s' * (count > 1)} "
            f"but the header has {named}. {cure}"
        )
    return positions[: len(positions) - n_notes], closing[-1 - n_notes]


def _count_notes(closing: Sequence[Row], width: int) -> int:
    """How many of the last rows are notes: too bare to be data, and worded or placed as a note."""
    start = len(closing)
    while start > 1 and _is_bare(closing[start - 1], width):
        start -= 1
    for index in range(start, len(closing)):
        apart = closing[index].position > closing[index - 1].position + 1
        if _is_note(closing[index], closing[:start], width, apart):
            return len(closing) - index
    return 0


def _is_bare(row: Row, width: int) -> bool:
    first, *rest = _filled(row).values()
    sparse = 2 * len(rest) + 2 <= width and (not rest or bool(_NOTE.match(first)))
    return (sparse or row.ragged) and not readings(first)


def _is_note(row: Row, above: Sequence[Row], width: int, apart: bool) -> bool:
    """A person with one filled cell looks like the people above, in a way that a note does not."""
    (place, text), *rest = _filled(row).items()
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


def _filled(row: Row) -> dict[int, str]:
    return {place: text for place, text in enumerate(map(text_of, row.cells)) if text}


def data_columns(origin: Origin, cells: Mapping[int, pd.Series], last: Row) -> dict[int, Column]:
    """The columns that have a name or a value, without a closing row of totals."""
    columns = {i: Column(origin.titles[i] or f"column {i + 1}", origin, cells[i]) for i in cells}
    if _ends_in_totals(origin, columns, last):
        origin = replace(origin, positions=origin.positions[:-1])
        columns = {
            i: Column(own.name, origin, own.cells.iloc[:-1].copy()) for i, own in columns.items()
        }
    return {
        i: c for i, c in columns.items() if origin.titles[i] or any(map(text_of, c.distinct()[1]))
    }


def _ends_in_totals(origin: Origin, columns: Mapping[int, Column], last: Row) -> bool:
    first, text = next(iter(_filled(last).items()))
    if len(origin.positions) < 3 or not _TOTAL.fullmatch(fold(text)):
        return False
    # A value that other rows share, such as a total knee replacement, is data.
    if first in columns and fold(text) in (
        fold(text_of(c)) for c in columns[first].cells.iloc[:-1]
    ):
        return False
    for column in columns.values():
        codes, found = column.distinct()
        numbers = np.nan_to_num([column.number(cell) for cell in found])[codes]
        if np.count_nonzero(numbers) > 2 and math.isclose(numbers[:-1].sum(), numbers[-1]):
            return True
    raise InputError(
        f"{origin.name}, {origin.unit} {last.position}: {text!r} looks like a row of totals. "
        "Delete it or, if it is data, move it above another row."
    )
