"""The axes on which groups are named."""

from typing import Any

from trialweave_numerics.derivations.describe import public_axes
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record


def fit_allocation(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    return {"axes": public_axes(record)}


sum_allocation = fit_allocation
