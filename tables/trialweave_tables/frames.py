"""Sources with typed columns: data frames, Parquet, SAS, Stata and SPSS."""

from collections.abc import Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Floats
from trialweave_tables.cells import shared_mark, text_of, tidy
from trialweave_tables.column import Column, Origin, distinct
from trialweave_tables.files import check_shape, encoding_of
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
        load = partial(distinct, cells)
        columns.append(Column(text_of(title), origin, load, labels, partial(_plain, cells)))
    return columns


def _plain(cells: pd.Series) -> Floats | None:
    return cells.to_numpy(np.float64, na_value=np.nan) if cells.dtype.kind in "biuf" else None


def read_statistical(path: Path) -> list[Column]:
    import pyreadstat

    kind, function = STATISTICAL[path.suffix.lower()]
    read = getattr(pyreadstat, function)
    is_transport = function == "read_xport"
    if is_transport:
        # The format records no row count, but is always made of whole 80-byte cards.
        if path.stat().st_size % 80:
            raise unreadable(path, kind, "it is cut short, or in another format")
        # Nor does it record an encoding. Latin-1 hands over the bytes of its text unchanged.
        read = partial(read, encoding="ISO-8859-1")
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
    if is_transport:
        _decode(path, frame)
    return read_frame(frame, str(path), metadata.variable_value_labels)


def _decode(path: Path, frame: pd.DataFrame) -> None:
    columns = frame.select_dtypes(exclude="number").items()
    found = {cell for _, cells in columns for cell in cells.unique() if isinstance(cell, str)}
    if raw := {text: text.encode("latin-1") for text in found if not text.isascii()}:
        encoding = encoding_of(path, b"\n".join(sorted(raw.values())))
        frame.replace({text: cell.decode(encoding) for text, cell in raw.items()}, inplace=True)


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
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(path, "Parquet", error) from None
    return read_frame(frame, str(path))


def unreadable(path: Path, kind: str, error: BaseException | str) -> InputError:
    return InputError(
        f"{path} is not a readable {kind} file ({error}). Export it again, or save it as CSV."
    )
