"""The rows below a text file's header, gathered into columns a block at a time.

Arrow parses a block that has one full row on each line. A block with anything else, such as an
empty row or a cell of several lines, is taken a record at a time, so that faults have a line.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Floats, Integers
from trialweave_tables.cells import INVISIBLE, fold
from trialweave_tables.footer import CLOSING_ROWS, Row, count_notes
from trialweave_tables.header import no_rows
from trialweave_tables.lines import Block, Line, records
from trialweave_tables.storage import BLANK_NUMBERS, Cells, NumberCells, TextCells

_TEXT = pa.large_string()  # as pandas has it, so that a frame of the cells is no copy
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + INVISIBLE

_Parsing = tuple[Block, Future[pa.Table | None]]


class NotPlain(Exception):
    """A column that was to be kept as numbers has a cell that needs its text."""


def plain_or_blank(texts: Sequence[str], mark: str) -> Floats | None:
    """The cells' numbers, unless one is neither a plain number nor blank."""
    cells = TextCells(pa.chunked_array([texts], pa.string()))
    numbers = cells.plain_numbers(np.arange(len(texts)), mark)
    others = {texts[row].strip() for row in np.flatnonzero(np.isnan(numbers)).tolist()}
    return numbers if others <= set(BLANK_NUMBERS) else None


