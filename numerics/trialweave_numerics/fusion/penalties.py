"""Penalised regression from cross-products alone."""

import numpy as np

from trialweave_protocol.wire import Floats

SCAD_SHAPE = 3.7
_SETTLED = 1e-4  # of the largest threshold


def scad(gram: Floats, cross: Floats, thresholds: Floats, most_steps: int) -> Floats:
    """For each row of thresholds and of `cross`, a minimum of β'Gβ/2 − β'c + Σ SCAD(β).

    By alternating directions from the unpenalised fit, so that all rows share one inverse. The
    steps suit a Gram matrix whose smaller diagonal entries are about 1.
    """
    unit = np.eye(len(gram))
    inverse = np.linalg.inv(gram + unit)
    fits = cross @ np.linalg.inv(gram + 1e-9 * unit) + 0 * thresholds
    start, pulls, reach = cross @ inverse, 0 * fits, SCAD_SHAPE * thresholds
    before, settled = fits + np.inf, _SETTLED * thresholds.max()
    for _ in range(most_steps):
        free = start + (fits - pulls) @ inverse + pulls
        size = np.abs(free)
        limit = np.minimum(np.maximum(reach - size, 0) / (SCAD_SHAPE - 2), thresholds)
        pulls = np.copysign(np.minimum(limit, size), free)
        fits = free - pulls
        if np.abs(free - before).max() < settled:
            break
        before = free
    return fits
