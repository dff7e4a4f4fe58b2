"""The thresholds of the release rules."""

import sys
from dataclasses import dataclass

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.base import Band
from trialweave_protocol.permits import SMALLEST_CELLS, PolicyName

MOST_LEVERAGE = 0.8
ROWS_PER_MODEL_TERM = 10
ROWS_PER_COEFFICIENT = 5
SMALLEST_WIDE_ROSTER = 3


@dataclass(frozen=True)
class Policy:
    name: PolicyName
    smallest_cell: int

    @property
    def guarded(self) -> bool:
        """Whether the size rules apply."""
        return self.name != "open"

    def require(self, safe: object, problem: str) -> None:
        """One code stands for every size rule, so that a refusal tells little."""
        if self.guarded and not safe:
            raise Refusal(Code.TOO_SMALL, problem)

    def most_columns(self, people: int) -> int:
        """Beyond this many columns, statistics are wide."""
        return people // ROWS_PER_MODEL_TERM if self.guarded else sys.maxsize

    def band(self, count: int) -> Band:
        """Bands double in width, and the lowest includes zero."""
        if not self.guarded:
            return count, count
        low, high = 0, 2 * self.smallest_cell
        while count >= high:
            low, high = high, 2 * high
        return low, high - 1


def tightest(*names: PolicyName) -> Policy:
    name = max(names, key=SMALLEST_CELLS.__getitem__)
    return Policy(name, SMALLEST_CELLS[name])
