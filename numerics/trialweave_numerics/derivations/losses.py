"""The axes on which a trial describes its losses."""

from typing import Any

from trialweave_numerics.derivations.describe import outcome_centre, outcome_sd
from trialweave_numerics.derivations.surfaces import fit_own
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record


def fit_losses(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    overviews = record.roster.answering(permit).values()
    # It shares the trial's room with the hierarchical learner's own fit, and with nothing else.
    return fit_own(record, permit, step) | {
        "centre": outcome_centre(permit.rows, overviews),
        "sd": outcome_sd(permit.rows, overviews) or 1.0,
    }
