"""A trial's average effect, adjusted for what predicts the outcome or the arm."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.interactions import Ridge
from trialweave_numerics.tall_matrices import (
    Blocks,
    bordered,
    combined,
    leverages,
    quadratic_forms,
    totals,
    weighted_products,
)
from trialweave_numerics.terms.search import whitener
from trialweave_protocol.wire import Flags, Floats, Integers

PEOPLE_PER_ADJUSTER, CLUSTERS_PER_ADJUSTER = 10, 6
FEWEST_IN_AN_ARM = 3  # of clusters: with fewer, an arm cannot show its own variance
LEAST_CHANCE = 0.02  # a group with less of either arm is taken to have had one arm
IMBALANCED = 3.0  # a column's chi-squared between the arms
RIDGES = np.array([0.1, 0.3, 1, 3, 10, 30, 100, 300, 1e3, 1e4, 1e9])


class Average(NamedTuple):
    people: int  # who had a chance of either arm
    effect: float
    variance: float
    influence: Floats  # the effect's change per unit of each person's outcome


def randomised(chance: Floats) -> Floats:
    """1 for each person who had a chance of either arm."""
    return (np.minimum(chance, 1 - chance) >= LEAST_CHANCE).astype(np.float64)


def average_effect(
    outcome: Floats,
    treatment: Floats,
    chance: Floats,
    cluster: Integers,
    free: Floats,
    shrunk: Floats | None = None,
    ridge: Ridge | None = None,
) -> Average:
    """The difference in residuals' means, each arm weighted by the inverse of its chance.

    The residuals are from a regression on the arm, the `free` columns, and the `shrunk` ones
    under the ridge that generalised cross-validation favours. Those are centred in place.
    """
    inside = randomised(chance)
    arms = np.array([treatment, 1 - treatment]) * inside
    if not arms.any(axis=1).all():
        return Average(0, 0.0, 0.0, np.zeros(len(outcome)))
    weights = arms / np.clip([chance, 1 - chance], LEAST_CHANCE, 1)
    weights /= weights.sum(axis=1, keepdims=True)
    contrast, people = weights[0] - weights[1], int(inside.sum())
    units = np.array([np.count_nonzero(np.bincount(cluster, arm)) for arm in arms])
    if units.min() < FEWEST_IN_AN_ARM:
        # The variance that randomisation alone gives, had the treatment no effect.
        centred = inside * (outcome - inside @ outcome / people)
        sums = np.bincount(cluster, centred) * units.sum() / people
        variance = sums @ sums / max(units.sum() - 1, 1) * np.sum(1 / units)
        return Average(people, float(contrast @ outcome), float(variance), contrast)

    free = np.column_stack([chance, free])[:, : 1 + people // PEOPLE_PER_ADJUSTER]
    sizes = inside @ np.square(free)
    free = free - inside @ free / people
    shrunk = free[:, :0] if shrunk is None else shrunk
    products = (ridge or Ridge()).centre(shrunk)
    products = products if inside.all() else weighted_products(shrunk, inside)
    means = (arms / np.sqrt(arms.sum(axis=1, keepdims=True))).T
    centred = inside * outcome - means @ (outcome @ means)

    # The arms' means are taken out of the products, since the columns can outgrow the site's data.
    blocks, more = (shrunk, free, means), np.vstack([free.T * inside, means.T, centred, contrast]).T
    sums = totals(blocks, more)
    products, by_arm = bordered(products, sums[:, :-2]), sums[:-2, -4:-2]
    gram = products[:-2, :-2] - by_arm @ by_arm.T
    varies = gram.diagonal() > 1e-10 * np.append(products.diagonal()[: shrunk.shape[1]], sizes)
    clustered = by_cluster(blocks, cluster) if units.sum() < people else None
    if clustered is not None:
        order = np.roll(np.arange(len(gram)), free.shape[1])  # the free columns first
        order = order[varies[order]]
        varies[order] = affordable(clustered[:, order], products.diagonal()[order])
    gram *= np.outer(varies, varies)
    imbalances = sums[:-2, -1] ** 2 * people / (contrast @ contrast * gram.diagonal() + 1e-300)
    exempt = _unshrunk(imbalances * varies, free.shape[1], int(units.sum()))
    inverse = _ridge(gram, sums[:-2, -2], centred @ centred, exempt, len(outcome), people)
    within = np.vstack([np.eye(len(gram)), -by_arm.T])
    fits = inside * combined(blocks, within @ (inverse @ sums[:-2, -2:])).T
    residual, influence = centred - fits[0], contrast - fits[1]
    inverse = within @ inverse @ within.T
    inverse[-2:, -2:] += np.eye(2)
    parts = influence * residual
    if clustered is None:
        leverage = leverages(blocks, inverse, products)
    else:
        parts = np.add.reduceat(parts, _starts(cluster))
        leverage = quadratic_forms(clustered, inverse)
    variance = np.sum(parts**2 / np.maximum(1 - leverage, 0.1))
    return Average(people, float(influence @ outcome), float(variance), influence)


def _starts(cluster: Integers) -> Integers:
    return np.flatnonzero(np.diff(cluster, prepend=-1))


def affordable(clustered: Floats, squares: Floats) -> Flags:
    """Of centred columns, from their sums `by_cluster`. One that is mostly of whole clusters uses
    up a cluster, however many people they have, so only the first few such are kept."""
    theirs = np.square(clustered).sum(axis=0) > squares / 2
    return ~theirs | (np.cumsum(theirs) <= (len(clustered) - 2) // CLUSTERS_PER_ADJUSTER)


def by_cluster(blocks: Blocks, cluster: Integers) -> Floats:
    """Each cluster's sums, over the root of its size. Clusters come in runs."""
    sums = np.hstack([np.add.reduceat(each, _starts(cluster), dtype=np.float64) for each in blocks])
    return np.asarray(sums / np.sqrt(np.diff(_starts(cluster), append=len(cluster)))[:, None])