class Body:
    def __init__(
        self, name: str, names: list[str], usual: int, read: Sequence[int], separator: str
    ) -> None:
        """`usual` is the number of cells in most rows, and `read` the columns to keep."""
        self._name, self._separator, self._width = name, separator, len(names)
        self._named = max(index for index, title in enumerate(names) if title) + 1
        self._header = [fold(title) for title in names[: self._named]]
        self._usual = max(usual, self._named)
        self._chunks: dict[int, list[pa.Array]] = {index: [] for index in read}
        self._positions: list[Integers] = []
        self._closing: deque[Row] = deque(maxlen=CLOSING_ROWS)
        self._ragged: list[Row] = []
        self._numbers, self._mark = set[int](), "."

    def keep_as_numbers(self, columns: Collection[int], mark: str) -> None:
        """Spare these columns' text, which takes longer to store than to parse."""
        self._numbers, self._mark = set(columns), mark

    def read(self, blocks: Iterator[Block]) -> None:
        waiting: deque[Line] = deque()
        parsings = self._parsed_ahead(blocks)

        def lines() -> Iterator[Line]:
            while waiting:
                yield waiting.popleft()

        def following() -> Iterator[Line]:
            for block, _ in parsings:
                waiting.extend(block.lines())
                yield from lines()

        for block, parsing in parsings:
            if (parsed := parsing.result()) is None:
                waiting.extend(block.lines())
            else:
                self._add_regular(block, parsed)
            while waiting:
                self._add_records(records(self._name, lines(), self._separator, following()))

    def finish(self) -> tuple[Integers, dict[int, Cells], Row]:
        """Each row's line, the columns, and the last row, all without the notes below."""
        if not self._closing:
            raise no_rows(self._name)
        n_notes = count_notes(list(self._closing), len(list(filter(None, self._header))))
        last = self._closing[-1 - n_notes]
        if self._ragged and self._ragged[0].position <= last.position:
            raise self._wrong_length()
        positions = np.concatenate(self._positions)
        n_rows = len(positions) - n_notes
        cells: dict[int, Cells] = {}
        for index, chunks in self._chunks.items():
            kind = NumberCells if index in self._numbers else TextCells
            cells[index] = kind(pa.chunked_array(chunks)[:n_rows])
        return positions[:n_rows], cells, last

    def _parsed_ahead(self, blocks: Iterator[Block]) -> Iterator[_Parsing]:
        """With a block in hand for each core, but not the whole file."""
        ahead: deque[_Parsing] = deque()
        with ThreadPoolExecutor(pa.cpu_count()) as threads:
            for block in blocks:
                ahead.append((block, threads.submit(self._parsed, block)))
                if len(ahead) > pa.cpu_count():
                    yield ahead.popleft()
            yield from ahead

    def _parsed(self, block: Block) -> pa.Table | None:
        """None unless the block is regular."""
        separator, content = self._separator, block.content
        # Arrow takes a quotation mark after a space for text. The quickest searches come first.
        if all(sign.encode() in content for sign in ['"', " ", f"{separator} ", ' "']):
            return None
        spare = range(self._width, self._usual)
        types = {
            str(index): pa.float64() if index in self._numbers else _TEXT
            for index in [*self._chunks, *spare]
        }
        # A quotation mark left open at the block's end swallows this row, and so is noticed.
        content += separator.join("0" * self._usual).encode()
        try:
            parsed = csv.read_csv(
                pa.py_buffer(content),
                csv.ReadOptions(
                    use_threads=False,
                    block_size=len(content) + 1,
                    column_names=list(map(str, range(self._usual))),
                ),
                csv.ParseOptions(delimiter=separator),
                csv.ConvertOptions(
                    column_types=types,
                    decimal_point=self._mark,
                    null_values=BLANK_NUMBERS,
                    include_columns=list(types),
                    include_missing_columns=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if not 1 < len(parsed) == block.n_lines + 1:
            return None
        parsed = parsed[:-1]
        if any(any(parsed[str(index)].unique().to_pylist()) for index in spare):
            return None
        return None if self._may_hold_filler(parsed) else parsed

    def _add_regular(self, block: Block, parsed: pa.Table) -> None:
        for index, chunks in self._chunks.items():
            chunks += parsed[str(index)].chunks
        stop = block.start + block.n_lines
        self._positions.append(np.arange(block.start, stop))
        closing = block.content.rsplit(b"\n", CLOSING_ROWS + 1)[-CLOSING_ROWS - 1 : -1]
        numbered = enumerate(map(bytes.decode, closing), stop - len(closing))
        self._closing += (Row(*row) for row in records(self._name, numbered, self._separator))

    def _may_hold_filler(self, parsed: pa.Table) -> bool:
        """Whether some row is blank, or repeats the header, in every column that is read."""
        suspects = np.arange(len(parsed))
        for index in self._chunks:
            cells = parsed[str(index)].take(suspects).cast(pa.string()).fill_null("")
            title = self._header[index] if index < self._named else ""
            bare = pc.utf8_lower(pc.utf8_trim(cells, _BLANKS))
            suspects = suspects[pc.is_in(bare, pa.array(["", title])).to_numpy()]
            if not len(suspects):
                return False
        return True

    def _add_records(self, found: Iterator[tuple[int, list[str]]]) -> None:
        positions, rows = [], []
        for number, cells in found:
            if fold(cells[0]) == self._header[0] and self._repeats_header(cells):
                continue
            row = Row(number, cells, self._is_ragged(cells))
            if row.ragged:
                # It may yet prove to be a note below the table.
                self._ragged.append(row)
                if len(self._ragged) > CLOSING_ROWS:
                    raise self._wrong_length()
            self._closing.append(row)
            positions.append(number)
            rows.append(cells if len(cells) >= self._width else cells + [""] * self._width)
        self._positions.append(np.array(positions, dtype=np.intp))
        for index, chunks in self._chunks.items():
            texts = [cells[index] for cells in rows]
            if index not in self._numbers:
                chunks.append(pa.array(texts, _TEXT))
            elif (numbers := plain_or_blank(texts, self._mark)) is not None:
                chunks.append(pa.array(numbers, from_pandas=True))
            else:
                raise NotPlain

    def _repeats_header(self, cells: list[str]) -> bool:
        return list(map(fold, cells[: self._named])) == self._header

    def _is_ragged(self, cells: list[str]) -> bool:
        # One row with a spare separator may be a shifted row. Most rows with one are a habit.
        fits = self._named <= len(cells) <= max(self._width, self._usual)
        return not fits or any(map(fold, cells[self._width :]))

    def _wrong_length(self) -> InputError:
        number, cells, _ = self._ragged[0]
        count = len(cells)
        cure = (
            "Complete or delete the line; the file may have been cut short."
            if count < self._named
            else "Put quotation marks around cells that hold the separator, and name every column."
        )
        return InputError(
            f"{self._name}, line {number}: the row has {count} cell{'s' * (count > 1)} "
            f"but the header has {self._named}. {cure}"
        )
