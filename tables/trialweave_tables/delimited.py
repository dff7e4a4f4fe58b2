"""CSV and its relatives: the separator, the header, and the columns below it."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice, zip_longest
from statistics import mode

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialweave_protocol.errors import InputError
from trialweave_tables import layout
from trialweave_tables.cells import fold_name, shared_mark
from trialweave_tables.column import Origin
from trialweave_tables.files import Source, check_shape, no_rows
from trialweave_tables.layout import CLOSING_ROWS, SAMPLED_ROWS, SEARCHED_ROWS, Header, Row
from trialweave_tables.lines import Parser, Record, TextFile
from trialweave_tables.table import Table

# In order of preference: commas are the likeliest to occur inside cells.
_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\x1f"
_DECLARATION = re.compile(r'"?sep=([\t !#-~])"?[\t;,| ]*', re.IGNORECASE)
_PLAIN_CELLS = re.compile(r"(?:(?:NA|-?\d*+[.,]?\d*+(?:[eE][+-]?\d+)?)\n)*+")
_NO_CODE = re.compile(r"[.,]\d{7}")
_BATCH_CELLS = 100_000

_Body = tuple[pa.Table, pd.Index, Row]  # the columns that are read, each row's line, the last row


def read_delimited(source: Source) -> Table:
    name, file = str(source.path), TextFile(source.path, source.encoding)
    parser, header = _separator(file, source.expected)
    names, top = header.names(name), [row.cells for row in header.below]
    above = header.row.position + "".join(header.row.cells).count("\n")
    check_shape(name, file.n_lines - above, len(names))
    if parser.separator != "," and _has_row_names(names, top):
        names.insert(0, "")

    @cache
    def mark() -> str | None:
        sample = _sample(parser, file.lines(above), SAMPLED_ROWS)
        return shared_mark(zip_longest(*(row.cells for row in sample)))

    # Semicolons are the habit of countries where the comma is the decimal mark.
    assumed = "," if parser.separator == ";" else "."
    # One row with a spare separator may be a shifted row. Most rows with one are a habit.
    reading = partial(_body, names, above, max(len(names), mode(map(len, top or [names]))))
    texts, body = dict.fromkeys(layout.chosen(names, source.only), "string"), None
    if file.n_lines > SAMPLED_ROWS and (numbers := _numbers(source, names, top)):
        marked = parser._replace(mark=shared_mark(numbers.values()) or mark() or assumed)
        # A cell further down may need a closer look, and so its text.
        with suppress(pa.ArrowInvalid):
            body = reading(marked, texts | dict.fromkeys(numbers, "f8"))
    table, lines, last = body or reading(parser, texts)
    cells = {index: pd.Series(pd.arrays.ArrowExtensionArray(table[str(index)])) for index in texts}
    guessed = not source.encoding and file.encoding == "cp1252"
    return layout.table_of(Origin(name, names, "line", lines, mark, assumed, guessed), cells, last)


def _separator(file: TextFile, expected: Collection[str]) -> tuple[Parser, Header]:
    """The one that best fits the top of the file, and the header that it gives."""
    top = list(islice((text for _, text in file.lines() if text.strip()), SEARCHED_ROWS + 1))
    separators = [each for each in _SEPARATORS if any(each in line for line in top)]
    if declared := _DECLARATION.fullmatch("".join(top[:1])):
        separators = [declared[1]]
    elif "," in separators or not separators:
        # A lone column can hold decimal commas, so having no separator is a candidate too.
        separators.append(_NO_SEPARATOR)
    fits = []
    for parser in (Parser(file, separator) for separator in separators):
        if rows := _sample(parser, file.lines(bool(declared)), SEARCHED_ROWS + 1):
            header = layout.find_header(rows, expected)
            if 1 < header.hits == len(expected):
                return parser, header
            widths = [len(row.cells) for row in (header.row, *header.below)]
            agreeing = sum(abs(width - widths[0]) <= 1 < min(width, widths[0]) for width in widths)
            fits.append(((header.hits, header.has_words, agreeing, widths[0] == 1), parser, header))
    if not fits:
        list(parser.records(file.lines()))  # meets any fault that emptied the sample
        raise no_rows(str(file.path))
    return max(fits, key=lambda fit: fit[0])[1:]


def _sample(parser: Parser, lines: Iterator[Record], most: int) -> list[Row]:
    records = list[Record]()
    # Under the wrong separator, a quoted cell can seem to be left open.
    with suppress(InputError):
        records += islice(parser.records(lines), most)
    return parser.rows(dict(records))


def _has_row_names(names: list[str], rows: Sequence[Sequence[str]]) -> bool:
    """R's write.table numbers the rows in a column for which the header has no cell."""
    numbered = (len(row) == len(names) + 1 and row[0] == str(n) for n, row in enumerate(rows, 1))
    return len(rows) > 1 and all(numbered) and any(row[-1].strip() for row in rows)


