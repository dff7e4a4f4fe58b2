"""Bayesian regression on a few of many columns, with the evidence that compares whole models.

A sampler would give the posterior but not the evidence. So the likeliest subsets of each size are
listed, each grown from one of the size before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from trialweave_protocol.wire import Floats, Integers

BEAM = 80
MOST_ACTIVE = 24
_NEGLIGIBLE = 6.0  # in log evidence


class Belief(NamedTuple):
    mean: Floats
    covariance: Floats
    log_evidence: float  # against coefficients that are all zero


class Slabs(NamedTuple):
    """The ways in which a column may enter, each with a normal prior.

    Its prior odds are its `odds`, times its kind's count at the start plus those of its kind that
    are in already. So the prior adapts to sparse and to dense truths.
    """

    column: Integers
    mean: Floats
    variance: Floats
    odds: Floats  # those of one kind add up to less than 1
    kind: Integers


def mixture(beliefs: Sequence[Belief], weights: Floats) -> tuple[Floats, Floats]:
    means = np.array([belief.mean for belief in beliefs])
    mean = weights @ means
    within = np.tensordot(weights, [belief.covariance for belief in beliefs], 1)
    return mean, within + ((means - mean).T * weights) @ (means - mean)


def sparse_belief(
    gram: Floats, cross: Floats, slabs: Slabs, counts: Floats, fewest: int = 0
) -> Belief:
    """At unit noise, given that there are no columns or one at least, as `fewest` says."""
    width = len(cross)
    log_empty = float(counts @ np.log1p(-np.bincount(slabs.kind, slabs.odds, len(counts))))
    sizes = [Belief(np.zeros(width), np.zeros((width, width)), log_empty)]
    active, scores = np.zeros((1, 0), dtype=np.intp), np.array([log_empty])
    means: Floats = np.zeros((1, 0))
    inverses: Floats = np.zeros((1, 0, 0))
    marks = np.random.default_rng(0).integers(2**50, size=len(slabs.column))
    for size in range(1, min(MOST_ACTIVE, len(set(slabs.column))) + 1):
        grown = scores[:, None] + _entering(gram, cross, slabs, active, means, inverses)
        present = np.eye(len(counts))[slabs.kind[active]].sum(axis=1)
        grown += np.log((counts + present)[:, slabs.kind] * slabs.odds)
        best = np.argsort(-grown.round(6), axis=None, kind="stable")[: BEAM * size]
        best = best[np.isfinite(grown.flat[best])]
        parents, added = np.unravel_index(best, grown.shape)
        # The same subset can be reached in several orders.
        firsts = np.unique(marks[active[parents]].sum(axis=1) + marks[added], return_index=True)[1]
        firsts = np.sort(firsts)[:BEAM]
        active = np.column_stack([active[parents[firsts]], added[firsts]])
        scores, columns = grown.flat[best[firsts]], slabs.column[active]

        precision = 1 / slabs.variance[active]
        information = gram[columns[:, :, None], columns[:, None]]
        inverses = np.asarray(np.linalg.inv(information + precision[:, :, None] * np.eye(size)))
        means = np.einsum("bij,bj->bi", inverses, cross[columns] + precision * slabs.mean[active])
        sizes.append(_averaged(width, columns, means, inverses, scores))
        counted = [each.log_evidence for each in sizes[fewest:]]
        if size > 2 and counted[-1] < max(counted) - _NEGLIGIBLE:
            break
    if len(sizes) <= fewest:
        return sizes[0]._replace(log_evidence=-np.inf)
    evidence = [each.log_evidence for each in sizes[fewest:]]
    total = float(logsumexp(evidence) - np.log1p(-fewest * np.exp(log_empty)))
    return Belief(*mixture(sizes[fewest:], softmax(evidence)), total)


def _entering(
    gram: Floats, cross: Floats, slabs: Slabs, active: Integers, means: Floats, inverses: Floats
) -> Floats:
    """Subsets × slabs: the log Bayes factor for adding the one to the other."""
    columns = slabs.column[active]
    rows = gram[columns]
    score = (cross - np.einsum("bi,bij->bj", means, rows))[:, slabs.column]
    left = np.diag(gram) - np.einsum("bij,bij->bj", rows, inverses @ rows)
    information = np.maximum(left, 0)[:, slabs.column]
    growth, beyond = 1 + slabs.variance * information, score - slabs.mean * information
    factor = slabs.mean * (score + beyond) + slabs.variance * beyond**2 / growth - np.log(growth)
    return np.where((columns[:, :, None] == slabs.column).any(axis=1), -np.inf, factor / 2)


def _averaged(
    width: int, columns: Integers, means: Floats, inverses: Floats, scores: Floats
) -> Belief:
    weights = softmax(scores)[:, None]
    mean, second = np.zeros(width), np.zeros((width, width))
    np.add.at(mean, columns, weights * means)
    squares = weights[:, :, None] * (inverses + means[:, :, None] * means[:, None])
    np.add.at(second, (columns[:, :, None], columns[:, None]), squares)
    return Belief(mean, second - np.outer(mean, mean), float(logsumexp(scores)))
