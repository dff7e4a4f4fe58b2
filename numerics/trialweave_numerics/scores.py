"""The weights in a person's scores. They depend on covariates alone, and so bias no regression.

A site applies them to its people, and the coordinator to made-up ones.
"""

import numpy as np

from trialweave_protocol.wire import Floats


def shortened(columns: Floats, reach: float) -> Floats:
    lengths = np.sqrt(np.einsum("ij,ij->i", columns, columns))
    return columns * (reach / np.maximum(lengths, reach))[:, None]


def largest_contrast(chance: Floats) -> Floats:
    return np.maximum(chance, 1 - chance)


def largest_residual(risk: Floats, effect: Floats, chance: Floats) -> Floats:
    """Of a binary outcome, in either arm."""
    arms = np.array([risk - chance * effect, risk + (1 - chance) * effect])
    return np.asarray(0.5 + np.abs(arms - 0.5).max(axis=0))
