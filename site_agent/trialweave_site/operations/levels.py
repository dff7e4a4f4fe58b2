"""A trial's part of an ordinal outcome's table. It leaves only inside the masked total."""

import numpy as np

from trialweave_protocol.operations.levels import SumLevels
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import Total


def sum_levels(request: SumLevels, cohort: Cohort) -> Total:
    counts = np.zeros((cohort.stratum.max() + 1, 2, request.cuts + 1))
    np.add.at(counts, (cohort.stratum, cohort.arm, cohort.outcome.astype(np.intp)), 1)
    sizes = counts.sum(axis=2)
    weights = 2 * sizes.prod(axis=1) / sizes.sum(axis=1).clip(1)
    shares = counts / sizes.clip(1)[:, :, None]
    overlaps = weights @ (shares.cumsum(axis=2)[:, :, :-1] - 0.5).prod(axis=1)
    table = np.tensordot(weights, shares, 1)
    return Total(np.append(table, overlaps[: request.cuts * request.stratified]))
