"""The data frames in R's .rds and .RData files."""

import warnings
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_tables.cells import fold, fold_name, tidy
from trialweave_tables.dates import as_dates
from trialweave_tables.files import Source, check_shape, not_text, parsing
from trialweave_tables.frames import Typed, table_of
from trialweave_tables.layout import chosen
from trialweave_tables.table import Table

_CLASSES = "factor", "Date", "POSIXct", "difftime", "yearmon", "haven_labelled", "integer64"


def read_r(source: Source) -> Table:
    """The data frame that `sheet` names, or else the one with most of the expected names."""
    path, expected, only, wanted, encoding, *_ = source
    # The parser warns of each class that it passes over, such as a tibble's.
    with parsing(path, "R"), warnings.catch_warnings(action="ignore"):
        frames = _frames(path, encoding)
    names = set(map(fold_name, expected))
    hits = {
        name: len(names.intersection(map(fold_name, titles)))
        for name, (titles, _) in frames.items()
        if fold(name) == fold(wanted or name)
    }
    if len(best := [name for name in hits if hits[name] == max(hits.values())]) != 1:
        raise InputError(
            f"{path} must hold one data frame, or `sheet` must name one. "
            f"It holds {', '.join(map(repr, frames)) or 'none'}."
        )
    titles, vectors = frames[best[0]]
    columns = [(titles[index], _typed(vectors[titles[index]])) for index in chosen(titles, only)]
    if len(lengths := {len(own.cells) for _, own in columns}) > 1:
        raise InputError(f"{path} has a matrix or a table as a column. Give each part a column.")
    check_shape(str(path), max(lengths, default=0), len(titles))
    if any(own.cells.dtype == object and bytes in map(type, own.cells) for _, own in columns):
        raise not_text(path)
    return table_of(str(path), titles, columns)


def _frames(path: Path, encoding: str | None) -> dict[str, tuple[list[str], dict[str, Any]]]:
    """Each one's column names and vectors. A workspace's functions and models are left alone."""
    import rdata

    parsed, kinds = rdata.parser.parse_file(path), rdata.parser.RObjectType
    convert = rdata.conversion.SimpleConverter(
        dict.fromkeys(_CLASSES, _classed),
        default_encoding=encoding or parsed.extra.encoding or "utf_8",
    ).convert
    objects = {} if (node := parsed.object).info.type is kinds.LIST else {path.stem: node}
    while node.info.type is kinds.LIST and node.tag:
        objects[str(convert(node.tag))], node = node.value
    return {
        name: (attributes["names"].tolist(), convert(own))
        for name, own in objects.items()
        if own.info.type is kinds.VEC
        and own.attributes
        and "data.frame" in (attributes := convert(own.attributes)).get("class", ())
    }


def _typed(vector: Any) -> Typed:
    if isinstance(vector, Typed):
        return vector
    # A masked array, as of integers with NA, gives None where it is masked.
    values = vector if isinstance(vector, list) else np.asanyarray(vector).ravel().tolist()
    return Typed(pd.Series(values))


def _classed(vector: Any, attributes: Mapping[str, Any]) -> Typed:
    cells, classes = _typed(vector).cells, attributes["class"]
    if "factor" in classes:
        return Typed(cells.map(dict(enumerate(attributes["levels"].tolist(), 1))))
    if "Date" in classes:
        return Typed(as_dates(cells, datetime(1970, 1, 1), timedelta(days=1)))
    if "POSIXct" in classes:
        # With no zone of its own, R shows it in the computer's.
        name, origin = str(attributes.get("tzone", [""])[0]), datetime(1970, 1, 1, tzinfo=UTC)
        return Typed(
            as_dates(cells, origin, timedelta(seconds=1), ZoneInfo(name) if name else None)
        )
    if "integer64" in classes:
        whole = pd.Series(cells.to_numpy(float).view(np.int64), dtype="Int64")
        return Typed(whole.mask(whole == np.iinfo(np.int64).min))
    if "haven_labelled" in classes:
        if "na_range" in attributes:
            cells = cells.mask(cells.between(*attributes["na_range"]))
        cells = cells.mask(cells.isin(attributes.get("na_values", [])))
        # The parser keeps the names of numbers, but not of text.
        codes: Any = attributes.get("labels")
        labels = codes.to_series() if hasattr(codes, "coords") else {}
        return Typed(cells, {code: tidy(label) for label, code in labels.items()})
    unit = attributes.get("units", ["years"])[0]
    return Typed(cells, {}, "" if unit == "days" else f"a time in {unit}")
