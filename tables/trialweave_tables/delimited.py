"""CSV and its relatives: the separator, quotation marks, and rows of the wrong length."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from trialweave_protocol.errors import InputError
from trialweave_tables.blocks import Line, distinct_cells, pack, plain_numbers
from trialweave_tables.cells import fold, shared_mark
from trialweave_tables.column import Column, Origin
from trialweave_tables.files import MOST_CELL_CHARACTERS, check_shape, encoding_of, not_text
from trialweave_tables.header import (
    SEARCHED_ROWS,
    Header,
    column_names,
    data_columns,
    find_header,
    no_rows,
)

MOST_LINE_CHARACTERS = 5_000_000
# In order of preference: commas are the likeliest to occur inside cells.
_SEPARATORS = "\t;|,"
_DECLARATION = re.compile(r'"?sep=([^"])"?[\t;,| ]*', re.IGNORECASE)
_CONTENT = re.compile(r"[^\0\s\u200b\u200e\u200f\u2060\ufeff]")


def read_delimited(path: Path, expected: Collection[str]) -> list[Column]:
    name = str(path)
    lines = _lines(path)
    head = list(islice(lines, 4 * SEARCHED_ROWS))
    if head and (declared := _DECLARATION.fullmatch(head[0][1].rstrip("\n"))):
        separators, head = [declared[1]], head[1:]
    else:
        text = "".join(line for _, line in head)
        separators = [separator for separator in _SEPARATORS if separator in text]
        # A lone column can hold decimal commas, so having no separator is a candidate too.
        separators = ["\0", *separators] if "," in text or not separators else separators
    layouts = [_layout(name, head, separator, expected) for separator in separators]
    _, separator, header, sample = max(layouts, key=lambda layout: layout[0])

    names = column_names(name, sample[header.row], header)
    check_shape(name, 1, len(names))
    body = sample[header.row + 1 :]
    usual = Counter(map(len, body)).most_common(1)[0][0] if body else len(names)
    records = islice(_records(name, chain(head, lines), separator), header.row + 1, None)
    blocks = list(pack(name, _data(name, records, names, usual)))
    if not blocks:
        raise no_rows(name)

    @cache
    def mark() -> str | None:
        rows = (block.row(index) for block in blocks for index in range(len(block.lines)))
        return shared_mark(zip(*islice(rows, 1000), strict=True))

    positions = np.concatenate([block.lines for block in blocks])
    # Semicolons are the habit of countries where 1.234 is a thousand and more.
    origin = Origin(name, "line", positions, mark, None if separator == ";" else ".")
    columns = [
        Column(
            title,
            origin,
            partial(distinct_cells, blocks, index),
            plain_numbers=partial(plain_numbers, blocks, index),
        )
        for index, title in enumerate(names)
    ]
    return data_columns(columns, blocks[-1].row(len(blocks[-1].lines) - 1))


def _lines(path: Path) -> Iterator[Line]:
    with path.open(encoding=encoding_of(path, path.read_bytes())) as stream:
        try:
            lines = iter(partial(stream.readline, MOST_LINE_CHARACTERS), "")
            for number, line in enumerate(lines, start=1):
                if "\0" in line:
                    raise not_text(path)
                if len(line) == MOST_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number}: the line is over the limit of "
                        f"{MOST_LINE_CHARACTERS:,} characters. Is this a table?"
                    )
                # Joined exports carry a byte-order mark each, and DOS ends a file with Ctrl-Z.
                yield number, line.strip("\ufeff\x1a")
        except UnicodeError:
            raise not_text(path) from None


def _records(name: str, lines: Iterator[Line], separator: str) -> Iterator[Line]:
    """The records that are not empty, with NUL between cells, and the line where each starts."""
    for number, line in lines:
        if '"' in line:
            record = "\0".join(_unquote(name, number, line, lines, separator))
        else:
            record = line.rstrip("\n").replace(separator, "\0")
        if _CONTENT.search(record):
            yield number, record


def _unquote(name: str, number: int, line: str, rest: Iterator[Line], separator: str) -> list[str]:
    used = [line]

    def continued() -> Iterator[str]:
        yield line
        for _, more in rest:
            used.append(more)
            yield more
        raise csv.Error

    reader = partial(csv.reader, delimiter=separator, skipinitialspace=separator != " ")
    try:
        cells = next(reader(continued()))
        # Two stray quotation marks would otherwise swallow the rows between them.
        return next(reader(used, strict=True)) if len(used) > 1 else cells
    except csv.Error:
        raise InputError(
            f"{name}, line {number}: a quotation mark is never closed, or a cell is over the limit "
            f"of {MOST_CELL_CHARACTERS:,} characters. Correct the line, or export the file again."
        ) from None


def _layout(
    name: str, head: list[Line], separator: str, expected: Collection[str]
) -> tuple[tuple[int, ...], str, Header, list[list[str]]]:
    """How well a separator fits the top of the file, and the header and rows that it gives."""
    rows: list[list[str]] = []
    try:
        for _, record in islice(_records(name, iter(head), separator), SEARCHED_ROWS):
            rows.append(record.split("\0"))
            check_shape(name, 1, len(rows[-1]))
    except InputError:
        # The head may end inside a quoted cell. A real fault is met again in the full reading.
        if not rows:
            raise
    if not rows:
        raise no_rows(name)
    header = find_header(rows, expected)
    width = len(rows[header.row])
    agreeing = sum(abs(len(row) - width) <= 1 < len(row) for row in rows[header.row :])
    return (header.hits, header.has_words, agreeing * (width > 1)), separator, header, rows


def _data(name: str, records: Iterable[Line], names: list[str], usual: int) -> Iterator[Line]:
    """The records that hold data, each with one cell for each name."""
    width = len(names)
    named = max(index for index, title in enumerate(names) if title) + 1
    folded = [fold(title) for title in names[:named]]
    for number, record in records:
        first = record[: record.find("\0")] if "\0" in record else record
        if fold(first) == folded[0] and list(map(fold, record.split("\0")[:named])) == folded:
            continue
        count = record.count("\0") + 1
        if count != width:
            cells = record.split("\0")
            # One row with a spare separator may be a shifted row. Most rows with one are a habit.
            if count < named or count > max(width, usual) or any(map(fold, cells[width:])):
                cure = (
                    "Complete or delete the line; the file may have been cut short."
                    if count < named
                    else "Put quotation marks around cells that hold the separator."
                )
                raise InputError(
                    f"{name}, line {number}: the row has {count} cell{'s' * (count > 1)} "
                    f"but the header has {named}. {cure}"
                )
            record = "\0".join([*cells, *[""] * (width - count)][:width])
        yield number, record
