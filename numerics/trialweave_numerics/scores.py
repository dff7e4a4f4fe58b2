"""The weights in a person's scores. They depend on covariates alone, and so bias no regression.

A site applies them to its people, and the coordinator to made-up ones.
"""

import numpy as np

from trialweave_numerics.regression import expit
from trialweave_protocol.wire import Floats


def shortened(columns: Floats, reach: float) -> Floats:
    lengths = np.sqrt(np.einsum("ij,ij->i", columns, columns))
    return columns * (reach / np.maximum(lengths, reach))[:, None]


def largest_contrast(chance: Floats) -> Floats:
    return np.maximum(chance, 1 - chance)


def between(limits: tuple[float, float], log_odds: Floats) -> Floats:
    """A bounded outcome's mean, from the log odds of its share of the range."""
    return limits[0] + (limits[1] - limits[0]) * expit(log_odds)


def largest_residual(
    limits: tuple[float, float], mean: Floats, effect: Floats, chance: Floats
) -> Floats:
    """Of a bounded outcome, in either arm."""
    arms, middle = np.array([mean - chance * effect, mean + (1 - chance) * effect]), sum(limits) / 2
    return np.asarray(middle - limits[0] + np.abs(arms - middle).max(axis=0))
