"""Figures. Each draws itself at a given width, for the page, a phone, and its SVG and PDF files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from trialweave.report.figures.drawing import WIDE, Drawing
from trialweave.report.tables import Table


class Figure(ABC):
    @abstractmethod
    def draw(self, width: int) -> Drawing: ...

    @abstractmethod
    def table(self) -> Table:
        """The numbers that are drawn."""

    @cached_property
    def wide(self) -> Drawing:
        return self.draw(WIDE)

    def pieces(self) -> Sequence["Figure"]:
        """Itself, in pieces that each fit a printed page."""
        return [self]
