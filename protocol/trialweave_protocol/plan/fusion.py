"""Options and permits of combining trials with an observational site."""

from typing import Literal

from trialweave_protocol.permits import Permit
from trialweave_protocol.plan.base import Options, Variables
from trialweave_protocol.variables import Rows


class Fusion(Options):
    method: Literal["fusion"]
    observational: str

    def rows(self, plan: Variables) -> Rows:
        return self._rows(plan, None, complete=False)

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        raise ValueError("fusion is not available")

    @property
    def most_rounds(self) -> int:
        return 4
