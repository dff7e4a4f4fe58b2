"""A quick ridge regression for the baseline outcome and the effect together."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.tall_matrices import row_blocks
from trialweave_protocol.wire import Floats

_RIDGE = 2.0  # in people


class JointFit(NamedTuple):
    baseline: Floats  # coefficients
    effect: Floats
    noise: float


def joint_fit(
    baseline: Floats,
    effect: Floats,
    contrast: Floats,
    outcome: Floats,
    ridge: float = _RIDGE,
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
