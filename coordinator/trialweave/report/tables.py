"""Tables of formatted text. The first column names the row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from trialweave.report.formats import Shown

_SHORT = 16  # letters
_LONG_WORD, _PRINTED_LINE = 12, 100  # likewise


def unwieldy(cell: str) -> bool:
    """Whether it has a word that a printed table may have to break."""
    return not isinstance(cell, Shown) and any(len(word) > _LONG_WORD for word in cell.split())


class Blank(str):
    """A place for the authors to fill in, which the page marks."""

    def __new__(cls, what: str) -> Self:
        return super().__new__(cls, f"[Authors: {what}]")


class Aside(str):
    """The name of a row that belongs to the one above it."""


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    totalled: bool = False  # whether the last row sums the others

    @classmethod
    def of(
        cls, headings: Sequence[str], rows: Iterable[Sequence[str]], *, totalled: bool = False
    ) -> Self:
        """Without the columns that are blank throughout."""
        cells = list(rows)
        kept = [0, *(i for i in range(1, len(headings)) if any(row[i] for row in cells))]
        return cls([headings[i] for i in kept], [[row[i] for i in kept] for row in cells], totalled)

    @cached_property
    def numeric(self) -> list[bool]:
        """By column."""
        columns = zip(self.headings, *self.rows, strict=True)
        return [any(isinstance(cell, Shown) for cell in column) for column in columns]

    @property
    def wordy(self) -> bool:
        """Whether it has sentences, which a phone cannot show side by side."""
        cells = (cell for row in self.rows for cell in row[1:] if not isinstance(cell, Shown))
        return any(len(cell) > _SHORT for cell in cells)

    @property
    def crowded(self) -> bool:
        """Whether it would be wider than a printed page, even with its long words broken."""

        def least(cell: str) -> int:
            if isinstance(cell, Shown):
                return len(cell)
            return min(max(map(len, cell.split()), default=0), _LONG_WORD)

        columns = zip(self.headings, *self.rows, strict=True)
        return sum(2 + max(map(least, column)) for column in columns) > _PRINTED_LINE

    def unrounded(self) -> list[tuple[object, ...]]:
        """Headings first, and with a column for each of the numbers that share a cell."""
        columns: list[list[object]] = []
        for heading, *cells in zip(self.headings, *self.rows, strict=True):
            split = [
                cell.numbers if isinstance(cell, Shown) else {"": str(cell)} if cell else {}
                for cell in cells
            ]
            for part in dict.fromkeys(part for each in split for part in each) or [""]:
                name = f"{heading}: {part}" if part else heading
                columns.append([name, *(each.get(part) for each in split)])
        return list(zip(*columns, strict=True))
