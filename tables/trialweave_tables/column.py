"""One column of a source, and what its cells mean under its decimal mark, labels and recodes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Floats, Integers
from trialweave_tables.cells import (
    Value,
    fold,
    is_missing,
    marks_shown,
    number_of,
    readings,
    text_of,
)

Objects = NDArray[np.object_]
# Each row's index among the distinct cells, and those cells. A blank one may be None.
Distinct = tuple[Integers, list[Any]]

NOT_LISTED = -2
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_EITHER_MARK = r"^\s*-?[1-9]\d{0,2}[.,]\d{3}\s*$"


@dataclass(frozen=True)
class Origin:
    """Where cells came from: enough to point at one, and to read the source's numbers."""

    name: str
    titles: Sequence[str]  # of all its columns, read or not
    unit: str
    positions: Integers | pd.Index
    mark: Callable[[], str | None]
    assumed_mark: str = "."  # for a column that has only this sign, where nothing shows more
    guessed_encoding: bool = False  # Windows-1252, which any other code page passes for


@dataclass(frozen=True)
class Column:
    """Only its distinct cells ever become Python objects."""

    name: str
    origin: Origin
    cells: pd.Series
    value_labels: Mapping[Any, str] = field(default_factory=dict)
    stored_as: str = ""  # what its numbers count, where that is neither a quantity nor days

    @cached_property
    def _texts(self) -> pa.ChunkedArray:
        """Every cell of a column of text, or else the distinct ones that are text."""
        if self.cells.dtype.type is str:
            return _in_arrow(self.cells)
        cells = [] if self.cells.dtype.kind in "biuf" else self.distinct()[1]
        return pa.chunked_array([[cell for cell in cells if isinstance(cell, str)]], pa.string())

    @cached_property
    def _signs(self) -> str:
        content = b"".join(chunk.buffers()[2] or b"" for chunk in self._texts.chunks)
        return "".join(sign for sign in ".," if sign.encode() in content)

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark, from the column if it shows one, and else from the file."""
        assumed = self.origin.assumed_mark
        return self._shown_mark or (assumed if self._signs == assumed else None)

    @cached_property
    def _shown_mark(self) -> str | None:
        # The first few cells nearly always settle it.
        proven = marks_shown(self._texts[:20].to_pylist()) if self._signs else {"."}
        if not proven or len(self._signs) > 1:
            telling = pc.invert(pc.match_substring_regex(self._texts, _EITHER_MARK))
            proven = marks_shown(self._texts.filter(telling).unique().to_pylist())
        return self.origin.mark() if not proven else proven.pop() if len(proven) == 1 else None

    def at(self, rows: Integers | None) -> Any:
        cells = self.cells.array
        if rows is None or not len(rows):
            return cells if rows is None else cells[:0]
        if not (rows[1:] > rows[:-1]).all():
            return cells.take(rows)
        if len(rows) == len(cells):
            return cells
        # Arrow joins all chunks to take from any, which a file of many trials would pay for each.
        span = cells[rows[0] : rows[-1] + 1]
        return span if len(span) == len(rows) else span.take(rows - rows[0])

    def distinct(self, rows: Integers | None = None) -> Distinct:
        if self.cells.dtype.type is str:
            coded = _in_arrow(self.at(rows)).combine_chunks().dictionary_encode("encode")
            return coded.indices.to_numpy().astype(np.intp), coded.dictionary.to_pylist()
        try:
            codes, found = self.at(rows).factorize()
        except (TypeError, NotImplementedError):
            # Lists and the like cannot be hashed, but can still be shown in a message.
            codes, found = pd.factorize(np.array(list(map(str, self.at(rows))), dtype=object))
        if (blank := codes < 0).any():
            return np.where(blank, len(found), codes), [*found.tolist(), None]
        return codes, found.tolist()

    def plain_numbers(self, rows: Integers | None, listed: Iterable[Value] = ()) -> Floats:
        """The numbers that need no closer look; NaN for the rest, and any that may be listed."""
        cells = self.at(rows)
        if self.cells.dtype.type is str:
            numbers = np.require(self._cast(_in_arrow(cells)), requirements="W")
        elif cells.dtype == pd.ArrowDtype(pa.float64()):
            numbers = np.require(_in_arrow(cells), requirements="W")
        elif cells.dtype.kind in "biuf":
            numbers = np.require(cells.astype(np.float64), requirements="W")
        else:
            numbers = np.array([cell if isinstance(cell, float) else np.nan for cell in cells])
        if values := list(listed):
            doubts = [number_of(value, mark) for value in values for mark in ".,"]
            doubts += [number_of(code, ".") for code in self.value_labels]
            with np.errstate(over="ignore"):
                numbers[np.isin(numbers.astype(np.float32), np.array(doubts, np.float32))] = np.nan
        return numbers

    def _cast(self, texts: pa.ChunkedArray) -> pa.ChunkedArray:
        # Cells that show a mark, and are all plain under it, need no look at the column's others.
        for mark in marks_shown(texts[:20].to_pylist()):
            with suppress(pa.ArrowInvalid):
                return _with_points(texts, mark).cast("f8")
        texts = _with_points(texts, self.mark)
        with suppress(pa.ArrowInvalid):
            return texts.cast("f8")
        with suppress(pa.ArrowInvalid):
            blank = pc.or_(pc.equal(texts, ""), pc.equal(texts, "NA"))
            return pc.if_else(blank, None, texts).cast("f8")
        texts = pc.ascii_trim_whitespace(texts)
        return pc.if_else(pc.match_substring_regex(texts, _PLAIN), texts, None).cast("f8")

    def number(self, cell: object) -> float:
        return number_of(cell, self.mark)

    def is_ambiguous(self, cell: object, listed: Collection[float] = ()) -> bool:
        """Also where the mark is only assumed, and the other would give a `listed` number."""
        found = readings(text_of(cell)).values()
        if math.isnan(number := self.number(cell)):
            return bool(found)
        return any(other != number and other in listed for other in found) and not self._shown_mark

    def text(self, cell: object) -> str:
        """A cell's canonical text. Ids such as 007 and 1.10 keep their digits."""
        if is_missing(cell):
            return ""
        text = text_of(cell)
        if "," in text or "." in text:
            number = self.number(cell)
            if abs(number) < 2**53 and number.is_integer():
                return text_of(number)
            if "," in text and math.isfinite(number):
                return text.replace(".", "").replace(",", ".") if self.mark == "," else str(number)
        return text

    def key(self, cell: object) -> str | float:
        return _key(cell, self.mark)

    @cached_property
    def spellings(self) -> set[str]:
        """The digits of all its cells of text."""
        return {digits_of(cell) for cell in self.distinct()[1] if isinstance(cell, str)}

    def match(self, groups: Sequence[Sequence[Value]], cells: Sequence[Any]) -> Integers:
        """The group that lists each of these cells, by its code or else by its label."""
        exact: dict[str, int] = {}
        alike: dict[str | float, list[tuple[Value, int]]] = {}
        for index, group in enumerate(groups):
            for value in group:
                exact.setdefault(text_of(value), index)
                alike.setdefault(_key(value), []).append((value, index))

        def group_of(cell: object, key: Callable[[object], str | float] = _key) -> int:
            if (text := text_of(cell)) in exact:
                return exact[text]
            # Beside "250.10", 250.1 is another code.
            found = {
                index
                for value, index in alike.get(key(cell), ())
                if not (respelt(cell, value) and digits_of(str(value)) in self.spellings)
            }
            return found.pop() if len(found) == 1 else NOT_LISTED

        labelled = self._match_labelled(group_of)
        found = [labelled[cell] if cell in labelled else group_of(cell, self.key) for cell in cells]
        return np.array(found, dtype=np.intp)

    def _match_labelled(self, group_of: Callable[[Value], int]) -> dict[Any, int]:
        labels = self.value_labels
        by_code = {code: group_of(code) for code in labels}
        by_label = {code: group_of(label) for code, label in labels.items()}
        # R saves a factor of 0 and 1 as the codes 1 and 2, so a listed 1 could mean either.
        clashes = [
            label
            for code, label in labels.items()
            if by_label[code] >= 0 and code != number_of(label, ".") in labels
        ]
        if not clashes:
            return {code: by_label[code] if by_code[code] < 0 else by_code[code] for code in labels}
        lead = sum((by_label[code] >= 0) - (by_code[code] >= 0) for code in labels)
        if lead == 0:
            raise InputError(
                f"{self.origin.name}, column {self.name!r}: {clashes[0]!r} is the code of one "
                "value and the label of another. Recode all its values, or remove its labels."
            )
        return by_label if lead > 0 else by_code

    def recode(self, mapping: Mapping[str, Value]) -> Self:
        olds, news = [[old] for old in mapping], np.array(list(mapping.values()), dtype=object)
        rows = np.flatnonzero(~np.isfinite(self.plain_numbers(None, mapping)))
        codes, cells = self.distinct(rows)
        found = self.match(olds, cells)[codes]
        recoded = self.blank(rows := rows[found >= 0]).cells
        if any(new != "" for new in news):
            recoded = recoded.astype(object)
            recoded.iloc[rows] = news[found[found >= 0]]
        # An old label must not attach to a new value that happens to equal its code.
        kept = compress(self.value_labels, self.match(olds, list(self.value_labels)) < 0)
        labels = {code: self.value_labels[code] for code in kept if code not in mapping.values()}
        return replace(self, cells=recoded, value_labels=labels)

    def blank(self, rows: Integers) -> Self:
        return replace(self, cells=self.cells.mask(np.isin(np.arange(len(self.cells)), rows)))


