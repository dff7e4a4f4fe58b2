"""A log odds ratio in a trial that never measured a covariate, had it adjusted for that too.

Leaving out a variable that foretells the event draws an odds ratio towards 1, even in a randomised
trial. To first order, the logarithm shrinks by 1 − R², with R² the share of the event's remaining
variance that the variable explains. The other trials show that share, so dividing by 1 − R² does
what imputing the variable from their regressions would do, without draws.
"""

from collections.abc import Iterable

import numpy as np

from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_protocol.operations.base import BlurredEstimates
from trialweave_protocol.wire import Flags

_MOST = 2.0  # the factor at an R² of a half. A member may lie


def restoring_factor(slopes: Iterable[tuple[BlurredEstimates, float]], lacked: Flags) -> float:
    """1 / (1 − R²), from other trials' linear regressions of the event, each with its people."""
    factors, sizes = [], []
    for own, people in slopes:
        if own.values.shape != lacked.shape or own.covariance.shape != 2 * lacked.shape:
            continue
        values, covariance = own.values[lacked], own.covariance[np.ix_(lacked, lacked)]
        if (np.diag(covariance) > 0).any():
            # Wald's statistic is the people times R² / (1 − R²), and 1 for each term by chance.
            wald = values @ pseudo_inverse(covariance) @ values - np.sum(np.diag(covariance) > 0)
            factors.append(np.clip(1 + wald / max(people, 1), 1 / _MOST, _MOST))
            sizes.append(max(people, 1))
    return max(float(np.average(factors, weights=sizes)), 1) if factors else 1.0
