"""Secret noise on people before they are summed, so that many sums still agree with each other."""

from collections.abc import Iterable

import numpy as np

from trialweave_protocol.wire import Flags, Floats
from trialweave_site.release.cells import FEW_VALUES, has_small
from trialweave_site.release.policy import Policy

_BLUR = 1.5  # people


def blurred_outcome(
    outcome: Floats, groups: Iterable[Flags], policy: Policy, random: np.random.Generator
) -> Floats:
    """With secret noise for three people of any group whose sums would tell of a rare value.

    A mean and a variance give the counts of a few values, or the only value that is not 0. Noise on
    a few people moves both by about one person's part, and every other sum along with them.
    """
    blurred = outcome.copy()
    for people in groups if policy.guarded else ():
        counts = np.unique(outcome[people], return_counts=True)[1]
        if len(counts) <= FEW_VALUES and has_small(counts, policy):
            chosen = random.permutation(np.flatnonzero(people))[:3]
            blurred[chosen] += random.normal(0, np.ptp(outcome[people]) / 2, len(chosen))
    return blurred


def blurring_weights(divisions: Floats, policy: Policy, random: np.random.Generator) -> Floats:
    """Secret factors with mean 1, where some combination of the columns' values is rare.

    Enough weighted sums over few combinations could be solved for their counts. With these, each
    count is out by a person or two, and no count can be had from the others and their total.
    """
    if not policy.guarded or not divisions.size:
        return np.ones(len(divisions))
    _, cell, counts = np.unique(divisions, axis=0, return_inverse=True, return_counts=True)
    if not has_small(counts, policy):
        return np.ones(len(divisions))
    variances = np.square(np.minimum(0.5, _BLUR / counts))
    return random.gamma(1 / variances, variances)[cell.ravel()]
