"""A Bayesian model of the effect: an average over what the observational bias may be like.

Each account predicts the trials' people one after another, from those before. The total of these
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

# An account that takes the observational surface whole has so few coefficients that weak data
# favour it. So it starts far behind, and the wary accounts keep a share whatever the data say.
PRIOR = {
    "no-bias": 0.05,
    "constant-bias": 0.04,
    "linear-bias": 0.01,
    "sparse-bias": 0.01,
    "shapes-only": 0.74,
    "trials-alone": 0.15,
}
WARY, WARY_SHARE = ("shapes-only", "trials-alone"), 0.3
BIAS_SIZES = np.array([0.2, 0.6, 2.0])  # likely SDs of the average bias, in residual SDs
# A free coefficient's prior variance is one of these multiples of its sampling variance.
FREE = np.array([2.0, 10.0, 100.0, 5000.0])
FREE_SHARES = np.array([0.38, 0.35, 0.23, 0.04])
COUNTS = np.array([3.0, 2.5, 0.6])  # with which lines, other terms and parts start
ANOTHER_BIAS, ANOTHER_TERM, ANOTHER_PART = 0.5, 0.7, 0.65  # the odds that each kind shares
HINTED = 0.8  # the share of the prior that goes to covariates which the observational site shows
WHOLE = "no-bias", "constant-bias"  # these search for no terms in the trials, so they miss none


@dataclass(frozen=True)
class TrialEvidence:
    """On one basis that starts with the intercept: its average, and apart from that, its shape."""

    gram: Floats
    cross: Floats
    means: Floats  # of the terms, among the trials' participants
    average: float
    variance: float  # of the average, with what differences among trials add
    noise: float
    resolution: float  # the sampling variance of one standardised coefficient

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
    hints: Floats  # the factor for its share, were all on covariates that the other site shows


class Observed(NamedTuple):
    """The observational difference, and its parts: one for each set of covariates."""

    mean: Floats
    root: Floats
    parts: Floats  # terms × parts
    doubts: Floats  # the variance of each part's size, as a multiple of itself


class Averaged(NamedTuple):
    weights: dict[str, float]
    mean: Floats
    covariance: Floats
    unseen: float  # the variance, per profile, of what no account has found
    alone: Belief  # the trial-only learner's

    @property
    def borrowed(self) -> float:
        return sum(weight for name, weight in self.weights.items() if name not in WARY)


def average_over_biases(
    trials: TrialEvidence,
    lines: Candidates,
    others: Candidates,
    observed: Observed | None,
    unseen_there: float,
) -> Averaged:
    own, width = (lines, others), len(trials.cross)
    nothing = np.zeros(width), np.zeros((width, 0))
    beliefs = {"trials-alone": _sparse(trials, nothing, own, None)}
    if observed is not None:
        start, same = observed[:2], trials.given(*observed[:2])[2]
        beliefs |= {
            "shapes-only": _sparse(trials, nothing, own, observed),
            "sparse-bias": _sparse(trials, start, own, observed),
            "linear-bias": _sparse(trials, start, [lines], None),
            "constant-bias": trials.levelled(same),
            "no-bias": _unbiased(trials, same),
        }
    beliefs = {name: beliefs[name] for name in PRIOR if name in beliefs}
    merit = np.array([np.log(PRIOR[name]) + each.log_evidence for name, each in beliefs.items()])
    wary = softmax(np.where([name in WARY for name in beliefs], merit, -np.inf))
    weights = (1 - WARY_SHARE) * softmax(merit) + WARY_SHARE * wary
    named = dict(zip(beliefs, weights.tolist(), strict=True))
    # A search is taken to miss as much of the shape as it leaves in doubt.
    doubts = [
        np.sum(trials.gram * b.covariance) * (name not in WHOLE) for name, b in beliefs.items()
    ]
    unseen = float(weights @ doubts) * trials.resolution
    unseen += (1 - named["trials-alone"]) * unseen_there
    mean, covariance = mixture(list(beliefs.values()), weights)
    return Averaged(named, mean, covariance, unseen, beliefs["trials-alone"])


def _unbiased(trials: TrialEvidence, same: Belief) -> Belief:
    """The other accounts share one prior for the average bias, so only this one needs it."""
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
    free: Sequence[Candidates],
    observed: Observed | None,
) -> Belief:
    """`start`, plus a few free columns, plus or less a few of the observational parts."""
    gram, cross, first = trials.given(*start)
    corrects, guided = start[1].size > 0, observed is not None and len(observed.doubts) > 0
    another = ANOTHER_BIAS if corrects else ANOTHER_TERM
    columns, rows = list[Floats](), list[tuple[float, ...]]()
    for kind, candidates in enumerate(free):
        shares = candidates.shares * (1 + guided * HINTED * (candidates.hints - 1))
        for vector, share in zip(candidates.vectors.T, shares / max(shares.sum(), 1), strict=True):
            # A column that the trials barely see must not get a prior that explodes elsewhere.
            information = max(vector @ trials.gram @ vector, 0.25 / trials.resolution)
            rows += [
                (len(columns), 0, size / information, another * share * part, kind)
                for size, part in zip(FREE, FREE_SHARES, strict=True)
            ]
            columns.append(vector)
    if observed is not None and guided:
        sign, odds = -1 if corrects else 1, ANOTHER_PART / len(observed.doubts)
        for vector, doubt in zip(observed.parts.T, observed.doubts, strict=True):
            # A part is all effect or all bias, or it is some of each.
            rows.append((len(columns), sign, doubt, odds / 2, 2))
            rows.append((len(columns), sign / 2, doubt + 0.4, odds / 2, 2))
            columns.append(vector)
    vectors = np.reshape(columns, (-1, len(cross))).T
    column, means, variances, chances, kinds = np.reshape(rows, (-1, 5)).T
    slabs = Slabs(column.astype(np.intp), means, variances, chances, kinds.astype(np.intp))
    found = sparse_belief(vectors.T @ gram @ vectors, cross @ vectors, slabs, COUNTS, corrects)
    moved = vectors - first.covariance @ trials.gram @ vectors
    return trials.levelled(
        Belief(
            first.mean + moved @ found.mean,
            first.covariance + moved @ found.covariance @ moved.T,
            first.log_evidence + found.log_evidence,
        )
    )
