"""Cross-validation from a regression's sums, since nothing leaves a site per fold.

Given their total, the folds' scores are about normal, with a covariance that the Gram matrix gives.
So they can be drawn here, and are then distributed as those of a random split of the rows.
"""

import numpy as np

from trialweave_numerics.likelihoods import repeatable_root
from trialweave_numerics.terms.moments import Moments
from trialweave_protocol.wire import Floats


def simulated_folds(whole: Moments, count: int) -> list[tuple[Moments, Moments]]:
    """Each fold's training and held-out sums, for a regression at unit noise."""
    root = repeatable_root(whole.gram)
    draws = np.random.default_rng(0).standard_normal((count, len(root)))
    left, _, right = np.linalg.svd(draws - draws.mean(axis=0), full_matrices=False)
    # Departures of one size at right angles to each other make the loss depend less on the draw.
    rank = min(count - 1, len(root))
    even = left[:, :rank] @ right[:rank] * np.sqrt(len(root) / rank * (count - 1) / count)

    def part(share: float, departure: Floats) -> Moments:
        return Moments(
            share * whole.gram, share * whole.cross + departure, 0, share * whole.freedom
        )

    return [(part(1 - 1 / count, -each), part(1 / count, each)) for each in even @ root]


def squared_loss(moments: Moments, coefficients: Floats) -> float:
    """Less that of predicting no effect, which is the same for every fit."""
    return float(coefficients @ (moments.gram @ coefficients - 2 * moments.cross))