def _unshrunk(imbalances: Floats, free: int, units: int) -> Flags:
    """The last `free` columns, and those that differ most between the arms.

    A ridge would leave some of their confounding, and over many small trials that adds up.
    """
    exempt = np.arange(len(imbalances)) >= len(imbalances) - free
    room = max(1 + units // PEOPLE_PER_ADJUSTER - free, 0)
    most = np.argsort(-imbalances[:-free].round(6), kind="stable")[:room]
    exempt[most] = imbalances[most] > IMBALANCED
    return exempt


def _ridge(
    gram: Floats, cross: Floats, total: float, free: Flags, rows: int, people: int
) -> Floats:
    """The inverse of the penalised cross-products. The `free` columns have no penalty."""
    first = np.eye(len(gram))[:, free] @ whitener(gram[np.ix_(free, free)])
    rest = np.eye(len(gram))[:, ~free] / np.sqrt(np.diag(gram)[~free] / rows + 1e-200)
    rest *= np.diag(gram)[~free] > 0
    rest -= first @ (first.T @ gram @ rest)
    values, vectors = np.linalg.eigh(rest.T @ gram @ rest)
    rest, values = rest @ vectors[:, values > 1e-6], values[values > 1e-6]
    kept = values / (values + RIDGES[:, None])
    total -= np.square(cross @ first).sum()
    squares = total - (kept * (2 - kept)) @ (np.square(cross @ rest) / values)
    # Counting each column half as much again keeps a small trial from fitting its noise.
    left = np.maximum(people - 2 - first.shape[1] - 1.5 * kept.sum(axis=1), 1e-3)
    best = kept[np.argmin(np.maximum(squares, 1e-12 * abs(total)) / left**2)]
    return first @ first.T + (rest * best / values) @ rest.T
