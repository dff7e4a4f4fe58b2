"""A table whose columns are read on request, with errors that point at the cell."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_tables.cells import Value, fold, fold_name, is_missing, number_of, readings, text_of
from trialweave_tables.column import NOT_LISTED, Column, Distinct, Objects, digits_of, respelt

_AMBIGUOUS = (
    "is ambiguous: its mark may be a decimal mark or a thousands separator. "
    "Save the column without thousands separators and with a decimal point, or as a workbook."
)
_NOT_A_NUMBER = "is not a finite number. Correct the cell, or list the value under `missing`."
_A_DATE = "is a date, not a number. If a spreadsheet turned a number into it, correct the cell."
_ANOTHER_DATE = "is not written as the listed dates are. Save the column's dates as 2024-03-31."
_GARBLED = (
    "may be a listed value with its letters garbled. Save the file as UTF-8, or give its "
    "`encoding` under [data] in site.toml."
)
_UNCLEAR_LABEL = (
    "lies apart from the other numbers, and its label may stand for a missing value. List it under "
    "`missing` or, if it is a measurement, `recode` it to itself in site.toml."
)
_NO_ANSWER = re.compile(
    r"\W*(\d+\W+)?(missing|unknown|refus|declined to|skipped|inapplicable|prefer not|(dk|na|n/a)$"
    r"|(do ?n.?t|doesn.t|does not) know|no (answer|response|data|information)|not (applicable|asked"
    r"|answered|ascertained|assessed|available|collected|done|known|measured|recorded|reported"
    r"|stated))"
)
_FEWEST_MEASURED = 5  # distinct numbers with no label, below which the labels are a scale's own
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class View(NamedTuple):
    """Some rows of a source's column, under the name that the table gives it."""

    name: str
    column: Column
    rows: Integers

    def distinct(self) -> Distinct:
        return self.column.distinct(self.rows)

    def place(self, row: int) -> str:
        origin = self.column.origin
        return f"{origin.unit} {origin.positions[self.rows[row]]}"

    def require_plain(self) -> None:
        if (column := self.column).stored_as:
            raise InputError(
                f"{column.origin.name}, column {column.name!r} is stored as {column.stored_as}. "
                "Save it as dates, or as plain numbers in the unit that the plan needs."
            )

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
        self, name: str, views: Sequence[View], length: int, titles: Sequence[str] = ()
    ) -> None:
        self.name = name
        self.titles = titles or [view.name for view in views]  # some may not have been read
        self.columns = tuple(view.name for view in views)
        self.views = views
        self._length = length
        self._by_name: dict[str, list[View]] = {}
        for view in views:
            self._by_name.setdefault(fold_name(view.name), []).append(view)

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Table":
        origin = columns[0].origin
        rows = np.arange(len(origin.positions))
        views = [View(column.name, column, rows) for column in columns]
        return cls(origin.name, views, len(rows), origin.titles)

    def __len__(self) -> int:
        return self._length

    def has(self, column: str) -> bool:
        """Whether some column answers to the name. Using it still fails if several do."""
        return fold_name(column) in self._by_name

    def require(self, column: str) -> None:
        self.view(column)

    def take(self, rows: Flags | Integers) -> "Table":
        # Columns of one source share their rows, which a wide table should not copy for each.
        sources = {id(view.rows): view.rows for view in self.views}
        taken = {key: source[rows] for key, source in sources.items()}
        views = [View(name, column, taken[id(own)]) for name, column, own in self.views]
        length = int(rows.sum()) if rows.dtype == bool else len(rows)
        return Table(self.name, views, length, self.titles)

    def numbers(self, column: str, missing: Sequence[Value] = ()) -> Floats:
        """The column as numbers, with NaN where it is missing."""
        view = self.view(column)
        view.require_plain()
        missing = [*missing, *_labelled_missing(view, missing)]
        numbers = view.column.plain_numbers(view.rows, missing)
        rest = ~np.isfinite(numbers)
        if rest.any() and (rest := rest & ~pd.isna(view.column.at(view.rows))).any():
            numbers[rest] = _numbers_by_cell(view._replace(rows=view.rows[rest]), missing)
        return numbers

    def classify(
        self,
        column: str,
        groups: Sequence[Sequence[Value]],
        missing: Sequence[Value] = (),
        *,
        unlisted: str | None = None,
        filtering: bool = False,
    ) -> Integers:
        """The index of each cell's group, -1 if it is missing and -2 if it is in no group.

        Given `unlisted`, a cell in no group is an error whose message ends with that cure.
        When `filtering`, nothing else would show that a quoted code took another, so that is one.
        """
        view = self.view(column)
        source, (codes, cells) = view.column, view.distinct()
        found = source.match([missing, *groups], cells)
        classes = np.where(found == NOT_LISTED, NOT_LISTED, found - 1)
        listed = [text_of(value) for group in groups for value in group]
        numeric = {number for text in listed for number in readings(text).values()}
        absent = {fold(text) for text in listed if not text.isascii()}
        absent -= {fold(text_of(cell)) for cell in cells} if absent else set()
        dated = any(map(_ISO_DATE.fullmatch, listed))
        for index in np.flatnonzero(found == NOT_LISTED):
            if is_missing(cells[index]):
                classes[index] = -1
            elif numeric and source.is_ambiguous(cells[index], numeric):
                raise view.error(codes == index, _AMBIGUOUS)
            elif dated and not _ISO_DATE.fullmatch(text_of(cells[index])):
                raise view.error(codes == index, _ANOTHER_DATE)
            elif source.origin.guessed_encoding and _is_garbled(text_of(cells[index]), absent):
                raise view.error(codes == index, _GARBLED)
            elif unlisted is not None:
                complaint = f"is not a listed value ({_list(listed)}). {unlisted}"
                raise view.error(codes == index, complaint)
        for index in np.flatnonzero(found > 0) if filtering else ():
            if code := _rival_code(source, cells[index], groups[found[index] - 1]):
                raise view.error(
                    codes == index,
                    f"may or may not be the listed code {code!r}. List the code without quotation "
                    "marks to take every spelling, or else `recode` the cell in site.toml.",
                )
        return classes[codes]

    def labels(self, column: str) -> Objects:
        """Each cell's value label, or else its canonical text; "" if it is missing."""
        view = self.view(column)
        source, (codes, cells) = view.column, view.distinct()
        texts = [source.value_labels.get(cell) or source.text(cell) for cell in cells]
        return np.array(texts, dtype=object)[codes]

    def codes(self, column: str) -> Integers:
        """Equal integers for cells that are written alike."""
        return self.view(column).distinct()[0]

    def recode(self, column: str, mapping: Mapping[str, Value]) -> "Table":
        old = self.view(column)
        new = old._replace(column=old.column.recode(mapping))
        views = [new if view is old else view for view in self.views]
        return Table(self.name, views, len(self), self.titles)

    def beside(self, other: "Table") -> "Table":
        """The columns of two tables of the same rows. A name that both have is this one's."""
        own = set(map(fold, self.columns))
        views = [*self.views, *(view for view in other.views if fold(view.name) not in own)]
        name = self.name if self.name == other.name else f"{self.name} joined to {other.name}"
        return Table(name, views, len(self), [*self.titles, *other.titles])

    def to_frame(self) -> pd.DataFrame:
        """The cells as given: text from a text file, and typed values from other sources."""
        cells = [pd.Series(column.at(rows), name=name) for name, column, rows in self.views]
        return pd.concat(cells, axis=1).infer_objects()

    def view(self, column: str) -> View:
        views = self._by_name.get(fold_name(column))
        if not views:
            titles = {fold(title): title for title in self.titles if title}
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
            [view for view in views if text_of(view.name) == text_of(column)]
            or [view for view in views if fold(view.name) == fold(column)]
            or views
        )
        if len(exact) > 1:
            raise InputError(
                f"{self.name} has {len(exact)} columns named {column!r}. "
                "Rename or delete the duplicates."
            )
        return exact[0]


