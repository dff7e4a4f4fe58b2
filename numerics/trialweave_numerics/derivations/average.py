"""The scales of the average effect's noise."""

from typing import Any

from trialweave_numerics.derivations.describe import outcome_sd, public_axes, smaller_arm
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record


def sum_average(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    overviews = record.roster.answering(permit).values()
    return {
        "axes": public_axes(record, record.permit(Describe, permit.rows)),
        "part": outcome_part(record, permit),
        "smaller_arm": smaller_arm(overviews),
    }


def outcome_part(record: Record, permit: Permit) -> float:
    """One event, or two standard deviations."""
    if permit.rows.kind.has_events:
        return 1.0
    sd = outcome_sd(record.roster.answering(permit).values())
    if sd is None:
        raise Refusal(Code.TOO_SMALL, "no trial is large enough to give the outcome's scale")
    return 2 * sd
