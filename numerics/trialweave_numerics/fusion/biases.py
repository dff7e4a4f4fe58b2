"""The default: an average over what the observational site's bias may be like.

Each candidate predicts the trials' people one after another, from those before. The total of these
held-out losses is the same in any order, and follows from the trials' sums: it is minus the log
evidence. So nothing need leave a site per fold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from trialweave_numerics.fusion.subsets import Belief, Slabs, mixture, sparse_belief
from trialweave_protocol.wire import Floats

PRIOR = {
    "no-bias": 0.24,
    "constant-bias": 0.24,
    "linear-bias": 0.06,
    "sparse-bias": 0.12,
    "shapes-only": 0.22,
    "trials-alone": 0.12,
}
# A free coefficient's prior variance is one of these multiples of its sampling variance.
FREE = np.array([4.0, 20.0, 300.0, 20_000.0])
FREE_SHARES = np.array([0.45, 0.38, 0.14, 0.03])
BIAS_SIZES = np.array([0.2, 0.6, 2.0])  # likely SDs of the average bias, in residual SDs
ANOTHER_BIAS, ANOTHER_TERM = 0.5, 0.7
PARTS_SHARE = 0.55  # of the prior weight, where the observational site's parts compete with terms
# Intervals allow for so many coefficients' worth of what the trials are too small to find.
UNSEEN = {"linear-bias": 1.0, "sparse-bias": 2.0, "shapes-only": 2.0, "trials-alone": 3.0}


@dataclass(frozen=True)
class TrialEvidence:
    """On one basis that starts with the intercept: its average, and apart from that, its shape."""

    gram: Floats
    cross: Floats
    means: Floats  # of the terms, among the trials' participants
    average: float
    variance: float
    noise: float

    def given(self, mean: Floats, root: Floats) -> tuple[Floats, Floats, Belief]:
        """What is left of the shape's sums for further columns, after a normal prior."""
        inner = np.eye(root.shape[1]) + root.T @ self.gram @ root
        covariance, score = root @ np.linalg.solve(inner, root.T), self.cross - self.gram @ mean
        gain = mean @ (self.cross + score) + score @ covariance @ score
        belief = Belief(
            mean + covariance @ score, covariance, (gain - np.linalg.slogdet(inner)[1]) / 2
        )
        kept = np.eye(len(mean)) - self.gram @ covariance
        return kept @ self.gram, kept @ score, belief

    def levelled(self, belief: Belief) -> Belief:
        """With the intercept that gives the trials' own average."""
        first = np.eye(len(self.means))[0]
        shift = np.eye(len(first)) - np.outer(first, self.means)
        covariance = shift @ belief.covariance @ shift.T + self.variance * np.outer(first, first)
        return Belief(shift @ belief.mean + self.average * first, covariance, belief.log_evidence)


class Candidates(NamedTuple):
    """Columns, as vectors on the basis, with the prior weight of each."""

    vectors: Floats
    shares: Floats
    floors: Floats  # the least information to size a prior by, lest it explode beyond the trials


class Observed(NamedTuple):
    """The observational difference, and its parts: one for each set of covariates."""

    mean: Floats
    root: Floats
    parts: Floats  # terms × parts
    doubts: Floats  # the variance of each part's size, as a multiple of itself


class Averaged(NamedTuple):
    beliefs: dict[str, Belief]
    weights: dict[str, float]
    mean: Floats
    covariance: Floats
    unseen: float  # the variance, per profile, of what no candidate has found

    @property
    def alone(self) -> Belief:
        return self.beliefs["trials-alone"]


def average_over_biases(
    trials: TrialEvidence,
    lines: Candidates,
    others: Candidates,
    observed: Observed | None,
    unseen_there: float,
) -> Averaged:
    own = Candidates(*(np.hstack(pair) for pair in zip(lines, others, strict=True)))
    width = len(trials.cross)
    nothing = np.zeros(width), np.zeros((width, 0))
    beliefs = {"trials-alone": _sparse(trials, nothing, own, None, ANOTHER_TERM)}
    if observed is not None:
        start, same = observed[:2], trials.given(*observed[:2])[2]
        lines = lines._replace(shares=lines.shares / (lines.shares.sum() or 1))
        beliefs |= {
            "shapes-only": _sparse(trials, nothing, own, observed, ANOTHER_TERM),
            "sparse-bias": _sparse(trials, start, own, observed, ANOTHER_BIAS),
            "linear-bias": _sparse(trials, start, lines, None, ANOTHER_BIAS),
            "constant-bias": trials.levelled(same),
            "no-bias": _unbiased(trials, same),
        }
    beliefs = {name: beliefs[name] for name in PRIOR if name in beliefs}
    weights = softmax([np.log(PRIOR[name]) + each.log_evidence for name, each in beliefs.items()])
    named = dict(zip(beliefs, weights.tolist(), strict=True))
    unseen = sum(UNSEEN.get(name, 0) * weight for name, weight in named.items()) * trials.variance
    unseen += (1 - named["trials-alone"]) * unseen_there
    return Averaged(beliefs, named, *mixture(list(beliefs.values()), weights), unseen)


def _unbiased(trials: TrialEvidence, same: Belief) -> Belief:
    """The other candidates share one prior for the average bias, so only this one needs it."""
    gap, gain = trials.average - trials.means @ same.mean, same.covariance @ trials.means
    variance = trials.variance + trials.means @ gain
    variances = variance + np.append(0, BIAS_SIZES**2 * trials.noise)
    densities = -(gap**2 / variances + np.log(variances)) / 2
    return Belief(
        same.mean + gain * gap / variance,
        same.covariance - np.outer(gain, gain) / variance,
        same.log_evidence + densities[0] - logsumexp(densities[1:], b=1 / len(BIAS_SIZES)),
    )


def _sparse(
    trials: TrialEvidence,
    start: Sequence[Floats],
    free: Candidates,
    observed: Observed | None,
    another: float,
) -> Belief:
    """`start`, plus a few free columns, plus or less a few of the observational parts."""
    gram, cross, first = trials.given(*start)
    corrects = start[1].shape[1] > 0
    vectors, shares = free.vectors, free.shares
    information = np.maximum(np.einsum("ij,ij->j", vectors, trials.gram @ vectors), free.floors)
    rows = [
        (column, 0.0, size / information[column], shares[column] * share)
        for column in range(len(shares))
        for size, share in zip(FREE, FREE_SHARES, strict=True)
    ]
    if observed is not None and len(observed.doubts):
        rows = [(*row[:3], row[3] * (1 - PARTS_SHARE)) for row in rows]
        sign, each = -1 if corrects else 1, PARTS_SHARE / len(observed.doubts)
        for column, doubt in enumerate(observed.doubts, len(shares)):
            # A part is all effect or all bias, or it is some of each.
            rows += [(column, sign, doubt, each / 2), (column, sign / 2, doubt + 0.4, each / 2)]
        vectors = np.hstack([vectors, observed.parts])
    columns, *priors = np.reshape(rows, (-1, 4)).T
    slabs = Slabs(columns.astype(np.intp), *priors)
    found = sparse_belief(vectors.T @ gram @ vectors, cross @ vectors, slabs, another, corrects)
    moved = vectors - first.covariance @ trials.gram @ vectors
    return trials.levelled(
        Belief(
            first.mean + moved @ found.mean,
            first.covariance + moved @ found.covariance @ moved.T,
            first.log_evidence + found.log_evidence,
        )
    )
