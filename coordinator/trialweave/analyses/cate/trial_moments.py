"""Lines' means and cross-products in one trial, as far as its blurred description tells them."""

from collections.abc import Sequence

import numpy as np

from trialweave_numerics.marginals import distribution
from trialweave_protocol.bases import Factor, Levels, Ramp
from trialweave_protocol.operations.describe import Marginal, Marginals
from trialweave_protocol.wire import Floats


def line_products(described: Marginals, factors: Sequence[Factor]) -> Floats:
    """Of the intercept and the factors, with covariates taken as independent of each other."""
    people = max(described.people[0], 1)
    moments = [
        (1.0, 1.0),
        *(_moments(f, described.marginals[f.covariate], people) for f in factors),
    ]
    means, squares = np.array(moments).T
    products = np.outer(means, means)
    exclusive = np.array([-1, *(f.covariate if isinstance(f, Levels) else -1 for f in factors)])
    products[(exclusive[:, None] == exclusive) & (exclusive >= 0)] = 0
    np.fill_diagonal(products, squares)
    return products


def _moments(factor: Factor, marginal: Marginal, people: int) -> tuple[float, float]:
    blank = min(max(marginal.missing[0] / people, 0), 1)
    if not isinstance(factor, Ramp):
        assert isinstance(factor, Levels)
        counts = [max(marginal.levels[level], 0) for level in factor.levels]
        share = min(sum(counts) / people + blank * factor.blank, 1)
        return share, share
    mean, spread, width = factor.missing, 0.0, factor.high - factor.low
    if not width:
        values = distribution(people, marginal)
        mean = 1 - float(values.below(np.array([factor.low]), True)[0]) if values else mean
        spread = (mean * (1 - mean)) ** 0.5
    elif marginal.moments and marginal.moments.means[0] is not None:
        mean = min(max((marginal.moments.means[0] - factor.low) / width, 0), 1)
        spread = min((marginal.moments.sds[0] or 0) / width, 0.5)
    mean += blank * (factor.missing - mean)
    return mean, mean**2 + (1 - blank) * spread**2
