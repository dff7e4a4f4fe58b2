"""One titled figure or table of the report."""

from dataclasses import dataclass
from typing import Any

from trialweave.report.figures import Figure
from trialweave.report.tables import Table

LONG = 12  # rows; a longer table that the findings do not rest on starts closed


@dataclass(frozen=True)
class Part:
    title: str
    content: Figure | Table
    caption: str = ""
    closed: bool = False  # on a screen, until it is asked for; it always prints
    caution: str = ""
    beside: bool = False  # whether a key figure is small enough to stand beside the findings


def extra(source: object, field: str) -> Any:
    """A field that only some estimates, trials or options have, or None."""
    return getattr(source, field, None)
