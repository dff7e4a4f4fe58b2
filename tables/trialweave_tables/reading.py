"""Choosing the reader for a source."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables.delimited import read_delimited
from trialweave_tables.files import MOST_BYTES, opening
from trialweave_tables.frames import STATISTICAL, read_frame, read_parquet, read_statistical
from trialweave_tables.r_files import R_FILES, read_r
from trialweave_tables.table import Table
from trialweave_tables.workbooks import WORKBOOKS, read_workbook

SUFFIXES = frozenset({".csv", ".tsv", ".parquet", *WORKBOOKS, *STATISTICAL, *R_FILES})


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
    Of those in `numbers`, the spelling need not be kept. Of those in `undecided`, it may be
    left in the file until a level or a label needs it. `name` labels a data frame in messages.
    """
    kept = expected if only else None
    if isinstance(source, pd.DataFrame):
        return Table.of(read_frame(source, name or "the data frame", kept))
    path = Path(source)
    suffix = path.suffix.lower()
    with opening(path, MOST_BYTES):
        if suffix in WORKBOOKS:
            return Table.of(read_workbook(path, expected, kept, sheet))
        if suffix in R_FILES:
            return Table.of(read_r(path, expected, kept, sheet, encoding))
        if sheet is not None:
            raise InputError(f"{path} is not a workbook, so it has no sheets. Remove `sheet`.")
        if suffix in STATISTICAL:
            return Table.of(read_statistical(path, kept, encoding))
        if suffix == ".parquet":
            return Table.of(read_parquet(path, kept))
        return Table.of(read_delimited(path, expected, kept, numbers, undecided, encoding))
