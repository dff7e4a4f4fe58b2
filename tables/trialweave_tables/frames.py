"""Sources with typed columns: data frames, Parquet, SAS, Stata and SPSS."""

from collections.abc import Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import number_of, shared_mark, text_of, tidy
from trialweave_tables.column import Column, Origin, distinct
from trialweave_tables.files import check_shape
from trialweave_tables.header import no_rows

# For each suffix, the format's name and its reader in pyreadstat.
STATISTICAL = {
    ".xpt": ("SAS transport", "read_xport"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
}


def read_frame(
    frame: pd.DataFrame, name: str, value_labels: Mapping[str, Mapping[Any, str]] | None = None
) -> list[Column]:
    if frame.empty:
        raise no_rows(name)
    check_shape(name, *frame.shape)
    # A named index is a column that the user has set aside, such as the id.
    levels = [level for level in frame.index.names if level and level not in frame.columns]
    # Columns are read later, and must not see changes that the caller makes in the meantime.
    frame = frame.reset_index(levels) if levels else frame.copy()
    mark = cache(lambda: shared_mark(cells for _, cells in frame.head(1000).items()))
    origin = Origin(name, "row", np.arange(1, len(frame) + 1), mark)
    columns = []
    for title, cells in frame.items():
        labels = {code: tidy(text) for code, text in (value_labels or {}).get(title, {}).items()}
        column = Column(text_of(title), origin, partial(distinct, cells), labels)
        # R stores a factor of 0 and 1 as the codes 1 and 2. Its users mean the labels.
        if any(code != number_of(text, ".") in labels for code, text in labels.items()):
            column = column.recode({text_of(code): text for code, text in labels.items()})
        columns.append(column)
    return columns


def read_statistical(path: Path) -> list[Column]:
    import pyreadstat

    kind, function = STATISTICAL[path.suffix.lower()]
    read = getattr(pyreadstat, function)
    try:
        _, outline = read(path, metadataonly=True)
        check_shape(str(path), outline.number_rows or 1, outline.number_columns)
        # Declared and special missing values arrive as NaN.
        frame, metadata = read(path)
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise unreadable(path, kind, error) from None
    return read_frame(frame, str(path), metadata.variable_value_labels)


def read_parquet(path: Path) -> list[Column]:
    if find_spec("pyarrow") is None:
        raise InputError(
            f"{path} is a Parquet file, which needs pyarrow: pip install 'trialweave[parquet]'."
        )
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_shape(str(path), file.metadata.num_rows, file.metadata.num_columns)
            # Integers with gaps would otherwise become floats, which rounds long ids.
            frame = file.read().to_pandas(integer_object_nulls=True)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise unreadable(path, "Parquet", error) from None
    return read_frame(frame, str(path))


def unreadable(path: Path, kind: str, error: BaseException | str) -> InputError:
    return InputError(
        f"{path} is not a readable {kind} file ({error}). Export it again, or save it as CSV."
    )
