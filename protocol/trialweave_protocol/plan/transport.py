"""Options and permits of transport to a target population."""

from functools import partial
from typing import Literal

from pydantic import Field

from trialweave_protocol.operations.summarise import Evaluate, Summarise
from trialweave_protocol.operations.weigh import MOST_FOLDS, FitArms, Weigh
from trialweave_protocol.permits import Permit, Sites
from trialweave_protocol.plan.base import Names, Options, Variables
from trialweave_protocol.variables import Rows


class Transport(Options):
    method: Literal["transport"]
    target: str
    covariates: Names | None = None
    nuisance: Literal["parametric"] = "parametric"
    weights: Literal["entropy"] = "entropy"
    folds: int = Field(default=5, ge=1, le=MOST_FOLDS)

    @property
    def trial_sites(self) -> Sites:
        return Sites(only=self.sites, without=(self.target,))

    @property
    def target_sites(self) -> Sites:
        return Sites(only=(self.target,))

    @property
    def named_sites(self) -> tuple[str, ...]:
        return (*super().named_sites, self.target)

    @property
    def most_rounds(self) -> int:
        return 2

    def rows(self, plan: Variables) -> Rows:
        rows = self._rows(plan, self.covariates)
        if not rows.covariates:
            raise ValueError("transport needs at least one covariate; add it to [covariates]")
        return rows

    def target_rows(self, plan: Variables) -> Rows:
        return Rows(covariates=self.rows(plan).covariates)

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        trials = partial(Permit.of, analysis=name, rows=self.rows(plan), sites=self.trial_sites)
        target = partial(
            Permit.of, analysis=name, rows=self.target_rows(plan), sites=self.target_sites
        )
        return [
            target(Summarise),
            target(Evaluate),
            trials(Summarise),
            trials(FitArms, recipients=self.target_sites),
            trials(Weigh),
        ]
