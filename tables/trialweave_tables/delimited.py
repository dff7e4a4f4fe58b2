"""CSV and its relatives: the separator, the header, and the columns below it."""

import re
from collections.abc import Collection
from functools import cache, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from trialweave_protocol.errors import InputError
from trialweave_tables.body import Body
from trialweave_tables.cells import shared_mark
from trialweave_tables.column import Column, Origin
from trialweave_tables.files import check_shape, encoding_of, not_text
from trialweave_tables.footer import data_columns
from trialweave_tables.header import (
    SEARCHED_ROWS,
    Header,
    chosen,
    column_names,
    find_header,
    no_rows,
)
from trialweave_tables.lines import Block, Lines, records

# In order of preference: commas are the likeliest to occur inside cells.
_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\x1f"
_DECLARATION = re.compile(r'"?sep=([\t !#-~])"?[\t;,| ]*$', re.IGNORECASE | re.MULTILINE)
_SAMPLED_ROWS = 1000


class _Layout(NamedTuple):
    merit: tuple[int, ...]
    separator: str
    header: Header
    rows: list[tuple[int, list[str]]]


def read_delimited(
    path: Path, expected: Collection[str], only: Collection[str] | None
) -> list[Column]:
    name = str(path)
    encoding, n_lines = _survey(path)
    try:
        with path.open(encoding=encoding) as stream:
            lines = Lines(path, stream)
            top = lines.block() or Block(1, 1, "")
            _, separator, header, rows = _layout(name, top, expected)
            number, titles = rows[header.row]
            names = column_names(name, titles, header)
            check_shape(name, n_lines - number, len(names))
            usual = mode([len(row) for _, row in rows[header.row + 1 :]] or [len(names)])
            body = Body(name, names, usual, chosen(names, only), separator)
            first = _after(top, number + "".join(titles).count("\n"))
            for block in chain([first], iter(lines.block, None)):
                body.add(block, lines)
    except UnicodeError:
        raise not_text(path) from None
    positions, cells, last = body.finish()
    mark = cache(partial(_mark_of_file, name, first, separator))
    # Semicolons are the habit of countries where 1.234 is a thousand and more.
    origin = Origin(name, names, "line", positions, mark, None if separator == ";" else ".")
    return data_columns(origin, cells, last)


def _survey(path: Path) -> tuple[str, int]:
    """The file's encoding, and its number of lines."""
    content = path.read_bytes()
    return encoding_of(path, content), content.count(b"\n" if b"\n" in content else b"\r")


def _after(block: Block, number: int) -> Block:
    """What follows a line."""
    passed = number + 1 - block.start
    rest = block.text.split("\n", passed)[passed:]
    return Block(number + 1, block.n_lines - passed, "".join(rest))


def _sample(name: str, block: Block, separator: str, most: int) -> list[tuple[int, list[str]]]:
    rows = []
    lines = enumerate(block.text.split("\n", 20 * most)[: 20 * most], block.start)
    try:
        for row in islice(records(name, lines, separator), most):
            check_shape(name, 1, len(row[1]))
            rows.append(row)
    except InputError:
        # The block may end inside a quoted cell. A real fault is met again in the full reading.
        if not rows:
            raise
    return rows


def _layout(name: str, top: Block, expected: Collection[str]) -> _Layout:
    if declared := _DECLARATION.match(top.text):
        separators, top = [declared[1]], _after(top, 1)
    else:
        separators = [separator for separator in _SEPARATORS if separator in top.text]
        # A lone column can hold decimal commas, so having no separator is a candidate too.
        if "," in separators or not separators:
            separators.insert(0, _NO_SEPARATOR)
    layouts = (_fit(name, top, separator, expected) for separator in separators)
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
