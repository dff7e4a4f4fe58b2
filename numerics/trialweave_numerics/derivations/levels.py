"""The scale of the noise in an ordinal outcome's table, from the trials' sizes."""

from typing import Any

import numpy as np

from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record

# A lopsided centre of three does not set the noise for all, but keeps this much of its own weight.
_LEAST_OF_OWN_WEIGHT = 0.8


def sum_levels(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    overviews = record.roster.answering(permit).values()
    sizes = np.array([each.analysed() for each in overviews], dtype=float).reshape(-1, 2)
    compared = sizes[sizes.all(axis=1)]
    own = 2 * compared[:, ::-1] / compared.sum(axis=1, keepdims=True)
    usual = (own * compared).sum(axis=0) / compared.sum(axis=0).clip(1)
    weights = np.maximum(usual, _LEAST_OF_OWN_WEIGHT * own.max(axis=0, initial=0)).clip(1)
    return {"weights": weights.tolist(), "stratified": len(sizes) > 1 or bool(permit.rows.strata)}
