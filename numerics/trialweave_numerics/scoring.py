"""Quick ridge models of the baseline outcome and the effect, for ranking people."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.learners.linear import Imputer
from trialweave_numerics.samples import Sample
from trialweave_numerics.tall_matrices import row_blocks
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
    width, level = baseline.shape[1], outcome.mean()
    spreads = np.concatenate([_variances(baseline), _variances(effect) * contrast.var()])
    gram = np.zeros((len(spreads), len(spreads)))
    for rows in row_blocks(len(outcome)):
        block = np.hstack([baseline[rows], contrast[rows, None] * effect[rows]])
        gram += block.T @ block
    gram += np.diag(ridge * spreads + 1e-9 * np.diag(gram) + 1e-12)
    centred = outcome - level
    cross = np.append(centred @ baseline, (contrast * centred) @ effect)
    of_baseline, of_effect = np.split(np.linalg.solve(gram, cross), [width])
    left = centred - baseline @ of_baseline - contrast * (effect @ of_effect)
    of_baseline[0] += level
    return JointFit(of_baseline, of_effect, float(left @ left) / max(len(left) - len(gram), 1))


def _variances(columns: Floats) -> Floats:
    means, blocks = columns.mean(axis=0), row_blocks(len(columns))
    squares = [np.square(columns[rows] - means).sum(axis=0) for rows in blocks]
    return np.sum(squares, axis=0) / len(columns)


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
        effect[now] = (design @ fit.effect)[now]
        baseline[now] = (design @ fit.baseline)[now] - sample.propensity[now] * effect[now]
    return part, effect, baseline
