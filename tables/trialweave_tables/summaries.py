"""What a drafted plan is told of a sample file's column."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from trialweave_tables.cells import Value

MOST_LEVELS = 12

Kind = Literal["blank", "number", "text", "date", "unclear"]


@dataclass(frozen=True)
class Summary:
    """One column of one file."""

    kind: Kind
    n: int  # cells that are not missing
    n_distinct: int
    counts: Counter[str] = field(default_factory=Counter)  # by label, where they are few
    missing: tuple[Value, ...] = ()  # among numbers, the words and codes that may stand for none
    spread: float = 0
    least: float = 0
    most: float = 0
