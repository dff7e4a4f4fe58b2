"""Which squares, products and waves of the covariates may have their moments released."""

import numpy as np

from trialweave_protocol.features import Features
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.release.cells import few_valued, has_small, small_pairs, varied
from trialweave_site.release.policy import Policy
from trialweave_site.release.steering import singles_out


def releasable_features(
    features: Features, terms: Floats, values: Floats, policy: Policy, room: int
) -> Flags:
    """The first `room` features that rest on enough people and imply no small count."""
    if not policy.guarded:
        return np.ones(len(features.listed), dtype=bool)
    pairs, rare = small_pairs(terms, policy), few_valued(terms)
    for term in np.flatnonzero(rare):
        rare[term] = has_small(np.unique(terms[:, term], return_counts=True)[1], policy)
    safe = ~singles_out(values, policy)
    for position, (_, first, second) in enumerate(features.listed):
        implied = pairs[first, second] or rare[first] or rare[second]
        safe[position] &= not implied and varied(values[:, position], policy)
    return safe & (np.cumsum(safe) <= room)
