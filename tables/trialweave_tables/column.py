"""One column of a source, and what its cells mean under its decimal mark, labels and recodes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_tables.cells import Value, fold, is_missing, number_of, readings, text_of
from trialweave_tables.storage import Cells, Distinct

Objects = NDArray[np.object_]

NOT_LISTED = -2


@dataclass(frozen=True)
class Origin:
    """Where cells came from: enough to point at one, and to read the source's numbers."""

    name: str
    titles: Sequence[str]  # of all its columns, read or not
    unit: str
    positions: Integers
    mark: Callable[[], str | None]
    assumed_mark: str = "."  # for a column that has only this sign, where nothing shows more


@dataclass(frozen=True)
class Column:
    name: str
    origin: Origin
    cells: Cells
    value_labels: Mapping[Any, str] = field(default_factory=dict)
    # The column as it was before a recode, and the new value of each old one.
    recoded: "tuple[Column, Mapping[str, Value]] | None" = None
    blanked: Flags | None = None  # the source's rows whose cell does not count

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark, from the column if it shows one, and else from the file."""
        signs = self.cells.signs
        return self._shown_mark or (signs if signs == self.origin.assumed_mark else None)

    @cached_property
    def _shown_mark(self) -> str | None:
        signs = self.cells.signs
        if "." not in signs and "," not in signs:
            return "."
        if proven := self.cells.marks_shown():
            return proven.pop() if len(proven) == 1 else None
        return self.origin.mark()

    def distinct(self, rows: Integers) -> Distinct:
        if self.blanked is not None and (blank := self.blanked[rows]).any():
            shown, cells = self.distinct(rows[~blank])
            codes = np.full(len(rows), len(cells))
            codes[~blank] = shown
            return codes, [*cells, None]
        if self.recoded is None:
            return self.cells.distinct(rows)
        before, mapping = self.recoded
        codes, cells = before.distinct(rows)
        values, found = list(mapping.values()), before.match([[old] for old in mapping], cells)
        pairs = zip(cells, found.tolist(), strict=True)
        return codes, [cell if index < 0 else values[index] for cell, index in pairs]

    def plain_numbers(self, rows: Integers, listed: Iterable[Value] = ()) -> Floats:
        """The numbers that need no closer look; NaN for the rest, and any that may be listed."""
        if self.recoded is None:
            numbers = self.cells.plain_numbers(rows, self.mark)
        else:
            before, mapping = self.recoded
            numbers = before.plain_numbers(rows, mapping)
        if self.blanked is not None:
            numbers[self.blanked[rows]] = np.nan
        if values := list(listed):
            doubts = [number_of(value, mark) for value in values for mark in ".,"]
            doubts += [number_of(code, ".") for code in self.value_labels]
            with np.errstate(over="ignore"):
                numbers[np.isin(numbers.astype(np.float32), np.array(doubts, np.float32))] = np.nan
        return numbers

    def series(self, rows: Integers) -> pd.Series:
        if self.recoded is None and self.blanked is None:
            return self.cells.series(rows)
        codes, cells = self.distinct(rows)
        return pd.Series(np.array(cells, dtype=object)[codes]).infer_objects()

    def number(self, cell: object) -> float:
        return number_of(cell, self.mark)

    def is_ambiguous(self, cell: object, listed: Collection[float] = ()) -> bool:
        """Also where the mark is only assumed, and the other would give a `listed` number."""
        found = readings(text_of(cell)).values()
        if math.isnan(number := self.number(cell)):
            return bool(found)
        return any(other != number and other in listed for other in found) and not self._shown_mark

    def text(self, cell: object) -> str:
        """A cell's canonical text. Ids such as 007 and 1.10 keep their digits."""
        if is_missing(cell):
            return ""
        text = text_of(cell)
        if "," in text or "." in text:
            number = self.number(cell)
            if abs(number) < 2**53 and ("," in text or number.is_integer()):
                return text_of(number)
        return text

    def key(self, cell: object) -> str | float:
        return _key(text_of(cell), self.number(cell))

    def match(self, groups: Sequence[Sequence[Value]], cells: Sequence[Any]) -> Integers:
        """The group that lists each of these cells, by its code or else by its label."""
        exact: dict[str, int] = {}
        loose: dict[str | float, int] = {}
        for index, group in enumerate(groups):
            for value in group:
                exact.setdefault(text_of(value), index)
                key = _listed_key(value)
                loose[key] = index if loose.get(key, index) == index else NOT_LISTED

        def group_of(value: Value) -> int:
            return exact.get(text_of(value), loose.get(_listed_key(value), NOT_LISTED))

        def group_of_cell(cell: object) -> int:
            text = text_of(cell)
            return exact[text] if text in exact else loose.get(self.key(cell), NOT_LISTED)

        labelled = self._match_labelled(group_of)
        found = [labelled[cell] if cell in labelled else group_of_cell(cell) for cell in cells]
        return np.array(found, dtype=np.intp)

    def _match_labelled(self, group_of: Callable[[Value], int]) -> dict[Any, int]:
        labels = self.value_labels
        by_code = {code: group_of(code) for code in labels}
        by_label = {code: group_of(label) for code, label in labels.items()}
        # R saves a factor of 0 and 1 as the codes 1 and 2, so a listed 1 could mean either.
        clashes = [
            label
            for code, label in labels.items()
            if by_label[code] >= 0 and code != number_of(label, ".") in labels
        ]
        if not clashes:
            return {code: by_label[code] if by_code[code] < 0 else by_code[code] for code in labels}
        lead = sum((by_label[code] >= 0) - (by_code[code] >= 0) for code in labels)
        if lead == 0:
            raise InputError(
                f"{self.origin.name}, column {self.name!r}: {clashes[0]!r} is the code of one "
                "value and the label of another. Recode all its values, or remove its labels."
            )
        return by_label if lead > 0 else by_code

    def recode(self, mapping: Mapping[str, Value]) -> Self:
        found = self.match([[old] for old in mapping], list(self.value_labels))
        # An old label must not attach to a new value that happens to equal its code.
        labels = {
            code: label
            for (code, label), index in zip(self.value_labels.items(), found, strict=True)
            if index < 0 and code not in mapping.values()
        }
        return replace(self, value_labels=labels, recoded=(self, mapping), blanked=None)

    def blank(self, rows: Integers) -> Self:
        blanked = np.zeros(len(self.origin.positions), dtype=bool)
        blanked[rows] = True
        return replace(self, blanked=blanked if self.blanked is None else blanked | self.blanked)


def _listed_key(value: Value) -> str | float:
    return _key(text_of(value), number_of(value, "."))


def _key(text: str, number: float) -> str | float:
    """What all spellings of a value have in common."""
    # Beyond 2**53, different ids round to the same float.
    if not abs(number) < 2**53:
        return fold(text)
    # Stata stores 0.1 in single precision, where it is 0.10000000149.
    if not number.is_integer() and float(single := np.float32(number)) == number:
        return float(str(single))
    return number
