"""Sources with typed columns: data frames, Parquet, SAS, Stata and SPSS."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import shared_mark, text_of, tidy
from trialweave_tables.column import Column, Origin
from trialweave_tables.files import check_shape, encoding_of
from trialweave_tables.header import chosen, no_rows
from trialweave_tables.storage import cells_of

# For each suffix, the format's name and its reader in pyreadstat.
STATISTICAL = {
    ".xpt": ("SAS transport", "read_xport"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
}


def read_frame(frame: pd.DataFrame, name: str, only: Collection[str] | None) -> list[Column]:
    check_shape(name, *frame.shape)
    # A named index is a column that the user has set aside, such as the id.
    if levels := [level for level in frame.index.names if level and level not in frame.columns]:
        frame = frame.reset_index(levels)
    titles = list(map(text_of, frame.columns))
    return _columns(frame.iloc[:, chosen(titles, only)], name, titles, {})


def _columns(
    frame: pd.DataFrame,
    name: str,
    titles: Sequence[str],
    value_labels: Mapping[str, Mapping[Any, str]],
) -> list[Column]:
    if frame.empty:
        raise no_rows(name)
    top = frame.head(1000).select_dtypes(exclude="number").copy()
    mark = cache(lambda: shared_mark(cells for _, cells in top.items()))
    origin = Origin(name, titles, "row", np.arange(1, len(frame) + 1), mark)
    columns = []
    for title, cells in frame.items():
        labels = {code: tidy(text) for code, text in value_labels.get(title, {}).items()}
        columns.append(Column(text_of(title), origin, cells_of(cells), labels))
    return columns


def read_statistical(path: Path, only: Collection[str] | None) -> list[Column]:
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
        titles = outline.column_names
        # Declared and special missing values arrive as NaN.
        frame, metadata = read(path, usecols=[titles[index] for index in chosen(titles, only)])
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise unreadable(path, kind, error) from None
    if is_transport:
        _decode(frame)
    return _columns(frame, str(path), titles, metadata.variable_value_labels)


def _decode(frame: pd.DataFrame) -> None:
    columns = frame.select_dtypes(exclude="number").items()
    found = {cell for _, cells in columns for cell in cells.unique() if isinstance(cell, str)}
    if raw := {text: text.encode("latin-1") for text in found if not text.isascii()}:
        encoding = encoding_of(b"\n".join(sorted(raw.values())))
        frame.replace({text: cell.decode(encoding) for text, cell in raw.items()}, inplace=True)


def read_parquet(path: Path, only: Collection[str] | None) -> list[Column]:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            check_shape(str(path), file.metadata.num_rows, file.metadata.num_columns)
            titles = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
            read = file.read([titles[index] for index in chosen(titles, only)], use_threads=False)
        # Integers with gaps would otherwise become floats, which rounds long ids.
        frame = read.to_pandas(integer_object_nulls=True, ignore_metadata=True, use_threads=False)
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(path, "Parquet", error) from None
    return _columns(frame, str(path), titles, {})


def unreadable(path: Path, kind: str, error: BaseException | str) -> InputError:
    return InputError(
        f"{path} is not a readable {kind} file ({error}). Export it again, or save it as CSV."
    )
