"""The options of methods that estimate a difference between the arms' means."""

from collections.abc import Sequence
from typing import ClassVar

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.plan.base import Variables
from trialweave_protocol.plan.measured import Measured
from trialweave_protocol.regression_models import Measure, Model


class Differences(Measured):
    """They take any type of outcome, as one number for each person."""

    preferred: ClassVar[Measure | None] = None  # to the outcome's first, if it is on offer

    def _scored_rows(
        self, plan: Variables, covariates: Sequence[str] | None, moderators: Sequence[str] = ()
    ) -> CohortDefinition:
        rows = self._rows(plan, covariates, moderators=moderators, horizon=self.horizon)
        assert rows.outcome
        if rows.kind.has_follow_up and self.horizon is None:
            raise ValueError("a survival outcome needs `horizon`, in the outcome's unit of time")
        offered = rows.kind.differences(rows.outcome)
        if self.measure not in (None, *offered):
            raise ValueError(f"this outcome's measure is {' or '.join(map(repr, offered))}")
        prefers = self.preferred in offered and not rows.outcome.competing
        measure = self.measure or (self.preferred if prefers else offered[0])
        if len(offered) == 1:
            return rows
        return rows.model_copy(update={"model": Model(measure=measure, horizon=self.horizon)})
