"""Sources with typed columns: data frames, Parquet, SAS, Stata and SPSS."""

import mmap
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import shared_mark, text_of, tidy
from trialweave_tables.column import Column, Origin
from trialweave_tables.dates import as_dates, unit_of
from trialweave_tables.files import Source, check_shape, encoding_of, no_rows, parsing
from trialweave_tables.layout import SAMPLED_ROWS, chosen
from trialweave_tables.table import Table

# For each suffix, the program and its reader in pyreadstat.
STATISTICAL = {
    ".xpt": ("SAS", "read_xport"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
}
_COPIES_AT_ONCE = pd.__version__.startswith("2.")  # later versions copy when either side writes
_NEXT_MEMBER = b"HEADER RECORD*******MEMB"


class Typed(NamedTuple):
    cells: Any
    labels: Mapping[Any, str] = {}
    stored_as: str = ""


def table_of(
    name: str, titles: Sequence[str], read: Sequence[tuple[str, Typed]], guessed: bool = False
) -> Table:
    if not read or not (n_rows := len(read[0][1].cells)):
        raise no_rows(name)
    texts = [own.cells for _, own in read if own.cells.dtype.kind not in "iuf"]
    mark = cache(lambda: shared_mark(cells.head(SAMPLED_ROWS) for cells in texts))
    origin = Origin(name, titles, "row", pd.RangeIndex(1, n_rows + 1), mark, ".", guessed)
    return Table.of([Column(text_of(title), origin, *own) for title, own in read])


def read_frame(frame: pd.DataFrame, name: str, only: Collection[str] | None) -> Table:
    check_shape(name, *frame.shape)
    # A named index is a column that the user has set aside, such as the id.
    if levels := [level for level in frame.index.names if level and level not in frame.columns]:
        frame = frame.reset_index(levels)
    titles = list(map(text_of, frame.columns))
    # Columns are read later, and must not see changes that the caller makes in the meantime.
    read = frame.iloc[:, chosen(titles, only)].copy(deep=_COPIES_AT_ONCE)
    return table_of(name, titles, [(title, Typed(cells)) for title, cells in read.items()])


def read_parquet(source: Source) -> Table:
    from pyarrow.parquet import ParquetFile

    with parsing(path := source.path, "Parquet"), ParquetFile(path) as file:
        check_shape(str(path), file.metadata.num_rows, file.metadata.num_columns)
        titles = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
        read = file.read([titles[i] for i in chosen(titles, source.only)], use_threads=False)
        # Integers with gaps would otherwise become floats, which rounds long ids.
        frame = read.to_pandas(integer_object_nulls=True, ignore_metadata=True, use_threads=False)
    # Without pandas' own metadata, a period arrives as a bare count of months or quarters.
    periods = [f.name for f in read.schema if "pandas.period" in f"{f.type} {f.metadata}"]
    units = dict.fromkeys(periods, "a count of periods")
    columns = [(name, Typed(own, {}, units.get(name, ""))) for name, own in frame.items()]
    return table_of(str(path), titles, columns)


def read_statistical(source: Source) -> Table:
    import pyreadstat

    path, only, encoding = source.path, source.only, source.encoding
    program, function = STATISTICAL[path.suffix.lower()]
    is_transport = function == "read_xport"
    # A transport file records no encoding. Latin-1 hands over the bytes of its text unchanged.
    read = partial(
        getattr(pyreadstat, function),
        path,
        encoding="ISO-8859-1" if is_transport else encoding,
        disable_datetime_conversion=True,
    )
    with parsing(path, program):
        if is_transport:
            _check_transport(path)
        _, outline = read(metadataonly=True)
        check_shape(str(path), outline.number_rows or 1, outline.number_columns)
        titles = outline.column_names
        # Declared and special missing values arrive as NaN.
        frame, metadata = read(usecols=[titles[index] for index in chosen(titles, only)])
    guessed = is_transport and _decode(frame, path, encoding)
    columns = []
    for title, cells in frame.items():
        unit = unit_of(program, metadata.original_variable_types.get(title) or "")
        labels = {c: tidy(t) for c, t in metadata.variable_value_labels.get(title, {}).items()}
        own = Typed(cells, labels, unit) if isinstance(unit, str) else Typed(as_dates(cells, *unit))
        columns.append((title, own))
    return table_of(str(path), titles, columns, guessed)


def _check_transport(path: Path) -> None:
    # The format records no row count, but is always made of whole 80-byte cards.
    if path.stat().st_size % 80:
        raise ValueError("it is cut short, or in another format")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_NEXT_MEMBER) != content.rfind(_NEXT_MEMBER):
            raise InputError(f"{path} holds several data sets. Export each to a file of its own.")


def _decode(frame: pd.DataFrame, path: Path, encoding: str | None) -> bool:
    """Whether the encoding was a guess."""
    columns = frame.select_dtypes(exclude="number").items()
    found = {cell for _, cells in columns for cell in cells.unique() if isinstance(cell, str)}
    raw = {text: text.encode("latin-1") for text in found if not text.isascii()}
    taken = encoding or encoding_of(b"\n".join([b" ", *sorted(raw.values())]), path)
    frame.replace({text: cell.decode(taken) for text, cell in raw.items()}, inplace=True)
    return not encoding and not taken.startswith("utf")
