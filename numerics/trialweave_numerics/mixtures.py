"""The best convex combination of many candidates."""

import numpy as np

from trialweave_protocol.wire import Floats

_MOST_STEPS = 5000
_TOLERANCE = 1e-7  # of the largest squared distance between two candidates


def least_mixture(products: Floats, rewards: Floats | float = 0.0) -> Floats:
    """The shares q, from 0 to 1 and summing to 1, that minimise q'·products·q − q'·rewards.

    Each step moves weight from the worst candidate in use to the best, as far as that pays.
    """
    squares = np.diag(products)
    distances = squares + squares[:, None] - 2 * products
    shares = np.full(len(products), 1 / len(products))
    slopes = 2 * products @ shares - rewards
    for _ in range(_MOST_STEPS):
        best, worst = slopes.argmin(), np.where(shares > 0, slopes, -np.inf).argmax()
        gap, distance = slopes[worst] - slopes[best], distances[best, worst]
        if gap <= _TOLERANCE * distances.max():
            break
        moved = shares[worst] if gap >= 2 * distance * shares[worst] else gap / (2 * distance)
        shares[best] += moved
        shares[worst] -= moved
        slopes += 2 * moved * (products[best] - products[worst])
    return shares
