"""A table whose columns are read on request, with errors that point at the cell."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_tables.cells import Value, fold, fold_name, is_missing, readings, text_of, tidy
from trialweave_tables.column import NOT_LISTED, Column, Objects
from trialweave_tables.dates import day_of, serial_of
from trialweave_tables.files import other_readings
from trialweave_tables.storage import Distinct

_AMBIGUOUS = (
    "is ambiguous: its mark may be a decimal mark or a thousands separator. "
    "Save the column without thousands separators and with a decimal point, or as a workbook."
)
_NOT_A_NUMBER = "is not a finite number. Correct the cell, or list the value under `missing`."
_A_DATE = "is a date, not a number. If a spreadsheet turned a number into it, correct the cell."
_ANOTHER_DATE = "is not written as the listed dates are. Save the column's dates as 2024-03-31."
_NOT_A_DATE = (
    "is not a date that can be read in one way only. Correct it, or say how dates are written "
    'under [data], such as date_format = "%d/%m/%Y".'
)
_MIXED_DATES = "are a date and a bare count of days. Format both columns as dates, and save again."
_GARBLED = "is a listed value with its letters garbled. Save the file as UTF-8."
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class _View(NamedTuple):
    """Some rows of a source's column, under the name that the table gives it."""

    name: str
    column: Column
    rows: Integers

    def distinct(self) -> Distinct:
        return self.column.distinct(self.rows)

    def place(self, row: int) -> str:
        origin = self.column.origin
        return f"{origin.unit} {origin.positions[self.rows[row]]}"

    def error(self, faulty: Flags, complaint: str) -> InputError:
        row, column = int(faulty.argmax()), self.column
        _, [cell] = column.distinct(self.rows[[row]])
        shown = repr(_shorten(text_of(cell)))
        if cell in column.value_labels:
            shown += f" ({_shorten(column.value_labels[cell])!r})"
        where = f"{column.origin.name}, column {column.name!r}, {self.place(row)}"
        return InputError(f"{where}: {shown} {complaint}")


class Table:
    def __init__(
        self, name: str, views: Sequence[_View], length: int, titles: Sequence[str] = ()
    ) -> None:
        self.name = name
        self._titles = titles or [view.name for view in views]  # some may not have been read
        self.columns = tuple(view.name for view in views)
        self._views = views
        self._length = length
        self._by_name: dict[str, list[_View]] = {}
        for view in views:
            self._by_name.setdefault(fold_name(view.name), []).append(view)

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Table":
        origin = columns[0].origin
        rows = np.arange(len(origin.positions))
        views = [_View(column.name, column, rows) for column in columns]
        return cls(origin.name, views, len(rows), origin.titles)

    def __len__(self) -> int:
        return self._length

    def has(self, column: str) -> bool:
        """Whether some column answers to the name. Using it still fails if several do."""
        return fold_name(column) in self._by_name

    def require(self, column: str) -> None:
        self._find(column)

    def take(self, rows: Flags | Integers) -> "Table":
        # Columns of one source share their rows, which a wide table should not copy for each.
        sources = {id(view.rows): view.rows for view in self._views}
        taken = {key: source[rows] for key, source in sources.items()}
        views = [_View(name, column, taken[id(own)]) for name, column, own in self._views]
        length = int(rows.sum()) if rows.dtype == bool else len(rows)
        return Table(self.name, views, length, self._titles)

    def numbers(self, column: str, missing: Sequence[Value] = ()) -> Floats:
        """The column as numbers, with NaN where it is missing."""
        view = self._find(column)
        numbers = view.column.plain_numbers(view.rows, missing)
        if (rest := ~np.isfinite(numbers)).any():
            numbers[rest] = _numbers_by_cell(view._replace(rows=view.rows[rest]), missing)
        return numbers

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
        codes, cells = view.distinct()
        found = source.match([missing, *groups], cells)
        classes = np.where(found == NOT_LISTED, NOT_LISTED, found - 1)
        listed = [text_of(value) for group in groups for value in group]
        numeric = {number for text in listed for number in readings(text).values()}
        dated = any(map(_ISO_DATE.fullmatch, listed))
        for index in np.flatnonzero(found == NOT_LISTED):
            if is_missing(cells[index]):
                classes[index] = -1
            elif numeric and source.is_ambiguous(cells[index], numeric):
                raise view.error(codes == index, _AMBIGUOUS)
            elif dated and not _ISO_DATE.fullmatch(text_of(cells[index])):
                raise view.error(codes == index, _ANOTHER_DATE)
            elif _is_garbled(text_of(cells[index]), listed):
                raise view.error(codes == index, _GARBLED)
            elif unlisted is not None:
                complaint = f"is not a listed value ({_list(listed)}). {unlisted}"
                raise view.error(codes == index, complaint)
        return classes[codes]

    def labels(self, column: str) -> Objects:
        """Each cell's value label, or else its canonical text; "" if it is missing."""
        view = self._find(column)
        source = view.column
        codes, cells = view.distinct()
        texts = [source.value_labels.get(cell) or source.text(cell) for cell in cells]
        return np.array(texts, dtype=object)[codes]

    def codes(self, column: str) -> Integers:
        """Equal integers for cells that are written alike."""
        return self._find(column).distinct()[0]

    def days(self, column: str, since: "Table", pattern: str | None) -> Floats:
        """The days since the other table's column of this name; NaN where either is missing."""
        last, first = self._find(column), since._find(column)
        end, end_counted = _days(last, pattern)
        start, start_counted = _days(first, pattern)
        # A bare count may start from 1900, 1904 or 1960, so it is taken only from another.
        if (mixed := (end_counted != start_counted) & ~np.isnan(end - start)).any():
            raise last.error(mixed, f"and {first.column.name!r} {_MIXED_DATES}")
        return end - start

    def recode(self, column: str, mapping: Mapping[str, Value]) -> "Table":
        view = self._find(column)
        return self._with(view, view.column.recode(mapping))

    def blank(self, column: str, rows: Flags) -> "Table":
        view = self._find(column)
        return self._with(view, view.column.blank(view.rows[rows]))

    def _with(self, old: _View, column: Column) -> "Table":
        views = [view._replace(column=column) if view is old else view for view in self._views]
        return Table(self.name, views, len(self), self._titles)

    def select(self, columns: Mapping[str, str]) -> "Table":
        """The columns that the mapping's values name, under its keys."""
        views = [self._find(old)._replace(name=new) for new, old in columns.items()]
        return Table(self.name, views, len(self))

    def made_of(self, parts: Sequence["Table"]) -> "Table":
        """These rows, with the parts' columns in place of their own."""
        return Table(self.name, [view for part in parts for view in part._views], len(self))

    def pairs(self, other: "Table", on: str) -> tuple[Integers, Integers]:
        """The rows of this table and of the other that share an id, in this one's order."""
        views = [self._find(on), other._find(on)]
        left, right = map(_unique_ids, views)
        if not left.keys() <= right.keys():
            # A spreadsheet turns 007 into 7, so spelling counts only where it tells two ids apart.
            loose = [_loose_ids(view) for view in views]
            if list(map(len, loose)) == [len(left), len(right)]:
                left, right = loose
        pairs = np.array([(row, right[key]) for key, row in left.items() if key in right])
        if not len(pairs):
            raise InputError(
                f"{self.name} and {other.name} have no value of {on!r} in common. "
                "Check that both write their ids alike, and that the filters keep some rows."
            )
        return pairs[:, 0], pairs[:, 1]

    def beside(self, other: "Table") -> "Table":
        """The columns of two tables of the same rows. A name that both have is this one's."""
        own = set(map(fold, self.columns))
        views = [*self._views, *(view for view in other._views if fold(view.name) not in own)]
        name = self.name if self.name == other.name else f"{self.name} joined to {other.name}"
        return Table(name, views, len(self), [*self._titles, *other._titles])

    def to_frame(self) -> pd.DataFrame:
        """The cells as given: text from a text file, and typed values from other sources."""
        cells = {index: view.column.series(view.rows) for index, view in enumerate(self._views)}
        return pd.DataFrame(cells, index=range(len(self))).set_axis(list(self.columns), axis=1)

    def _find(self, column: str) -> _View:
        views = self._by_name.get(fold_name(column))
        if not views:
            titles = {fold(title): title for title in self._titles if title}
            near = get_close_matches(fold(column), titles, n=1)
            hint = (
                f"Did you mean {titles[near[0]]!r}?"
                if near
                else f"Its columns are {_list(list(titles.values()))}."
            )
            raise InputError(
                f"{self.name} has no column {column!r}: it is not collected there. {hint}"
            )
        exact = (
            [view for view in views if tidy(view.name) == tidy(column)]
            or [view for view in views if fold(view.name) == fold(column)]
            or views
        )
        if len(exact) > 1:
            raise InputError(
                f"{self.name} has {len(exact)} columns named {column!r}. "
                "Rename or delete the duplicates."
            )
        return exact[0]


