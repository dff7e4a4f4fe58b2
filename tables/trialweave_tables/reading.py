"""Choosing the reader for a source."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables.delimited import read_delimited
from trialweave_tables.files import MOST_BYTES, Source, opening
from trialweave_tables.frames import STATISTICAL, read_frame, read_parquet, read_statistical
from trialweave_tables.r_files import read_r
from trialweave_tables.table import Table
from trialweave_tables.workbooks import read_workbook

_READERS = {
    **dict.fromkeys([".csv", ".tsv"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], read_workbook),
    **dict.fromkeys([".rds", ".rdata", ".rda"], read_r),
    **dict.fromkeys(STATISTICAL, read_statistical),
    ".parquet": read_parquet,
}
SUFFIXES = frozenset(_READERS)


def read_table(
    source: Path | pd.DataFrame,
    expected: Collection[str] = (),
    *,
    name: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    only: bool = False,
    numbers: Collection[str] = (),
    undecided: Collection[str] = (),
) -> Table:
    """Read a data file or a data frame. A file with an unknown suffix is read as CSV.

    `expected` holds column names that the caller hopes for. They help to find the header, the
    separator and the sheet, and some may be absent. With `only`, no others need be kept.
    Of those in `numbers`, the spelling need not be kept, nor of those in `undecided` that plainly
    hold no codes. `name` labels a data frame in messages.
    """
    kept = expected if only else None
    if isinstance(source, pd.DataFrame):
        return read_frame(source, name or "the data frame", kept)
    with opening(path := Path(source), MOST_BYTES):
        read = _READERS.get(path.suffix.lower(), read_delimited)
        if sheet is not None and read not in (read_workbook, read_r):
            raise InputError(f"{path} is not a workbook, so it has no sheets. Remove `sheet`.")
        return read(Source(path, expected, kept, sheet, encoding, numbers, undecided))