def _numbers(source: Source, names: list[str], top: list[Sequence[str]]) -> dict[int, list[str]]:
    """The top of each column whose spelling need not be kept, since numbers take less memory."""
    sure, undecided = set(map(fold_name, source.numbers)), set(map(fold_name, source.undecided))
    return {
        index: cells
        for index, (name, *cells) in enumerate(zip(map(fold_name, names), *top, strict=False))
        if name in sure or (name in undecided and _NO_CODE.search(" ".join(cells)))
        if _PLAIN_CELLS.fullmatch("\n".join([*cells, ""]))
    }


def _body(names: list[str], above: int, most: int, parser: Parser, types: dict[int, str]) -> _Body:
    """A clean file is parsed at once. Of any other, only odd batches are taken apart into rows."""

    def if_clean(read: Callable[..., pa.Table], n_rows: int) -> pa.Table | None:
        with suppress(pa.ArrowInvalid):
            if len(table := read(len(names), types)) == n_rows and not _has_filler(table, names):
                return table
        return None

    file, rows = parser.file, _sample(parser, iter([parser.file.last_line]), 1)
    plain = file.plain and rows and not layout.is_bare(rows[0], len(names))
    if plain and (table := if_clean(partial(parser.file_columns, above), file.n_lines - above)):
        return table, pd.RangeIndex(above + 1, file.n_lines + 1), rows[0]

    records, size = parser.records(file.lines(above)), _BATCH_CELLS // most + CLOSING_ROWS
    ahead, tables, lines = dict(islice(records, size)), list[pa.Table](), list[int]()
    while (batch := ahead) or not tables:
        # The last batch must hold all the rows that may be notes.
        if len(ahead := dict(islice(records, size))) < size:
            batch, ahead = batch | ahead, {}
        table = if_clean(partial(parser.columns, batch.values()), len(batch)) if ahead else None
        if table is None:
            rows = layout.data_rows(str(file.path), names, parser.rows(batch), most, not ahead)
            batch = {n: batch[n] + parser.separator * (most - len(cells)) for n, cells, _ in rows}
            table = parser.columns(batch.values(), most, types)
        tables.append(table)
        lines += batch
    return pa.concat_tables(tables), pd.Index(lines), rows[-1]


def _has_filler(table: pa.Table, names: list[str]) -> bool:
    """Whether some row may be empty or the header again, to go by how its cells start."""
    suspect, first = True, table.slice(0, 1).to_pydict()
    # Numbers come first, as one column of them nearly always clears every row.
    for key in sorted(first, key=lambda key: (table[key].type == pa.string(), str(first[key]))):
        found = (cells := table[key]).is_null()
        if cells.type == pa.string():
            titled = pc.starts_with(pc.ascii_lower(cells), names[int(key)][:1].lower())
            found = pc.or_(titled, pc.or_(pc.less(cells, "#"), pc.greater(cells, "~")))
        if not pc.any(suspect := pc.and_(suspect, found)).as_py():
            return False
    return True
