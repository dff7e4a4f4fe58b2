"""A text file in blocks of whole lines, and the records and columns that pandas finds in them."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from io import BytesIO
from itertools import chain, pairwise, repeat, takewhile
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_string_dtype

from trialweave_protocol.errors import InputError
from trialweave_tables.column import BLANK_NUMBERS
from trialweave_tables.files import encoding_of, not_text
from trialweave_tables.layout import Row

MOST_LINE_BYTES = 5_000_000
BLOCK_BYTES = 250_000  # which stay in the processor's cache
END = "\x1e"
# pandas recognises numbers and words more quickly than it reads a column of a stated type.
Kind = Literal["numbers", "words", "text"]


class Block(NamedTuple):
    """Whole lines in UTF-8, each with its line end."""

    start: int
    n_lines: int
    content: bytes

    def since(self, line: int) -> "Block":
        passed = min(max(line - self.start, 0), self.n_lines)
        content = self.content.split(b"\n", passed)[-1]
        return Block(self.start + passed, self.n_lines - passed, content)


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._spaced, accented = path, False, bytearray()
        with path.open("rb") as stream:
            for part in iter(partial(stream.read, BLOCK_BYTES), b""):
                # Passing over the spaces before a quotation mark halves the parser's speed.
                self._spaced = self._spaced or (b'"' in part and b" " in part)
                # ASCII says nothing of the encoding, and a part may end inside a letter.
                if not encoding and not (accented[-1:] if accented else part).isascii():
                    accented += part
        self.encoding = encoding or encoding_of(bytes(accented) or b" ", path)

    def blocks(self, line: int = 1) -> Iterator[Block]:
        """From this line on."""
        start, rest = 1, b""
        with pa.OSFile(bytes(self.path)) as file:
            stream = pa.transcoding_input_stream(file, self.encoding, "utf_8")
            # The first block is parsed under each separator in turn, so it is small.
            parts = takewhile(len, map(stream.read, chain([BLOCK_BYTES // 4], repeat(BLOCK_BYTES))))
            for part, following in pairwise(chain(parts, [b""])):
                if b"\0" in part:
                    raise not_text(self.path)
                if not following and not part.endswith(b"\n"):
                    part += b"\n"
                if len(rest) + part.find(b"\n") > MOST_LINE_BYTES:
                    raise InputError(
                        f"{self.path}, line {start}: the line is over the limit of "
                        f"{MOST_LINE_BYTES // 10**6} MB. Is this a table?"
                    )
                # A carriage return at the end may be half of a Windows line end.
                if end := (part.rfind(b"\n") + 1) or (part.rfind(b"\r", 0, -1) + 1):
                    content, rest = _tidied(rest + memoryview(part)[:end]), b""
                    n_lines = np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n"))
                    block = Block(start, int(n_lines), content)
                    if (start := start + block.n_lines) > line:
                        yield block.since(line)
                rest += part[end:]

    def records(self, blocks: Iterable[Block], separator: str) -> Iterator[Row]:
        """Each record's first line and its cells, however many."""
        waiting, line, end = b"", 0, f"{separator}\n{separator}"
        for block in chain(filter(attrgetter("content"), blocks), [Block(0, 0, b"")]):
            line, content = line or block.start, waiting + block.content
            if not content:
                continue
            try:
                cells, waiting = self._cells(content, separator), b""
            except pd.errors.ParserError:
                # A quoted cell goes on in the next block, or else is never closed.
                if block.content and len(waiting := content) < MOST_LINE_BYTES:
                    continue
                cells = self._cells(content + b'"\n', separator)
            start = 0
            while start < len(cells):
                row = cells[start : (stop := cells.index("\n", start))]
                breaks = "".join(row).count("\n")
                row = [cell.replace(end, "\n") for cell in row] if breaks else row
                # Two stray quotation marks would otherwise swallow the rows between them.
                if breaks and not _well_quoted(row, content):
                    raise InputError(
                        f"{self.path}, line {line}: a quotation mark is never closed. "
                        "Correct the line, or export the file again."
                    )
                yield Row(line, row)
                line, start = line + 1 + breaks, stop + 1

    def _cells(self, content: bytes, separator: str) -> list[str]:
        """One long column of cells and line ends, since a parser's rows have one length."""
        frame = pd.read_csv(
            BytesIO(content.replace(b"\n", f"{separator}\n{separator}".encode())),
            sep=END,
            lineterminator=separator,
            names=[0],
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=self._spaced and separator != " ",
        )
        return frame[0].tolist()

    def columns(
        self, blocks: Iterable[Block], separator: str, kinds: Mapping[int, Kind], mark: str
    ) -> pd.DataFrame:
        """The columns at these positions, with a row for every record.

        Each record gains a last cell `END`, whose position shows how long the record is. Raises
        `ValueError` if a column is not of its kind.
        """
        names, end = range(max(kinds) + 1), f"{separator}{END}\n".encode()
        header = separator.join(map(str, names)).encode() + b"\n"
        parts = chain([header], (block.content.replace(b"\n", end) for block in blocks))
        text = pd.ArrowDtype(pa.large_string())
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                SimpleNamespace(read=lambda _: next(parts, b""), __iter__=parts.__iter__),
                sep=separator,
                header=0,
                names=names,
                index_col=False,
                usecols=list(kinds),
                dtype={index: text for index in kinds if kinds[index] == "text"},
                decimal=mark,
                keep_default_na=False,
                na_values={i: [*BLANK_NUMBERS, END] for i in kinds if kinds[i] == "numbers"},
                skip_blank_lines=False,
                skipinitialspace=self._spaced and separator != " ",
            )
        for index, kind in kinds.items():
            own = frame[index]
            if not (own.dtype.kind in "if" if kind == "numbers" else is_string_dtype(own)):
                raise ValueError(f"column {index} is not of {kind}")
        return frame


def _well_quoted(row: list[str], content: bytes) -> bool:
    return all('"{}"'.format(c.replace('"', '""')).encode() in content for c in row if "\n" in c)


def _tidied(content: bytes) -> bytes:
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # Joined exports carry a byte-order mark each, and DOS ends a file with Ctrl-Z.
    for mark in ("\ufeff".encode(), b"\x1a", END.encode()):
        if mark[:1] in content:
            content = content.replace(mark, b"")
    return content
