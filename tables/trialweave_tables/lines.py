"""A text file's lines, in blocks or one at a time, and the records that they hold."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import INVISIBLE
from trialweave_tables.files import not_text

MOST_LINE_CHARACTERS = 5_000_000
BLOCK_CHARACTERS = 2_000_000

_CONTENT = re.compile(rf"[^\s{INVISIBLE}]")


class Block(NamedTuple):
    """Whole lines, the last without its line end."""

    start: int
    n_lines: int
    text: str

    def lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(self.text.split("\n"), self.start)


class Lines:
    def __init__(self, path: Path, stream: TextIO) -> None:
        self._path, self._stream, self._count = path, stream, 0

    def block(self) -> Block | None:
        return self._read(BLOCK_CHARACTERS)

    def _read(self, size: int) -> Block | None:
        """To the end of the line in which `size` characters end."""
        text = self._stream.read(size)
        room = MOST_LINE_CHARACTERS + 1 - (len(text) - 1 - text.rfind("\n"))
        rest = self._stream.readline(room)
        if not text and not rest:
            return None
        text = text + rest.removesuffix("\n") if rest else text.removesuffix("\n")
        start, self._count = self._count + 1, self._count + text.count("\n") + 1
        if "\0" in text:
            raise not_text(self._path)
        if len(rest.removesuffix("\n")) == room:
            raise InputError(
                f"{self._path}, line {self._count}: the line is over the limit of "
                f"{MOST_LINE_CHARACTERS:,} characters. Is this a table?"
            )
        # Joined exports carry a byte-order mark each, and DOS ends a file with Ctrl-Z.
        text = text.replace("\ufeff", "").replace("\x1a", "")
        return Block(start, self._count + 1 - start, text)

    def following(self) -> Iterator[tuple[int, str]]:
        return ((line.start, line.text) for line in iter(partial(self._read, 0), None))


def records(
    name: str,
    lines: Iterator[tuple[int, str]],
    separator: str,
    following: Iterator[tuple[int, str]] | None = None,
) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not empty, and its first line. A quoted cell may run into `following`."""
    for number, line in lines:
        if '"' in line:
            cells = _unquote(name, number, line, chain(lines, following or ()), separator)
        else:
            cells = line.split(separator)
        if any(map(_CONTENT.search, cells)):
            yield number, cells


def _unquote(
    name: str, number: int, line: str, rest: Iterator[tuple[int, str]], separator: str
) -> list[str]:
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
