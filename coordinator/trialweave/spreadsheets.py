"""CSV that is safe to open in a spreadsheet."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialweave_tables.cells import readings

_FORMULA = r"^([\s\pZ]*[=+\-@＝＋－＠]|[\t\r])"
_PLAIN_NEGATIVE = r"^-\d+(\.\d+)?$"
# Spreadsheets in some countries split on semicolons or tabs, which would start a new cell.
_NEEDS_QUOTES = r'[",;\t\r\n]'
_BLOCK_ROWS = 100_000
_JOINED_CELLS = 100_000  # at a time, which stay in the processor's cache


def write_csv(frame: pd.DataFrame, stream: TextIO) -> None:
    """Write the columns without the index. Text that would run as a formula gets an apostrophe."""
    write_rows([list(frame.columns)], stream)
    blocks = (
        frame.iloc[start : start + _BLOCK_ROWS] for start in range(0, len(frame), _BLOCK_ROWS)
    )
    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        stream.writelines(chain.from_iterable(threads.map(_lines, blocks)))


def write_rows(rows: Sequence[Sequence[object]], stream: TextIO) -> None:
    """The same for a small table, with all its cells in one pass. None is a blank."""
    cells = pd.Series([cell for row in rows for cell in row], dtype=object)
    fields = iter(_fields(cells).fill_null("").to_pylist())
    stream.write("".join((",".join(islice(fields, len(row))) or '""') + "\n" for row in rows))


def _lines(block: pd.DataFrame) -> list[str]:
    fields = pa.record_batch([_fields(cells) for _, cells in block.items()], [""] * block.shape[1])
    comma, texts = pa.scalar(",", pa.large_string()), []
    for part in pa.table(fields).to_batches(_JOINED_CELLS // len(fields.columns) + 1):
        lines = pc.binary_join_element_wise(*part.columns, comma, null_handling="replace")
        texts.append("".join((line or '""') + "\n" for line in lines.to_pylist()))
    return texts


def _as_text(cells: pd.Series) -> pa.Array:
    return pa.table({"cells": cells})[0].combine_chunks().cast(pa.large_string())


def _fields(cells: pd.Series) -> pa.Array:
    if cells.dtype.kind in "iuf":
        return _as_text(cells)
    texts = _as_text(cells.astype("string"))
    distinct = texts.unique().cast(pa.string())
    guarded = _guarded(distinct)
    if guarded.equals(distinct):
        return texts
    return guarded.cast(texts.type).take(pc.index_in(texts, distinct.cast(texts.type)))


def _guarded(texts: pa.Array) -> pa.Array:
    suspect = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _PLAIN_NEGATIVE)
    )
    if formulas := [text for text in texts.filter(suspect).to_pylist() if not readings(text)]:
        marked = pc.binary_join_element_wise("'", texts, "")
        texts = pc.if_else(pc.is_in(texts, pa.array(formulas)), marked, texts)
    if pc.any(awkward := pc.match_substring_regex(texts, _NEEDS_QUOTES)).as_py():
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
        texts = pc.if_else(awkward, quoted, texts)
    return texts
