"""A text file in blocks of whole lines, and the rows and columns that pandas finds in them."""

import codecs
import warnings
from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Flags
from trialweave_tables.column import BLANK_NUMBERS
from trialweave_tables.files import encoding_of, not_text
from trialweave_tables.layout import Row

MOST_LINE_BYTES = 5_000_000
BLOCK_BYTES = 250_000  # which stay in the processor's cache
END = "\x1e"
# pandas recognises numbers and words more quickly than it reads a column of a stated type.
Kind = Literal["numbers", "words", "text"]


class Block(NamedTuple):
    """Whole lines in UTF-8, from the line `start` to the one before `stop`."""

    start: int
    stop: int
    content: bytes

    def since(self, line: int) -> "Block":
        line = min(max(line, self.start), self.stop)
        return Block(line, self.stop, self.content.split(b"\n", line - self.start)[-1])


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding = path, encoding
        self.spaced = False  # whether a space has come before a quotation mark

    def blocks(self) -> Iterator[Block]:
        line, rest = 1, b""
        for part in self._parts():
            if len(rest) + part.find(b"\n") > MOST_LINE_BYTES:
                raise InputError(
                    f"{self.path}, line {line}: the line is over the limit of "
                    f"{MOST_LINE_BYTES // 10**6} MB. Is this a table?"
                )
            # A carriage return at the end may be half of a Windows line end.
            if end := (part.rfind(b"\n") + 1) or (part.rfind(b"\r", 0, -1) + 1):
                content, rest = _tidied(rest + memoryview(part)[:end]), b""
                if not self.spaced and b'"' in content and b" " in content:
                    self.spaced = bool((_at(content, " ")[:-1] & _at(content, '"')[1:]).any())
                yield Block(line, line := line + int(np.count_nonzero(_at(content, "\n"))), content)
            rest += part[end:]

    def _parts(self) -> Iterator[bytes]:
        decoder = None
        with self.path.open("rb") as stream:
            while part := stream.read(BLOCK_BYTES):
                # ASCII is the same in each encoding, and a part may end inside a letter.
                if not (self.encoding or part.isascii()):
                    whole = bytearray(part)
                    while whole[-1] > 127 and (more := stream.read(4096)):
                        whole += more
                    self.encoding = encoding_of(part := bytes(whole), self.path)
                last = not stream.peek(1)
                if self.encoding:
                    decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
                    # Joined exports carry a byte-order mark each.
                    part = decoder.decode(part, last).replace("\ufeff", "").encode()
                if b"\0" in part:
                    raise not_text(self.path)
                yield part + b"\n" if last and not part.endswith(b"\n") else part

    def rows(self, blocks: Iterable[Block], separator: str) -> Iterator[Row]:
        """Each row's first line and its cells, however many."""
        waiting, line, end = b"", 0, f"{separator}\n{separator}"
        for block in chain(blocks, [Block(0, 0, b"")]):
            if not (content := waiting + block.content):
                continue
            line, start = line or block.start, 0
            try:
                cells, waiting = self._cells(content, separator), b""
            except pd.errors.ParserError:
                # A quoted cell goes on in the next block, or else is never closed.
                if block.content and len(waiting := content) < MOST_LINE_BYTES:
                    continue
                cells = self._cells(content + b'"\n', separator)
            while start < len(cells):
                row = cells[start : (stop := cells.index("\n", start))]
                if breaks := "".join(row).count("\n"):
                    row = [cell.replace(end, "\n") for cell in row]
                    # Two stray quotation marks would otherwise swallow the rows between them.
                    quoted = ('"' + cell.replace('"', '""') + '"' for cell in row if "\n" in cell)
                    if any(cell.encode() not in content for cell in quoted):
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
            skipinitialspace=self.spaced and separator != " ",
        )
        return frame[0].tolist()

    def columns(
        self, blocks: Iterable[Block], separator: str, kinds: Mapping[int, Kind], mark: str
    ) -> pd.DataFrame:
        """The columns at these positions. Each row gains a cell `END`, which shows its length."""
        names, end = range(max(kinds) + 1), f"{separator}{END}\n".encode()
        header = separator.join(map(str, names)).encode() + b"\n"
        parts = chain([header], (block.content.replace(b"\n", end) for block in blocks))
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                SimpleNamespace(read=lambda _: next(parts, b""), __iter__=parts.__iter__),
                sep=separator,
                header=0,
                names=names,
                index_col=False,
                usecols=list(kinds),
                dtype={i: pd.ArrowDtype(pa.large_string()) for i in kinds if kinds[i] == "text"},
                decimal=mark,
                keep_default_na=False,
                na_values={i: [*BLANK_NUMBERS, END] for i in kinds if kinds[i] == "numbers"},
                skip_blank_lines=False,
                skipinitialspace=self.spaced and separator != " ",
            )


def _at(content: bytes, sign: str) -> Flags:
    return np.frombuffer(content, np.uint8) == ord(sign)


def _tidied(content: bytes) -> bytes:
    if b"\r" in content:
        # Deleting a byte is several times as fast as replacing two.
        alone = (_at(content, "\r")[:-1] & ~_at(content, "\n")[1:]).any() or content[-1:] == b"\r"
        content = content.replace(b"\r\n", b"\n") if alone else content.replace(b"\r", b"")
    # DOS ends a file with Ctrl-Z.
    return content.replace(b"\r", b"\n").replace(b"\x1a", b"").replace(END.encode(), b"")
