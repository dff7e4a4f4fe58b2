"""A text file in blocks of whole lines, and the records that lines hold."""

import csv
import re
from collections.abc import Generator, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import INVISIBLE
from trialweave_tables.files import encoding_of, not_text

MOST_LINE_BYTES = 5_000_000
BLOCK_BYTES = 4_000_000

Line = tuple[int, str]

_CONTENT = re.compile(rf"[^\s{INVISIBLE}]")


class Block(NamedTuple):
    """Whole lines in UTF-8, each with its line end."""

    start: int
    n_lines: int
    content: bytes

    def lines(self, most: int | None = None) -> Iterator[Line]:
        most = min(most or self.n_lines, self.n_lines)
        return enumerate(map(bytes.decode, self.content.split(b"\n", most)[:most]), self.start)

    def after(self, number: int) -> "Block":
        passed = number + 1 - self.start
        return Block(number + 1, self.n_lines - passed, self.content.split(b"\n", passed)[-1])


def survey(path: Path) -> tuple[str, int]:
    """The file's encoding and about how many lines it has, without holding it in memory."""
    telling, n_lines = bytearray(), 0
    with path.open("rb") as stream:
        for part in iter(partial(stream.read, 2**20), b""):
            n_lines += _count(part, b"\n") or _count(part, b"\r")
            # ASCII says nothing of the encoding, and a sample must not end inside a letter.
            if not (telling[-1:] if telling else part).isascii():
                telling += part
    return encoding_of(bytes(telling) or b" "), n_lines


def blocks_of(path: Path, encoding: str) -> Generator[Block, None, None]:
    start, rest = 1, b""
    with path.open("rb") as file:
        stream = pa.transcoding_input_stream(pa.PythonFile(file, "r"), encoding, "utf_8")
        parts = iter(partial(stream.read, BLOCK_BYTES), b"")
        for part, following in pairwise(chain(parts, [b""])):
            if b"\0" in part:
                raise not_text(path)
            if not following and not part.endswith(b"\n"):
                part += b"\n"
            # A carriage return at the end may be half of a Windows line end.
            end = (part.rfind(b"\n") + 1) or (part.rfind(b"\r", 0, -1) + 1)
            first_end = part.find(b"\n") if b"\n" in part else len(part) - end
            if len(rest) + first_end > MOST_LINE_BYTES:
                raise InputError(
                    f"{path}, line {start}: the line is over the limit of "
                    f"{MOST_LINE_BYTES // 10**6} MB. Is this a table?"
                )
            if end:
                content, rest = _tidied(rest + memoryview(part)[:end]), b""
                yield Block(start, n_lines := _count(content, b"\n"), content)
                start += n_lines
            rest += part[end:]


def _tidied(content: bytes) -> bytes:
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # Joined exports carry a byte-order mark each, and DOS ends a file with Ctrl-Z.
    for mark in ("\ufeff".encode(), b"\x1a"):
        if mark[:1] in content:
            content = content.replace(mark, b"")
    return content


def _count(content: bytes, byte: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(byte)))


def records(
    name: str,
    lines: Iterator[Line],
    separator: str,
    following: Iterator[Line] | None = None,
) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not empty, and its first line. A quoted cell may run into `following`."""
    for number, line in lines:
        if '"' in line:
            cells = _unquote(name, number, line, chain(lines, following or ()), separator)
        else:
            cells = line.split(separator)
        if any(map(_CONTENT.search, cells)):
            yield number, cells


def _unquote(name: str, number: int, line: str, rest: Iterator[Line], separator: str) -> list[str]:
    used = [line + "\n"]

    def continued() -> Iterator[str]:
        yield used[0]
        for _, more in rest:
            used.append(more + "\n")
            yield used[-1]
        raise csv.Error

    reader = partial(csv.reader, delimiter=separator, skipinitialspace=separator != " ")
    try:
        cells = next(reader(continued()))
        # Two stray quotation marks would otherwise swallow the rows between them.
        return next(reader(used, strict=True)) if len(used) > 1 else cells
    except csv.Error:
        raise InputError(
            f"{name}, line {number}: a quotation mark is never closed, or a cell is over the limit "
            f"of {csv.field_size_limit():,} characters. Correct the line, or export the file again."
        ) from None
