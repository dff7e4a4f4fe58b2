"""The weights in a person's scores. They depend on covariates alone, and so bias no regression.

A site applies them to its people, and the coordinator to made-up ones.
"""

import numpy as np

from trialweave_numerics.regression import expit
from trialweave_protocol.wire import Floats

# Terms lie within ±1, and a request has under 2¹¹ of them. 21 + 21 + 11 bits fit in a float.
GRID_BITS = 21
_ROUNDER = 1.5 * 2.0 ** (52 - GRID_BITS)


def loaded(design: Floats, loadings: Floats) -> Floats:
    """Terms × loadings, on a grid so coarse that no sum is rounded. The design is overwritten.

    Each person's columns are then their own to the last digit, as in `weighted_sum`.
    """
    design += _ROUNDER
    design -= _ROUNDER
    exponents = np.frexp(np.abs(loadings).max(axis=0))[1] - GRID_BITS
    # Transposed, so that each column's values stay together.
    columns = (np.ldexp(loadings, -exponents).round().T @ design.T).T
    columns *= np.ldexp(1.0, exponents)
    return columns


def shortening(columns: Floats, reach: float) -> Floats:
    """The factor that brings each row within the `reach`."""
    return reach / np.maximum(np.sqrt(np.einsum("ij,ij->i", columns, columns)), reach)


def shortened(columns: Floats, reach: float) -> Floats:
    return columns * shortening(columns, reach)[:, None]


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