def _is_garbled(text: str, absent: Collection[str]) -> bool:
    """Whether it is a listed value that no cell holds, but for the letters beyond ASCII."""
    pattern = "" if text.isascii() else re.sub(r"[^\0-\x7f]+", ".+", re.escape(fold(text)))
    return any(re.fullmatch(pattern, value) for value in absent)


def _rival_code(source: Column, cell: object, values: Sequence[Value]) -> str | None:
    """The quoted code that a cell matches only as a number, if the two could differ."""
    own = [value for value in values if number_of(value, ".") == source.number(cell)]
    quoted = [value for value in own if isinstance(value, str)]
    if not isinstance(cell, str) or quoted != own or digits_of(cell) in map(digits_of, quoted):
        return None
    # Among codes with decimals, even 250 and 250.0 differ.
    coded = source.spellings.intersection(map(digits_of, quoted)) and any(
        number_of(text, ".") % 1 > 0 for text in source.spellings
    )
    return next((value for value in quoted if coded or respelt(cell, value)), None)


def _labelled_missing(view: View, missing: Sequence[Value]) -> list[Value]:
    """The codes that the file's own labels call missing, in a column that is used as numbers."""
    labels = view.column.value_labels
    unanswered = [code for code, label in labels.items() if _NO_ANSWER.match(fold_name(label))]
    if len(unanswered) < len(labels):
        every = view.column.distinct()[1]
        numbers = (number_of(cell, ".") for cell in every if cell not in labels)
        measured = list(filter(math.isfinite, numbers))
        codes, cells = view.distinct()
        listed = view.column.match([[*missing, *unanswered]], cells) == 0
        for index, cell in enumerate(cells if len(measured) >= _FEWEST_MEASURED else ()):
            # A label such as "90 or older" is a measurement's.
            words = labels.get(cell, "").removeprefix(text_of(cell))
            worded = words and not re.search(r"\d", words)
            if worded and not listed[index] and _lies_apart(number_of(cell, "."), measured):
                raise view.error(codes == index, _UNCLEAR_LABEL)
    return unanswered


def _lies_apart(code: float, measured: Sequence[float]) -> bool:
    low, high = min(measured), max(measured)
    usual = re.fullmatch(r"-?(9+[4-9]|(\d)\2+)", text_of(code))
    return code < 0 <= low or bool(usual and not low - 1 <= code <= high + 1)


def _numbers_by_cell(view: View, missing: Sequence[Value]) -> Floats:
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


def _shorten(text: str) -> str:
    return text if len(text) <= 60 else text[:60] + "…"


def _list(texts: Sequence[str]) -> str:
    return ", ".join(repr(_shorten(text)) for text in texts[:12]) + (", …" if texts[12:] else "")
