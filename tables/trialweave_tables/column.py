"""One column of a source. It is parsed on first use, once for each distinct cell."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Floats, Integers
from trialweave_tables.cells import (
    Value,
    fold,
    is_missing,
    marks_shown,
    number_of,
    readings,
    text_of,
)

Objects = NDArray[np.object_]
Distinct = tuple[Integers, list[Any]]

NOT_LISTED = -2


@dataclass(frozen=True)
class Origin:
    """Where cells came from: enough to point at one, and to read the source's numbers."""

    name: str
    unit: str
    positions: Integers
    mark: Callable[[], str | None]
    assumed_mark: str | None = "."


def distinct(cells: Any) -> Distinct:
    """Each row's index into the distinct cells. Rows with no value get -1."""
    try:
        codes, found = pd.factorize(cells)
    except TypeError:
        # Lists and the like cannot be hashed, but can still be shown in a message.
        codes, found = pd.factorize(cells.astype(str))
    return codes, found.tolist()


@dataclass(frozen=True)
class Column:
    name: str
    origin: Origin
    load: Callable[[], Distinct]
    value_labels: Mapping[Any, str] = field(default_factory=dict)
    # A short cut to each row's number, which gives None unless all are plain or blank.
    plain_numbers: Callable[[], Floats | None] = field(default=lambda: None)

    @cached_property
    def _loaded(self) -> Distinct:
        return self.load()

    @property
    def codes(self) -> Integers:
        return self._loaded[0]

    @cached_property
    def cells(self) -> list[Any]:
        """The distinct cells, ending in a blank for the code -1 to find."""
        return [*self._loaded[1], ""]

    @cached_property
    def numbers(self) -> Floats:
        """The number in each distinct cell, or NaN."""
        texts = [cell for cell in self.cells if isinstance(cell, str)]
        joined = "".join(texts)
        mark: str | None = "."
        if "," in joined or "." in joined:
            mark = self._decimal_mark(texts, "," in joined, "." in joined)
        # Python's own parser is exact and quick, but would take 1_2 for twelve.
        plain = mark == "." and "_" not in joined
        numbers = []
        for cell in self.cells:
            try:
                numbers.append(float(cell) if plain else number_of(cell, mark))
            except (ValueError, TypeError, OverflowError):
                numbers.append(number_of(cell, mark))
        return np.array(numbers)

    def _decimal_mark(self, texts: list[str], has_comma: bool, has_point: bool) -> str | None:
        # The first few cells nearly always settle it.
        proven = marks_shown(texts[:20])
        if not proven or (has_comma and has_point):
            proven = marks_shown(texts)
        if proven:
            return proven.pop() if len(proven) == 1 else None
        return self.origin.mark() or (None if has_comma else self.origin.assumed_mark)

    def is_ambiguous(self, code: int) -> bool:
        return math.isnan(self.numbers[code]) and bool(readings(text_of(self.cells[code])))

    def text(self, code: int) -> str:
        """A cell's canonical text. Ids such as 007 and 1.10 keep their digits."""
        cell, number = self.cells[code], float(self.numbers[code])
        if is_missing(cell):
            return ""
        text = text_of(cell)
        if abs(number) < 2**53 and ("," in text or ("." in text and number.is_integer())):
            return text_of(number)
        return text

    def key(self, code: int) -> str | float:
        return _key(text_of(self.cells[code]), float(self.numbers[code]))

    def match(self, groups: Sequence[Sequence[Value]], codes: Integers) -> Integers:
        """The group that lists each of these distinct cells, by its code or else by its label."""
        exact: dict[str, int] = {}
        loose: dict[str | float, int] = {}
        for index, group in enumerate(groups):
            for value in group:
                exact.setdefault(text_of(value), index)
                key = _listed_key(value)
                loose[key] = index if loose.get(key, index) == index else NOT_LISTED

        def group_of(value: Value) -> int:
            return exact.get(text_of(value), loose.get(_listed_key(value), NOT_LISTED))

        labelled = self._match_labelled(group_of)
        found = [
            labelled[cell]
            if (cell := self.cells[code]) in labelled
            else exact.get(text_of(cell), loose.get(self.key(code), NOT_LISTED))
            for code in codes.tolist()
        ]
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

    def recode(self, mapping: Mapping[str, Value]) -> "Column":
        values = list(mapping.values())
        found = self.match([[old] for old in mapping], np.arange(len(self.cells))).tolist()
        pairs = list(zip(self.cells, found, strict=True))
        cells = [cell if index < 0 else values[index] for cell, index in pairs]
        # An old label must not attach to a new value that happens to equal its code.
        labels = {
            cell: self.value_labels[cell]
            for cell, index in pairs
            if index < 0 and cell in self.value_labels and cell not in values
        }
        codes = self.codes % len(cells)
        return Column(self.name, self.origin, lambda: (codes, cells), labels)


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
