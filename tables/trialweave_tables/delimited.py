"""CSV and its relatives: the separator, the header, and the columns below it."""

import re
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from trialweave_protocol.errors import InputError
from trialweave_tables.body import Body, NotPlain, plain_or_blank
from trialweave_tables.cells import fold_name, shared_mark
from trialweave_tables.column import Column, Origin
from trialweave_tables.files import check_shape, not_text
from trialweave_tables.footer import data_columns
from trialweave_tables.header import (
    SEARCHED_ROWS,
    Header,
    chosen,
    column_names,
    find_header,
    no_rows,
)
from trialweave_tables.lines import Block, blocks_of, records, survey

# In order of preference: commas are the likeliest to occur inside cells.
_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\x1f"
_DECLARATION = re.compile(rb'"?sep=([\t !#-~])"?[\t;,| ]*$', re.IGNORECASE | re.MULTILINE)
_SAMPLED_ROWS = 1000


class _Layout(NamedTuple):
    merit: tuple[int, ...]
    separator: str
    header: Header
    rows: list[tuple[int, list[str]]]


def read_delimited(
    path: Path, expected: Collection[str], only: Collection[str] | None, numbers: Collection[str]
) -> list[Column]:
    encoding, n_lines = survey(path)
    try:
        with closing(blocks_of(path, encoding)) as blocks:
            return _read(str(path), blocks, n_lines, expected, only, numbers)
    except UnicodeError:
        raise not_text(path) from None
    except NotPlain:
        return read_delimited(path, expected, only, ())


def _read(
    name: str,
    blocks: Iterator[Block],
    n_lines: int,
    expected: Collection[str],
    only: Collection[str] | None,
    numbers: Collection[str],
) -> list[Column]:
    top = next(blocks, Block(1, 0, b""))
    _, separator, header, sample = _layout(name, top, expected)
    number, titles = sample[header.row]
    names, rows = column_names(name, titles, header), [row for _, row in sample[header.row + 1 :]]
    if separator != "," and _has_row_names(names, rows):
        names.insert(0, "")
    check_shape(name, n_lines - number, len(names))
    first = top.after(number + "".join(titles).count("\n"))
    mark = cache(partial(_mark_of_file, name, first, separator))
    # Semicolons are the habit of countries where the comma is the decimal mark.
    assumed = "," if separator == ";" else "."

    body = Body(name, names, mode(map(len, rows or [names])), chosen(names, only), separator)
    if numbers and n_lines > top.n_lines and (settled := mark() or assumed):
        columns = enumerate(
            zip(names, *(row for row in rows if len(row) >= len(names)), strict=False)
        )
        wanted = set(map(fold_name, numbers))
        plain = [
            index
            for index, (title, *texts) in columns
            if fold_name(title) in wanted and plain_or_blank(texts, settled) is not None
        ]
        body.keep_as_numbers(plain, settled)
    body.read(chain([first], blocks))
    positions, cells, last = body.finish()
    return data_columns(Origin(name, names, "line", positions, mark, assumed), cells, last)


def _has_row_names(names: list[str], rows: list[list[str]]) -> bool:
    """R's write.table numbers the rows in a column for which the header has no cell."""
    numbered = (len(row) == len(names) + 1 and row[0] == str(n) for n, row in enumerate(rows, 1))
    return len(rows) > 1 and all(numbered) and any(row[-1].strip() for row in rows)


def _sample(name: str, block: Block, separator: str, most: int) -> list[tuple[int, list[str]]]:
    rows = []
    try:
        for row in islice(records(name, block.lines(20 * most), separator), most):
            check_shape(name, 1, len(row[1]))
            rows.append(row)
    except InputError:
        # The block may end inside a quoted cell. A real fault is met again in the full reading.
        if not rows:
            raise
    return rows


def _layout(name: str, top: Block, expected: Collection[str]) -> _Layout:
    if declared := _DECLARATION.match(top.content):
        separators, top = [declared[1].decode()], top.after(1)
    else:
        separators = [separator for separator in _SEPARATORS if separator.encode() in top.content]
        # A lone column can hold decimal commas, so having no separator is a candidate too.
        if "," in separators or not separators:
            separators.insert(0, _NO_SEPARATOR)
    layouts, faults = [], []
    for separator in separators:
        try:
            layouts.append(_fit(name, top, separator, expected))
        except InputError as fault:
            # Under the wrong separator, a quoted cell of two lines seems to be left open.
            faults.append(fault)
    if not layouts or (faults and layouts[-1].separator == _NO_SEPARATOR):
        raise faults[-1]
    return max(layouts, key=lambda layout: layout.merit)


def _fit(name: str, top: Block, separator: str, expected: Collection[str]) -> _Layout:
    """How well a separator fits the top of the file, and the header and rows that it gives."""
    if not (sample := _sample(name, top, separator, SEARCHED_ROWS)):
        raise no_rows(name)
    rows = [row for _, row in sample]
    header = find_header(rows, expected)
    width = len(rows[header.row])
    agreeing = sum(abs(len(row) - width) <= 1 < len(row) for row in rows[header.row :])
    merit = header.hits, header.has_words, agreeing * (width > 1)
    return _Layout(merit, separator, header, sample)


def _mark_of_file(name: str, first: Block, separator: str) -> str | None:
    rows = [row for _, row in _sample(name, first, separator, _SAMPLED_ROWS)]
    return shared_mark(zip_longest(*rows))
