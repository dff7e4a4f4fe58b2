"""Options and permits of meta-analysis."""

from typing import Literal

from trialweave_protocol.operations.regress import Regress, Score
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan.base import Names, Options, Variables
from trialweave_protocol.variables import Rows


class TwoStage(Options):
    method: Literal["two-stage"]
    moderators: Names = ()
    adjust: Names = ()
    pooling: Literal["reml", "dl", "common"] = "reml"
    variance: Literal["robust", "model"] = "robust"
    interval: Literal["hksj", "wald"] = "hksj"
    small_sites: Literal["pool", "leave-out"] = "pool"

    @property
    def most_rounds(self) -> int:
        return 1

    def rows(self, plan: Variables) -> Rows:
        return self._rows(plan, self.moderators + self.adjust, moderators=self.moderators)

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        requests = (Regress, Score) if self.small_sites == "pool" else (Regress,)
        rows = self.rows(plan)
        return [
            Permit.of(request, analysis=name, rows=rows, sites=self.trial_sites)
            for request in requests
        ]
