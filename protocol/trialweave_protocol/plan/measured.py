"""The options of any method that compares arms on a scale of the analyst's choice."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.plan.base import Options, Variables
from trialweave_protocol.plan.published import AnySpelling
from trialweave_protocol.regression_models import Measure


class Measured(Options):
    measure: Annotated[Measure, AnySpelling] | None = Field(
        default=None, description="How the arms are compared; by default as usual for the outcome."
    )
    horizon: PositiveFloat | None = Field(
        default=None, description="The time at which follow-up is cut, or survival compared."
    )


def at_baseline(plan: Variables, rows: CohortDefinition) -> list[str]:
    """The plan's covariates, less any that is read from these rows' outcome or treatment."""
    assert rows.outcome
    taken = {*rows.outcome.columns, rows.outcome.column, rows.treatment and rows.treatment.column}
    return [name for name, each in plan.covariates.items() if taken.isdisjoint({name, each.column})]
