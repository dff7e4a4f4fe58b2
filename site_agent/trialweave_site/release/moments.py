"""Rules for means and cross-products of terms, and of the features that are built on them."""

from collections.abc import Iterable

import numpy as np

from trialweave_protocol.features import Features
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.release.bases import coarse_root
from trialweave_site.release.cells import has_small, varied
from trialweave_site.release.policy import Policy
from trialweave_site.release.steering import singles_out

# With this few values, a column's means and spreads of features would give its histogram.
_FEW_VALUES = 8


def few_valued(columns: Floats, most: int = _FEW_VALUES) -> Flags:
    def few(values: Floats) -> bool:
        # The first rows settle it for nearly every measurement, and spare sorting the rest.
        return len(np.unique(values[: 4 * most])) <= most and len(np.unique(values)) <= most

    return np.array([few(values) for values in columns.T], dtype=bool)


def small_pairs(columns: Floats, policy: Policy) -> Flags:
    """Columns × columns: whether both have two values and their table has a small cell."""
    small, paired = np.zeros((columns.shape[1],) * 2, dtype=bool), few_valued(columns, 2)
    higher = (columns[:, paired] == columns[:, paired].max(axis=0)).astype(np.float64)
    both, each = higher.T @ higher, higher.sum(axis=0)
    cells = np.array(
        [both, each - both, each[:, None] - both, len(columns) - each - each[:, None] + both]
    )
    small[np.ix_(paired, paired)] = ((cells > 0) & (cells < policy.smallest_cell)).any(axis=0)
    return small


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
        if len(counts) <= _FEW_VALUES and has_small(counts, policy):
            chosen = random.permutation(np.flatnonzero(people))[:3]
            blurred[chosen] += random.normal(0, np.ptp(outcome[people]) / 2, len(chosen))
    return blurred


def coarse_means(columns: Floats, weights: Floats, policy: Policy) -> Floats:
    """Rounded by a few people's worth. The step is a power of two, so 0 and 1 stay as they are."""
    means = weights @ columns
    if not policy.guarded:
        return means
    person = np.where(few_valued(columns, 2), np.ptp(columns, axis=0), columns.std(axis=0))
    steps = 2 ** np.floor(np.log2(np.maximum(policy.smallest_cell * person / len(columns), 1e-12)))
    return np.round(means / steps) * steps + 0.0


def coarse_spread(
    columns: Floats, policy: Policy, random: np.random.Generator
) -> tuple[Floats, Floats]:
    """Standard deviations, and a root R of the standardised cross-products R'R that is not wide."""
    varies = np.ptp(columns, axis=0) > 1e-13 * np.abs(columns).max(axis=0)
    deviations = np.where(varies, columns.std(axis=0, ddof=1), 0)
    standardised = (columns - columns.mean(axis=0)) / np.where(varies, deviations, np.inf)
    # A cross-product of two indicators is their table, so a table with a small cell is scrambled.
    for column in np.flatnonzero(np.tril(small_pairs(columns, policy)).any(axis=1)):
        standardised[:, column] = random.permutation(standardised[:, column])
    # The strongest directions are kept, which for like models is nearly everything.
    sizes, directions = np.linalg.eigh(standardised.T @ standardised)
    root = (directions * np.sqrt(sizes.clip(min=0))).T[::-1]
    return deviations, coarse_root(root[: max(policy.most_columns(len(columns)), 1)], policy)


def rounded_spreads(deviations: Floats, policy: Policy) -> Floats:
    """To steps of 2%, since a feature's exact spread would be one more exact moment."""
    if not policy.guarded:
        return deviations
    steps = np.round(50 * np.log(np.where(deviations > 0, deviations, 1)))
    return np.where(deviations > 0, np.exp(steps / 50), 0)
