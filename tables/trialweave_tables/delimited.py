"""CSV and its relatives: the separator, the header, and the columns below it."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Integers
from trialweave_tables import files, layout
from trialweave_tables.cells import INVISIBLE, fold, fold_name, readings, shared_mark
from trialweave_tables.column import Column, Origin
from trialweave_tables.files import check_shape, no_rows
from trialweave_tables.layout import CLOSING_ROWS, SAMPLED_ROWS, SEARCHED_ROWS, Row
from trialweave_tables.lines import END, Block, Kind, TextFile
from trialweave_tables.stored import stamps
from trialweave_tables.summaries import MOST_LEVELS

# In order of preference: commas are the likeliest to occur inside cells.
_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\x1f"
_DECLARATION = re.compile(rb'"?sep=([\t !#-~])"?[\t;,| ]*\n', re.IGNORECASE)
_PLAIN_OR_BLANK = re.compile(r"-?\d*[.,]?\d*([eE][+-]?\d+)?|NA")
_SAMPLED_BLOCKS = 16
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + INVISIBLE


class _Body(NamedTuple):
    separator: str
    mark: str
    names: list[str]
    width: int  # of most rows
    start: int


def read_delimited(
    path: Path,
    expected: Collection[str],
    only: Collection[str] | None,
    numbers: Collection[str],
    undecided: Collection[str],
    encoding: str | None,
) -> list[Column]:
    stamp, file = stamps([path]), TextFile(path, encoding)
    top = list(islice(blocks := file.blocks(), _SAMPLED_BLOCKS))
    separator, sample = _separator(file, top, expected)
    header = layout.find_header(sample, expected)
    names = layout.column_names(str(path), sample, header)
    if not (rows := [row.cells for row in sample[header.row + 1 :]]):
        # Any fault that cut the sample short is met again.
        deque(file.rows(file.blocks(), separator), 0)
        raise no_rows(str(path))
    if separator != "," and _has_row_names(names, rows):
        names.insert(0, "")
    start = sample[header.row + 1].position
    # Lines are counted beforehand only where the top suggests that a limit is near.
    n_lines = path.stat().st_size * top[-1].stop // sum(len(each.content) for each in top)
    if 2 * n_lines > min(files.MOST_ROWS, files.MOST_CELLS // len(names)):
        check_shape(str(path), max(block.stop for block in file.blocks()) - start, len(names))

    @cache
    def mark() -> str | None:
        more = _sample(file, (block.since(start) for block in top), separator, SAMPLED_ROWS)
        return shared_mark(zip_longest(*(row.cells for row in more)))

    # Semicolons are the habit of countries where the comma is the decimal mark.
    settled = assumed = "," if separator == ";" else "."
    kinds: dict[int, Kind] = dict.fromkeys(layout.chosen(names, only), "text")
    wanted, perhaps = set(map(fold_name, numbers)), set(map(fold_name, undecided))
    if n_lines > SAMPLED_ROWS:
        # A large file's numbers take less time to parse than to keep as text.
        tops = list(zip_longest(*rows, fillvalue=""))
        for index in kinds.keys() & range(len(tops)):
            name = fold_name(names[index])
            # The first column and the ids are always compared by their spelling.
            is_id = not any(names[:index]) or layout.names_an_id(name)
            if name in wanted or (name in perhaps and not is_id and _is_measured(tops[index])):
                kinds[index] = "numbers"
            elif not any(map(readings, set(tops[index][:5]))) and all(tops[index]):
                kinds[index] = "words"
        if own := [tops[index] for index in kinds if kinds[index] == "numbers"]:
            settled = shared_mark(own) or mark() or assumed
    width = max(mode(map(len, rows)), layout.n_named(names))
    body = _Body(separator, settled, names, width, start)
    kinds = {index: kind for index, kind in kinds.items() if index < width}
    positions, cells, last = _read(file, chain(top, blocks), body, kinds)
    guessed = not encoding and file.encoding == "cp1252"
    origin = Origin(str(path), names, "line", positions, mark, assumed, guessed)

    def spelt(column: Column, index: int) -> Column:
        with files.opening(path, files.MOST_BYTES):
            text = _read(file, file.blocks(), body, {index: "text"})[1][index]
            if stamps([path]) != stamp:
                raise InputError(f"{path} has changed since it was read. Run the analysis again.")
        return replace(column, cells=text.iloc[: len(column.cells)])

    columns = layout.data_columns(origin, cells, last)
    for index, column in columns.items():
        if column.cells.dtype.kind in "if" and fold_name(column.name) not in wanted:
            columns[index] = replace(column, read_text=cache(partial(spelt, column, index)))
    return list(columns.values())


def _is_measured(cells: Sequence[str]) -> bool:
    return len(set(cells)) > MOST_LEVELS and all(map(_PLAIN_OR_BLANK.fullmatch, cells))


def _has_row_names(names: list[str], rows: Sequence[Sequence[str]]) -> bool:
    """R's write.table numbers the rows in a column for which the header has no cell."""
    numbered = (len(row) == len(names) + 1 and row[0] == str(n) for n, row in enumerate(rows, 1))
    return len(rows) > 1 and all(numbered) and any(row[-1].strip() for row in rows)


