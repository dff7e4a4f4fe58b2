"""A table whose columns are read on request, with errors that point at the cell."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_tables.cells import Value, fold, is_missing, readings, text_of, tidy
from trialweave_tables.column import NOT_LISTED, Column, Objects

_AMBIGUOUS = (
    "is ambiguous: its mark may be a decimal mark or a thousands separator. "
    "Save the column without thousands separators and with a decimal point, or as a workbook."
)
_NOT_A_NUMBER = "is not a finite number. Correct the cell, or list the value under `missing`."


class _View(NamedTuple):
    """Some rows of a source's column, under the name that the table gives it."""

    name: str
    column: Column
    rows: Integers

    def distinct(self) -> tuple[Integers, Integers]:
        """The codes of the cells in these rows, and each row's index among them."""
        inverse, codes = pd.factorize(self.column.codes[self.rows])
        return codes, inverse

    def place(self, row: int) -> str:
        origin = self.column.origin
        return f"{origin.unit} {origin.positions[self.rows[row]]}"

    def error(self, faulty: Flags, complaint: str) -> InputError:
        row, column = int(faulty.argmax()), self.column
        cell = column.cells[column.codes[self.rows[row]]]
        shown = repr(_shorten(text_of(cell)))
        if cell in column.value_labels:
            shown += f" ({_shorten(column.value_labels[cell])!r})"
        where = f"{column.origin.name}, column {column.name!r}, {self.place(row)}"
        return InputError(f"{where}: {shown} {complaint}")


