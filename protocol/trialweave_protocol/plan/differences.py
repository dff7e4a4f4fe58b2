"""The options of methods that estimate a difference between the arms' means."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field, PositiveFloat

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.plan.base import Options, Variables
from trialweave_protocol.plan.published import AnySpelling
from trialweave_protocol.regression_models import Measure, Model


class Differences(Options):
    """They take any type of outcome, as one number for each person."""

    preferred: ClassVar[Measure | None] = None  # to the outcome's first, if it is on offer

    measure: Annotated[Measure, AnySpelling] | None = Field(
        default=None, description="For survival, which difference at the horizon."
    )
    horizon: PositiveFloat | None = Field(
        default=None, description="The time at which survival is compared."
    )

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
