"""A text file's lines, and the cells that Arrow's parser finds in them."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import INVISIBLE, MISSING
from trialweave_tables.files import check_shape, encoding_of, not_text
from trialweave_tables.layout import Row

MOST_LINE_BYTES = 5_000_000
BLOCK_BYTES = 250_000  # which stay in the processor's cache
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + INVISIBLE + '"'
_BLANK_NUMBERS = [*MISSING, *map(str.upper, MISSING), "NULL"]

# The number of a row's first line, and the row as it is written.
Record = tuple[int, str]


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.plain = path, True  # whether Arrow can be given the file as it is
        n_ends, telling, before, part = 0, bytearray(), b"", b"\n\n"
        with path.open("rb") as stream:
            while more := stream.read(BLOCK_BYTES):
                before, part, signs = part, more, np.frombuffer(more, "u1")
                n_ends += int(np.count_nonzero(signs == ord("\n"))) or part.count(b"\r")
                self.plain &= b"\0" not in part and b"\x1a" not in part
                self.plain &= not (b'"' in part and _is_spaced(before[-2:] + part))
                # ASCII says nothing of the encoding, and a sample must not end inside a letter.
                if (telling[-1] if telling else signs.max()) > 127:
                    telling += part
        self.encoding = encoding or encoding_of(bytes(telling) or b" ", path)
        self.is_ascii = not telling
        filled = (tail := before + part).rstrip(b"\r\n")
        self.n_lines = n_ends + 1 - len(tail[len(filled) :].splitlines())
        check_shape(str(path), self.n_lines, 1)
        last = filled[max(map(filled.rfind, b"\r\n")) + 1 :].decode(self.encoding, "replace")
        self.last_line = self.n_lines, last.replace("\0", "")

    def lines(self, above: int = 0) -> Iterator[Record]:
        with self.path.open(encoding=self.encoding) as stream:
            texts = iter(partial(stream.readline, MOST_LINE_BYTES + 1), "")
            for line, text in islice(enumerate(texts, 1), above, None):
                if "\0" in text:
                    raise not_text(self.path)
                if len(text) > MOST_LINE_BYTES:
                    raise InputError(
                        f"{self.path}, line {line}: the line is over the limit of "
                        f"{MOST_LINE_BYTES // 10**6} MB. Is this a table?"
                    )
                # Joined exports carry a byte-order mark each, and DOS ends a file with Ctrl-Z.
                yield line, text.removesuffix("\n").replace("\ufeff", "").replace("\x1a", "")


def _is_spaced(content: bytes) -> bool:
    """Whether a cell may start with a space and a quotation mark, which Arrow takes for text."""
    signs = np.frombuffer(content, "u1")
    found = (signs[1:-1] == ord(" ")) & (signs[2:] == ord('"'))
    return bool(found.any()) and not signs[:-2][found].tobytes().isalnum()


class Parser(NamedTuple):
    """A file's text under one separator and decimal mark."""

    file: TextFile
    separator: str
    mark: str = "."

    def records(self, lines: Iterator[Record]) -> Iterator[Record]:
        """The filled lines, joined where a quoted cell runs on, and with no space before one."""
        end = re.escape(self.separator)
        start, quoted = rf"(?<![^{end}])(?:(?!{end}) )*+", r'"(?:[^"]++|"")*+"'
        # Only a cell of one line may go on past its quotes, or two stray ones could swallow rows.
        cell = rf'{start}(?:(?:"(?:[^"\n]++|"")*+"|(?!"))[^{end}\n]*+|{quoted} *+)'
        is_whole = re.compile(rf"(?:{cell}(?:{end}|\Z))*+").fullmatch
        for line, text in lines:
            whole = '"' not in text or bool(is_whole(text))
            while not whole:
                if len(text) > MOST_LINE_BYTES or not (more := next(lines, None)):
                    raise InputError(
                        f"{self.file.path}, line {line}: a quotation mark is never closed. "
                        "Correct the line, or export the file again."
                    )
                text += "\n" + more[1]
                whole = more[1].count('"') % 2 == 1 and bool(is_whole(text))
            if text.strip(_BLANKS + self.separator):
                yield line, re.sub(f"{start}({quoted})", r"\1", text) if ' "' in text else text

    def rows(self, records: dict[int, str]) -> list[Row]:
        """Of any length. Arrow's rows all have one length, so each cell is given a line."""
        # No line holds a carriage return, a Ctrl-Z or a null, so they can serve as markers.
        text = f"{self.separator}\x1a{self.separator}".join([*records.values(), ""])
        text = text.replace("\n", "\r").replace(self.separator, "\n")
        text = "\0".join(self.columns([text], 1, {0: "string"})[0].to_numpy())
        text = text.replace("\n", self.separator).replace("\r", "\n")
        rows = list(map(Row, records, (row.split("\0") for row in text.split("\0\x1a\0"))))
        check_shape(str(self.file.path), 1, max((len(row.cells) for row in rows), default=0))
        return rows

    def columns(self, texts: Iterable[str], width: int, types: dict[int, str]) -> pa.Table:
        content = pa.py_buffer(("\n".join(texts) + "\n").encode())
        return self._parse(content, width, types, block_size=len(content))

    def file_columns(self, above: int, width: int, types: dict[int, str]) -> pa.Table:
        size = 2**20 + 2500 * len(types)  # each block costs something for each column
        with pa.OSFile(os.fsencode(self.file.path)) as stream:
            options = {"block_size": size, "skip_rows": above, "encoding": self.file.encoding}
            return self._parse(stream, width, types, **options)

    def _parse(self, source: Any, width: int, types: dict[int, str], **options: Any) -> pa.Table:
        names, kinds = list(map(str, range(width))), {str(i): kind for i, kind in types.items()}
        return csv.read_csv(
            source,
            csv.ReadOptions(use_threads=False, column_names=names, **options),
            csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=width > 1
            ),
            csv.ConvertOptions(
                check_utf8=not self.file.is_ascii,
                column_types=kinds,
                include_columns=list(kinds),
                null_values=_BLANK_NUMBERS,
                decimal_point=self.mark,
            ),
        )