def _sample(file: TextFile, top: Iterable[Block], separator: str, most: int) -> list[Row]:
    rows = []
    try:
        for row in islice(filter(layout.is_filled, file.rows(top, separator)), most):
            check_shape(str(file.path), 1, len(row.cells))
            rows.append(row)
    except InputError:
        # The sample may end inside a quoted cell. A real fault is met again in the full reading.
        if not rows:
            raise
    if not rows:
        raise no_rows(str(file.path))
    return rows


def _separator(
    file: TextFile, top: list[Block], expected: Collection[str]
) -> tuple[str, list[Row]]:
    """The one that best fits the top of the file, and the rows that it gives."""
    separators = [each for each in _SEPARATORS if any(each.encode() in b.content for b in top)]
    if declared := _DECLARATION.match(top[0].content):
        separators, top = [declared[1].decode()], [block.since(2) for block in top]
    elif "," in separators or not separators:
        # A lone column can hold decimal commas, so having no separator is a candidate too.
        separators.append(_NO_SEPARATOR)
    fits, faults = [], []
    for separator in separators:
        try:
            rows = _sample(file, top, separator, SEARCHED_ROWS + 1)
        except InputError as fault:
            # Under the wrong separator, a quoted cell of two lines seems to be left open.
            faults.append(fault)
            continue
        hits, has_words, header = layout.find_header(rows, expected)
        if hits > 1 and hits == len(expected):
            return separator, rows
        width, *others = (len(row.cells) for row in rows[header:])
        agreeing = sum(abs(other - width) <= 1 < other for other in [width, *others])
        fits.append(((hits, has_words, agreeing * (width > 1), width == 1), separator, rows))
    if faults and all(separator == _NO_SEPARATOR for _, separator, _ in fits):
        raise faults[0]
    return max(fits, key=lambda fit: fit[0])[1:]


def _read(
    file: TextFile, blocks: Iterable[Block], body: _Body, kinds: dict[int, Kind]
) -> tuple[Integers, dict[int, pd.Series], Row]:
    """Each row's line, the columns at these positions, and the last row that is no note."""
    separator, mark, names, width, start = body
    latest, lines, spaced = deque[Block](maxlen=2), list[int](), file.spaced

    def below_header() -> Iterator[Block]:
        for block in blocks:
            check_shape(str(file.path), block.stop - start, len(names))
            latest.append(block)
            if block.stop > start:
                yield block.since(start)

    def rows_from(line: int) -> Iterator[Row]:
        rest = latest if latest[0].start <= line else file.blocks()
        for row in file.rows((block.since(line) for block in rest), separator):
            lines.append(row.position)
            yield row

    spare: dict[int, Kind] = dict.fromkeys(range(min(len(names), width), width + 1), "words")
    try:
        frame = file.columns(below_header(), separator, kinds | spare, mark)
    except pd.errors.ParserError:
        deque(file.rows(file.blocks(), separator), 0)
        if spaced == file.spaced:
            raise files.not_text(file.path) from None
        return _read(file, file.blocks(), body, kinds)
    wrong = [index for index, kind in kinds.items() if not _is_of(frame[index], kind)]
    if wrong or spaced != file.spaced:
        return _read(file, file.blocks(), body, kinds | dict.fromkeys(wrong, "text"))
    # Only the rows from the first odd one on need a closer look, with a few above it.
    first_odd = _first_odd(frame, body, kinds) if start + len(frame) == latest[-1].stop else 0
    since = start + max(first_odd - CLOSING_ROWS, 0)
    kept, last = layout.data_rows(str(file.path), names, rows_from(since), max(width, len(names)))
    positions = np.append(np.arange(start, since), lines)
    rows = np.append(np.ones(since - start, dtype=bool), np.isin(lines, kept))
    cells = {index: frame[index] if rows.all() else frame[index][rows] for index in kinds}
    for index in kinds:
        if first_odd < len(frame) and kinds[index] != "numbers":
            cells[index] = cells[index].str.replace(separator + END, "").str.replace(END, "")
    return positions[rows], cells, last


def _is_of(cells: pd.Series, kind: Kind) -> bool:
    if kind == "numbers":
        return cells.dtype.kind in "if"
    return kind == "text" or is_string_dtype(cells)


def _first_odd(frame: pd.DataFrame, body: _Body, kinds: dict[int, Kind]) -> int:
    """The first record that may be of another length, blank or a header."""
    odd, filler = frame[body.width] != END, np.arange(len(frame))
    for index in range(len(body.names), body.width):
        odd |= frame[index] != ""
    for index in sorted(kinds, key=lambda index: kinds[index] != "numbers"):
        cells = frame[index].take(filler)
        if kinds[index] != "numbers":
            texts = cells.str.strip(_BLANKS).str.lower()
            cells = cells.mask(texts.isin(["", END, fold(body.names[index])]))
        if not len(filler := filler[cells.isna()]):
            break
    return min([len(frame), *filler[:1], *np.flatnonzero(odd.fillna(True))[:1]])
