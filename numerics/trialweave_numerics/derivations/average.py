"""The scales of the average effect's noise."""

from typing import Any

from trialweave_numerics.derivations.describe import outcome_sd, public_axes, smaller_arm, weighting
from trialweave_numerics.follow_up import judged_together
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record


def sum_average(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    overviews = record.roster.answering(permit).values()
    return {
        "axes": public_axes(record, record.permit(Describe, permit.rows.whole)),
        "part": outcome_part(record, permit),
        "smaller_arm": smaller_arm(overviews),
        "small": judged_together(record, permit),
    }


def outcome_part(record: Record, permit: Permit) -> float:
    """One event, or two standard deviations, times the people that an outcome stands for."""
    whole = record.roster.overviews(permit.rows.whole, permit.sites)
    overviews = [whole[name] for name in record.roster.answering(permit)]
    sd = outcome_sd(permit.rows, overviews)
    if sd is None:
        raise Refusal(Code.TOO_SMALL, "no trial is large enough to give the outcome's scale")
    return 2 * sd * weighting(overviews)