class Table:
    def __init__(self, name: str, views: Sequence[_View], length: int) -> None:
        self.name = name
        self.columns = tuple(view.name for view in views)
        self._views = views
        self._length = length
        self._by_name: dict[str, list[_View]] = {}
        for view in views:
            self._by_name.setdefault(fold(view.name), []).append(view)

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Table":
        origin = columns[0].origin
        rows = np.arange(len(origin.positions))
        return cls(origin.name, [_View(column.name, column, rows) for column in columns], len(rows))

    def __len__(self) -> int:
        return self._length

    def has(self, column: str) -> bool:
        """Whether some column answers to the name. Using it still fails if several do."""
        return fold(column) in self._by_name

    def require(self, column: str) -> None:
        self._find(column)

    def take(self, rows: Flags | Integers) -> "Table":
        # Columns of one source share their rows, which a wide table should not copy for each.
        sources = {id(view.rows): view.rows for view in self._views}
        taken = {key: source[rows] for key, source in sources.items()}
        views = [view._replace(rows=taken[id(view.rows)]) for view in self._views]
        return Table(self.name, views, len(np.arange(len(self))[rows]))

    def numbers(self, column: str, missing: Sequence[Value] = ()) -> Floats:
        """The column as numbers, with NaN where it is missing."""
        view = self._find(column)
        source = view.column
        plain = None if missing else source.plain_numbers()
        if plain is not None and not np.isinf(plain).any():
            return plain[view.rows]
        codes, inverse = view.distinct()
        numbers = source.numbers[codes]
        declared = np.zeros(len(codes), dtype=bool)
        if missing:
            declared = source.match([missing], codes) == 0
        for index in np.flatnonzero(~np.isfinite(numbers) & ~declared):
            code = codes[index]
            if not is_missing(source.cells[code]):
                complaint = _AMBIGUOUS if source.is_ambiguous(code) else _NOT_A_NUMBER
                raise view.error(inverse == index, complaint)
        numbers[declared] = np.nan
        return numbers[inverse]

    def classify(
        self,
        column: str,
        groups: Sequence[Sequence[Value]],
        missing: Sequence[Value] = (),
        *,
        unlisted: str | None = None,
    ) -> Integers:
        """The index of each cell's group, -1 if it is missing and -2 if it is in no group.

        Given `unlisted`, a cell in no group is an error whose message ends with that cure.
        """
        view = self._find(column)
        source = view.column
        codes, inverse = view.distinct()
        found = source.match([missing, *groups], codes)
        classes = np.where(found == NOT_LISTED, NOT_LISTED, found - 1)
        numeric = any(readings(text_of(value)) for group in groups for value in group)
        for index in np.flatnonzero(found == NOT_LISTED):
            if is_missing(source.cells[codes[index]]):
                classes[index] = -1
            elif numeric and source.is_ambiguous(codes[index]):
                raise view.error(inverse == index, _AMBIGUOUS)
            elif unlisted is not None:
                listed = _list([text_of(value) for group in groups for value in group])
                raise view.error(inverse == index, f"is not a listed value ({listed}). {unlisted}")
        return classes[inverse]

    def labels(self, column: str) -> Objects:
        """Each cell's value label, or else its canonical text; "" if it is missing."""
        view = self._find(column)
        source = view.column
        codes, inverse = view.distinct()
        texts = [
            source.value_labels.get(source.cells[code]) or source.text(code)
            for code in codes.tolist()
        ]
        return np.array(texts, dtype=object)[inverse]

    def recode(self, column: str, mapping: Mapping[str, Value]) -> "Table":
        old = self._find(column)
        new = old._replace(column=old.column.recode(mapping))
        return Table(self.name, [new if view is old else view for view in self._views], len(self))

    def select(self, columns: Mapping[str, str]) -> "Table":
        """The columns that the mapping's values name, under its keys."""
        views = [self._find(old)._replace(name=new) for new, old in columns.items()]
        return Table(self.name, views, len(self))

    def join(self, other: "Table", on: str) -> "Table":
        """The rows whose id is in both tables. A column that both have is taken from this one."""
        views = [self._find(on), other._find(on)]
        exact = [_unique_ids(view) for view in views]
        # A spreadsheet turns 007 into 7, so spelling counts only where it tells two ids apart.
        loose = [
            {view.column.key(view.column.codes[view.rows[row]]): row for row in ids.values()}
            for view, ids in zip(views, exact, strict=True)
        ]
        left, right = loose if list(map(len, loose)) == list(map(len, exact)) else exact
        pairs = np.array([(row, right[key]) for key, row in left.items() if key in right])
        if not len(pairs):
            raise InputError(
                f"{self.name} and {other.name} have no value of {on!r} in common. "
                "Check that both write their ids alike, and that the filters keep some rows."
            )
        added = [view for view in other.take(pairs[:, 1])._views if not self.has(view.name)]
        views = [*self.take(pairs[:, 0])._views, *added]
        return Table(f"{self.name} joined to {other.name}", views, len(pairs))

    def to_frame(self) -> pd.DataFrame:
        """The cells as given: text from a text file, and typed values from other sources."""
        cells = {
            index: pd.Series([*column.cells[:-1], None], dtype=object)
            .take(column.codes[rows])
            .reset_index(drop=True)
            .infer_objects()
            for index, (_, column, rows) in enumerate(self._views)
        }
        return pd.DataFrame(cells, index=range(len(self))).set_axis(list(self.columns), axis=1)

    def _find(self, column: str) -> _View:
        views = self._by_name.get(fold(column))
        if not views:
            near = get_close_matches(fold(column), self._by_name, n=1)
            hint = (
                f"Did you mean {self._by_name[near[0]][0].name!r}?"
                if near
                else f"Its columns are {_list(self.columns)}."
            )
            raise InputError(
                f"{self.name} has no column {column!r}: it is not collected there. {hint}"
            )
        exact = [view for view in views if tidy(view.name) == tidy(column)] or views
        if len(exact) > 1:
            raise InputError(
                f"{self.name} has {len(exact)} columns named {column!r}. "
                "Rename or delete the duplicates."
            )
        return exact[0]


def _unique_ids(view: _View) -> dict[str | float, int]:
    """The row of each id."""
    rows: dict[str | float, int] = {}
    for row, code in enumerate(view.column.codes[view.rows].tolist()):
        text = view.column.text(code)
        if not text or rows.setdefault(text, row) != row:
            complaint = f"is a duplicate of {view.place(rows[text])}" if text else "is not an id"
            raise view.error(
                np.arange(len(view.rows)) == row,
                f"{complaint}. A join needs one row for each id: filter or correct the rows.",
            )
    return rows


def _shorten(text: str) -> str:
    return text if len(text) <= 60 else text[:60] + "…"


def _list(texts: Sequence[str]) -> str:
    return ", ".join(repr(_shorten(text)) for text in texts[:12]) + (", …" if texts[12:] else "")
