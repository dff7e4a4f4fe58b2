"""Quick ridge models of the baseline outcome and the effect, for ranking people."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.learners.linear import Imputer
from trialweave_numerics.samples import Sample
from trialweave_protocol.wire import Floats, Integers

PARTS = 5
_SKETCH_RIDGE = 2.0  # in people
_SCORING_RIDGE = 30.0


class JointFit(NamedTuple):
    baseline: Floats  # coefficients
    effect: Floats
    noise: float


def joint_fit(
    baseline: Floats,
    effect: Floats,
    contrast: Floats,
    outcome: Floats,
    ridge: float = _SKETCH_RIDGE,
) -> JointFit:
    """Of outcome = baseline + contrast × effect, from two designs that start with the intercept."""
    design = np.hstack([baseline, contrast[:, None] * effect])
    spreads = np.concatenate([baseline.var(axis=0), effect.var(axis=0) * contrast.var()])
    gram = design.T @ design
    gram += np.diag(ridge * spreads + 1e-9 * np.diag(gram) + 1e-12)
    level = outcome.mean()
    coefficients = np.linalg.solve(gram, (outcome - level) @ design)
    squares = float(np.square(outcome - level - design @ coefficients).sum())
    noise = squares / max(len(outcome) - design.shape[1], 1)
    coefficients[0] += level
    width = baseline.shape[1]
    return JointFit(coefficients[:width], coefficients[width:], noise)


def sequential_scores(
    sample: Sample, clusters: Integers, random: np.random.Generator
) -> tuple[Integers, Floats, Floats]:
    """Each person's part, and their effect and baseline by the earlier parts. Part 0 has neither.

    Cross-fitted folds would score each other, and their errors would then be correlated.
    """
    units = np.unique(clusters, return_inverse=True)[1]
    part = (random.permutation(units.max() + 1) % PARTS)[units]
    features = sample.features()
    lines = Imputer.of(features).design(features).clip(-3, 3)
    design = np.hstack([lines, np.abs(lines[:, 1:][:, np.ptp(np.abs(lines[:, 1:]), axis=0) > 0])])
    contrast = sample.treatment - sample.propensity
    effect, baseline = np.zeros((2, len(sample)))
    for current in range(1, part.max() + 1):
        past, now = part < current, part == current
        known = design[past]
        fit = joint_fit(known, known, contrast[past], sample.outcome[past], _SCORING_RIDGE)
        effect[now] = design[now] @ fit.effect
        baseline[now] = design[now] @ fit.baseline - sample.propensity[now] * effect[now]
    return part, effect, baseline