def _in_arrow(cells: Any) -> pa.ChunkedArray:
    return pa.table({"cells": cells})[0]


def _with_points(texts: pa.ChunkedArray, mark: str | None) -> pa.Array | pa.ChunkedArray:
    """The decimal mark becomes a point, and any other point a comma, which Arrow refuses."""
    if mark == ".":
        return texts
    # Arrow's own replacing takes longer than all the rest of a reading.
    *layout, content = (whole := texts.combine_chunks()).buffers()
    signs = np.frombuffer(content or b"", "u1")
    swapped = (signs == ord(".")) | (signs == ord(mark or "."))
    pointed = pa.py_buffer(signs ^ swapped * np.uint8(ord(".") ^ ord(",")))
    return pa.Array.from_buffers(whole.type, len(whole), [*layout, pointed], offset=whole.offset)


def digits_of(text: str) -> str:
    return fold(text).replace(",", ".")


def respelt(cell: object, value: Value) -> bool:
    """Whether a cell of text and a quoted value spell one number with other zeros, as codes may.

    Programs write a whole number as 1 or as 1.0, so that is no other spelling.
    """
    if not (isinstance(cell, str) and isinstance(value, str)):
        return False
    short, long = sorted(map(digits_of, (cell, value)), key=len)
    return short != long != f"{short}.0" and long.strip("0.") == short.strip("0.") != ""


def _key(cell: object, mark: str | None = ".") -> str | float:
    """What all spellings of a value have in common."""
    # Beyond 2**53, different ids round to the same float.
    if not abs(number := number_of(cell, mark)) < 2**53:
        return fold(text_of(cell))
    # Stata stores 0.1 in single precision, where it is 0.10000000149.
    if not number.is_integer() and float(single := np.float32(number)) == number:
        return float(str(single))
    return number
