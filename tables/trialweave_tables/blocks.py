"""Compact storage for a text file's cells, so that unused columns never become Python objects.

A record is one string with NUL between its cells. Records are packed into blocks of bytes, from
which a column is cut when it is used.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Floats
from trialweave_tables.cells import marks_shown
from trialweave_tables.column import Distinct, distinct
from trialweave_tables.files import MOST_CELL_CHARACTERS, check_shape

Line = tuple[int, str]

_BLOCK_CHARACTERS = 2_000_000
_BLANKS = {"": "nan", "NA": "nan"}


class Block:
    def __init__(self, name: str, records: list[Line]) -> None:
        self.lines = np.array([number for number, _ in records])
        text = "\0".join(record for _, record in records) + "\0"
        self._bytes = np.frombuffer(text.encode(), dtype=np.uint8)
        self._starts = np.append(0, np.flatnonzero(self._bytes == 0) + 1).astype(np.int32)
        self.width = (len(self._starts) - 1) // len(records)
        for number, record in records:
            if len(record) > MOST_CELL_CHARACTERS < max(map(len, record.split("\0"))):
                raise InputError(
                    f"{name}, line {number}: a cell is over the limit of "
                    f"{MOST_CELL_CHARACTERS:,} characters. Shorten it or leave its column out."
                )

    def row(self, index: int) -> list[str]:
        start, stop = self._starts[[index * self.width, (index + 1) * self.width]]
        return self._bytes[start : stop - 1].tobytes().decode().split("\0")

    def column(self, index: int) -> bytes:
        """One column's cells, each ending in NUL."""
        starts = self._starts[index : -1 : self.width]
        lengths = self._starts[index + 1 :: self.width] - starts
        shifts = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        return self._bytes[shifts + np.arange(len(shifts))].tobytes()


def pack(name: str, records: Iterable[Line]) -> Iterator[Block]:
    batch: list[Line] = []
    size = 0
    for n_rows, record in enumerate(records, start=1):
        batch.append(record)
        size += len(record[1])
        if size > _BLOCK_CHARACTERS:
            block = Block(name, batch)
            check_shape(name, n_rows, block.width)
            yield block
            batch, size = [], 0
    if batch:
        yield Block(name, batch)


def distinct_cells(blocks: Sequence[Block], index: int) -> Distinct:
    cells = b"".join(block.column(index) for block in blocks).decode().split("\0")
    return distinct(np.array(cells[:-1], dtype=object))


def plain_numbers(blocks: Sequence[Block], index: int) -> Floats | None:
    """The column's numbers, if each cell is blank or is written as a program would write it."""
    parts = []
    point_proven = False
    for block in blocks:
        packed = block.column(index)
        if packed.translate(None, b"0123456789.+-eE NA\0"):
            return None
        cells = packed.decode().split("\0")[:-1]
        if b"." in packed and not point_proven:
            point_proven = any(marks_shown([cell]) == {"."} for cell in cells)
            if not point_proven:
                return None
        try:
            parts.append(np.fromiter(map(float, map(_BLANKS.get, cells, cells)), np.float64))
        except ValueError:
            return None
    return np.concatenate(parts)
