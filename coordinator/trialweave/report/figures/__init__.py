"""Figures, as data that can draw itself at any width. Only drawing imports matplotlib."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet


class Figure(ABC):
    @abstractmethod
    def draw(self, sheet: "Sheet") -> float:
        """Returns the height that it took."""

    @abstractmethod
    def table(self) -> Table:
        """The numbers that are drawn."""

    def pieces(self) -> Sequence["Figure"]:
        """Itself, in pieces that each fit a printed page."""
        return [self]