def _is_garbled(text: str, listed: Sequence[str]) -> bool:
    """A filter would silently pass over such a cell."""
    foreign = set() if text.isascii() else {fold(each) for each in listed if not each.isascii()}
    return bool(foreign and foreign.intersection(map(fold, other_readings(text))))


def _numbers_by_cell(view: _View, missing: Sequence[Value]) -> Floats:
    source = view.column
    codes, cells = view.distinct()
    numbers = np.array([source.number(cell) for cell in cells])
    declared = source.match([missing], cells) == 0 if missing else np.zeros(len(cells), dtype=bool)
    for index in np.flatnonzero(~np.isfinite(numbers) & ~declared):
        if not is_missing(cell := cells[index]):
            complaint = _A_DATE if isinstance(cell, date) else _NOT_A_NUMBER
            raise view.error(codes == index, _AMBIGUOUS if source.is_ambiguous(cell) else complaint)
    numbers[declared] = np.nan
    return numbers[codes]


def _days(view: _View, pattern: str | None) -> tuple[Floats, Flags]:
    """Each row's day, and whether it is a bare count of days."""
    codes, cells = view.distinct()
    days, counted = np.full(len(cells), np.nan), np.zeros(len(cells), dtype=bool)
    for index, cell in enumerate(cells):
        if (day := day_of(cell, pattern)) is not None:
            days[index] = day
        elif (serial := serial_of(cell)) is not None:
            days[index], counted[index] = serial, True
        elif not is_missing(cell):
            raise view.error(codes == index, _NOT_A_DATE)
    return days[codes], counted[codes]


def _loose_ids(view: _View) -> dict[str | float, int]:
    codes, cells = view.distinct()
    return {view.column.key(cells[code]): row for row, code in enumerate(codes.tolist())}


def _unique_ids(view: _View) -> dict[str | float, int]:
    """The row of each id."""
    rows: dict[str | float, int] = {}
    codes, cells = view.distinct()
    for row, code in enumerate(codes.tolist()):
        text = view.column.text(cells[code])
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
