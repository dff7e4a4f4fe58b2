"""Variances that rest on few people or clusters, drawn towards each other (Smyth 2004)."""

import numpy as np
from scipy.special import digamma, polygamma

from trialweave_protocol.wire import Floats

_ALIKE = 0.05  # the least variance, among trials, of the logarithms of their true variances


def moderated(variances: Floats, freedoms: Floats) -> Floats:
    """As far as they differ by no more than their degrees of freedom explain."""
    if len(variances) < 2:
        return variances
    logs = np.log(variances) - digamma(freedoms / 2) + np.log(freedoms / 2)
    errors = polygamma(1, freedoms / 2)
    weights = 1 / (errors + _ALIKE)
    usual = weights @ logs / weights.sum()
    excess = weights @ (logs - usual) ** 2 * len(logs) / (len(logs) - 1) - weights @ errors
    # Chance alone often gives a little excess, and too small a variance does the most harm.
    between = max((excess - np.sqrt(2 * len(logs))) / weights.sum(), 0) + _ALIKE
    borrowed = np.minimum(2 / between, freedoms.sum() - freedoms)
    return np.asarray((borrowed * np.exp(usual) + freedoms * variances) / (borrowed + freedoms))
