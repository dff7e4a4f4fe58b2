"""Secret noise, of a quarter of one person's part, for sums that could be solved for small counts.

Seventeen digits of a sum of known functions of a few counts give those counts away. The noise
moves an estimate by about 0.25/√n of its standard error.
"""

import numpy as np

from trialweave_numerics.likelihoods import square_root
from trialweave_protocol.wire import Floats

_COARSENESS = 0.25


def coarse_products(products: Floats, units: int, random: np.random.Generator) -> Floats:
    """Of a sum of outer products over `units` people or clusters, or of its inverse.

    The noise is on the whitened scale, so it suits any scaling and keeps exact zeros.
    """
    root = square_root(products)
    noise = np.triu(random.normal(0, _COARSENESS / units, (len(root), len(root))))
    return root.T @ (np.eye(len(root)) + noise + np.triu(noise, 1).T) @ root


def coarse_values(
    values: Floats, covariance: Floats, people: int, random: np.random.Generator
) -> Floats:
    """Of estimates or means with this sampling covariance."""
    root = square_root(covariance)
    return values + random.normal(0, _COARSENESS / np.sqrt(people), len(root)) @ root
