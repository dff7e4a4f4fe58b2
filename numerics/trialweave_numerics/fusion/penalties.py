"""Penalised regression and its cross-validation, from cross-products alone."""

from collections.abc import Iterator

import numpy as np

from trialweave_numerics.hierarchical.moments import Moments
from trialweave_numerics.likelihoods import square_root
from trialweave_protocol.wire import Floats

FOLDS = 5
SCAD_SHAPE = 3.7
STEPS = 60
_VANISHED = 1e-3  # of a coefficient's threshold


def simulated_folds(
    gram: Floats, cross: Floats, rng: np.random.Generator
) -> Iterator[tuple[Moments, Moments]]:
    """Training and held-out sums, at unit noise, drawn as real folds' are, given their total."""
    root = square_root(gram)
    noise = rng.standard_normal((FOLDS, len(root))) @ root / np.sqrt(FOLDS)
    for part in cross / FOLDS + noise - noise.mean(axis=0):
        yield Moments(gram - gram / FOLDS, cross - part, 0, 0), Moments(gram / FOLDS, part, 0, 0)


def scad(gram: Floats, cross: Floats, thresholds: Floats) -> Floats:
    """For each row of thresholds, a minimum of β'Gβ/2 − β'c + Σ SCAD(β), by repeated ridge fits."""
    unit = np.eye(len(cross))

    def ridge(weights: Floats) -> Floats:
        penalised = gram + (weights + 1e-9)[:, :, None] * unit
        return np.asarray(np.linalg.solve(penalised, cross[:, None]))[:, :, 0]

    fits = ridge(np.zeros_like(thresholds))
    for _ in range(STEPS):
        size = np.abs(fits)
        slopes = np.clip((SCAD_SHAPE * thresholds - size) / (SCAD_SHAPE - 1), 0, thresholds)
        fits = ridge(slopes / (size + 1e-6 * thresholds + 1e-300))
    return np.where(np.abs(fits) < _VANISHED * thresholds, 0, fits)
