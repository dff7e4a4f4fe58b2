"""Options and permits of conditional average treatment effects."""

from typing import Literal

from trialweave_protocol.operations.learn import Borrow, FitEffect, Learner
from trialweave_protocol.operations.surfaces import HIERARCHICAL_CALLS
from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.plan.base import Names, Options, Variables
from trialweave_protocol.variables import Rows


class Cate(Options):
    method: Literal["cate"]
    covariates: Names | None = None
    aggregation: Literal["hierarchical", "tan-forest", "tan-tree"] = "hierarchical"
    learner: Learner = "auto"
    borrowers: Names | None = None

    @property
    def borrowing_sites(self) -> Sites:
        return self.trial_sites if self.borrowers is None else Sites(only=self.borrowers)

    @property
    def named_sites(self) -> tuple[str, ...]:
        return super().named_sites + (self.borrowers or ())

    @property
    def most_rounds(self) -> int:
        return 5 if self.aggregation == "hierarchical" else 2

    def rows(self, plan: Variables) -> Rows:
        return self._rows(plan, self.covariates, complete=False)

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows, borrowers = self.rows(plan), self.borrowing_sites
        if self.aggregation == "hierarchical":
            return [
                Permit.of(request, analysis=name, rows=rows, sites=self.trial_sites, calls=calls)
                for request, calls in HIERARCHICAL_CALLS.items()
            ]
        return [
            Permit.of(
                FitEffect, analysis=name, rows=rows, sites=self.trial_sites, recipients=borrowers
            ),
            Permit.of(Borrow, analysis=name, rows=rows, sites=borrowers),
        ]
