"""A column's cells as the source gave them. Only the distinct ones ever become Python objects."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialweave_protocol.wire import Floats, Integers
from trialweave_tables.cells import marks_shown

# Each row's index among the distinct cells, and those cells. A blank one may be None.
Distinct = tuple[Integers, list[Any]]

BLANK_NUMBERS = ["", "NA"]

_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_EITHER_MARK = r"^\s*-?[1-9]\d{0,2}[.,]\d{3}\s*$"
_FIRST_CELLS = 20


class _ArrowCells:
    def __init__(self, cells: pa.ChunkedArray) -> None:
        self._cells = cells

    def _take(self, rows: Integers) -> pa.ChunkedArray:
        # Arrow joins all chunks to take from any, which a file of many trials would pay for each.
        first, last = (rows.min(), rows.max()) if len(rows) else (0, -1)
        span = self._cells.slice(first, last + 1 - first)
        return span if (np.diff(rows) == 1).all() else span.take(rows - first)

    def distinct(self, rows: Integers) -> Distinct:
        encoded = self._take(rows).dictionary_encode(null_encoding="encode").combine_chunks()
        return encoded.indices.to_numpy().astype(np.intp), encoded.dictionary.to_pylist()

    def series(self, rows: Integers) -> pd.Series:
        return self._take(rows).to_pandas()


class NumberCells(_ArrowCells):
    """Of a text file, where the text was not kept."""

    signs = ""

    def marks_shown(self) -> set[str]:
        return set()

    def plain_numbers(self, rows: Integers, mark: str | None) -> Floats:
        return np.require(self._take(rows).to_numpy(), requirements="W")


class TextCells(_ArrowCells):
    @cached_property
    def signs(self) -> str:
        """Those that occur, of the point and the comma."""
        content = self._cells.combine_chunks().buffers()[2].to_pybytes()
        return "".join(sign for sign in ".," if sign.encode() in content)

    def marks_shown(self) -> set[str]:
        # The first few cells nearly always settle it.
        proven = marks_shown(self._cells[:_FIRST_CELLS].to_pylist())
        if proven and len(self.signs) == 1:
            return proven
        telling = pc.invert(pc.match_substring_regex(self._cells, _EITHER_MARK))
        return marks_shown(self._cells.filter(telling).unique().to_pylist())

    def plain_numbers(self, rows: Integers, mark: str | None) -> Floats:
        """NaN where a cell is not written as a program would write a number."""
        cells = self._take(rows)
        if pc.any(blank := pc.is_in(cells, pa.array(BLANK_NUMBERS))).as_py():
            cells = pc.if_else(blank, None, cells)
        if mark != "." and "." in self.signs:
            cells = pc.if_else(pc.match_substring(cells, "."), None, cells)
        if mark == ",":
            cells = pc.replace_substring(cells, ",", ".")
        try:
            numbers = cells.cast(pa.float64())
        except pa.ArrowInvalid:
            cells = pc.ascii_trim_whitespace(cells)
            plain = pc.match_substring_regex(cells, _PLAIN)
            numbers = pc.if_else(plain, cells, None).cast(pa.float64())
        return np.require(numbers.to_numpy(), requirements="W")


class TypedCells:
    def __init__(self, cells: pd.Series) -> None:
        self._cells = cells.array
        self._numeric = cells.dtype.kind in "biuf"

    def distinct(self, rows: Integers) -> Distinct:
        cells = self._cells.take(rows)
        try:
            codes, found = cells.factorize()
        except (TypeError, NotImplementedError):
            # Lists and the like cannot be hashed, but can still be shown in a message.
            codes, found = pd.factorize(np.array(list(map(str, cells)), dtype=object))
        if (blank := codes < 0).any():
            return np.where(blank, len(found), codes), [*found.tolist(), None]
        return codes, found.tolist()

    def series(self, rows: Integers) -> pd.Series:
        return pd.Series(self._cells.take(rows)).infer_objects()

    @cached_property
    def _texts(self) -> list[str]:
        cells = [] if self._numeric else self.distinct(np.arange(len(self._cells)))[1]
        return [cell for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell)]

    @property
    def signs(self) -> str:
        return "".join(sign for sign in ".," if any(sign in text for text in self._texts))

    def marks_shown(self) -> set[str]:
        return marks_shown(self._texts)

    def plain_numbers(self, rows: Integers, mark: str | None) -> Floats:
        """NaN where a cell is not stored as a number."""
        cells = self._cells.take(rows)
        if self._numeric:
            return np.require(cells.to_numpy(np.float64, na_value=np.nan), requirements="W")
        return np.array([cell if isinstance(cell, float) else np.nan for cell in cells.tolist()])


Cells = NumberCells | TextCells | TypedCells


def cells_of(series: pd.Series) -> Cells:
    if isinstance(series.dtype, pd.StringDtype):
        return TextCells(pa.table({"cells": series})[0])
    # Columns are read later, and must not see changes that the caller makes in the meantime.
    return TypedCells(series.copy())
