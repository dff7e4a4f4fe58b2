"""What the estimators share whose effect is linear in a few shapes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from trialweave.analyses.fusion.recipes import Evidence, Recipe
from trialweave.analyses.fusion.result import Fit, portable
from trialweave_numerics.fusion.designs import Design
from trialweave_numerics.fusion.frames import Frame
from trialweave_numerics.fusion.sums import Sums, with_unexplained
from trialweave_numerics.fusion.variation import widened
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.terms.moments import Moments
from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class Paired:
    """Both sources' estimating equations, for the constant and the shapes that the frame spans."""

    frame: Frame
    vectors: Floats  # the frame's terms × the constant and those shapes, standardised
    trials: Moments
    observational: Moments
    means: Floats  # of the terms, among the trials' participants

    def fit(
        self,
        mean: Floats,
        covariance: Floats,
        borrowed: float,
        details: dict[str, float],
        unseen: float = 0.0,
    ) -> Fit:
        covariance = self.vectors @ covariance @ self.vectors.T
        effect = portable(self.frame.basis, self.vectors @ mean, covariance, unseen)
        return Fit(effect, self.means, borrowed, details)


def paired(design: Design, fit: Callable[[Paired], Fit]) -> Recipe:
    frame = design.frame
    assert frame
    vectors = np.hstack([np.eye(len(frame.terms), 1), frame.standardised(frame.spanned)])

    def pair(evidence: Evidence) -> Paired:
        sums = evidence.trials, *evidence.observational
        own, other = (steadied(on_terms(frame, each).combined(vectors)) for each in sums)
        own = widened(own, np.sqrt(evidence.between) * np.eye(len(own.cross), 1))
        return Paired(frame, vectors, own, other, frame.means(evidence.trials.means))

    return lambda evidence: fit(pair(evidence))


def on_terms(frame: Frame, sums: Sums) -> Moments:
    return with_unexplained(sums.moments).combined(frame.weights)


def steadied(moments: Moments) -> Moments:
    """Where a source has under one person's worth of information, it gets that much, about zero.

    Such a direction, like sex in a trial of women, holds only noise. The columns are
    the constant and then standardised shapes.
    """
    gram, cross = moments.gram, moments.cross
    means, person = gram[0, 1:] / gram[0, 0], gram[0, 0] / moments.freedom
    values, vectors = np.linalg.eigh(gram[1:, 1:] - np.outer(means, gram[0, 1:]))
    faint = np.pad(vectors[:, values < person], ((1, 0), (0, 0)))
    return replace(
        moments,
        gram=gram + faint * (person - values[values < person]) @ faint.T,
        cross=cross - faint @ ((cross[1:] - means * cross[0]) @ faint[1:]),
    )


def solved(moments: Moments) -> tuple[Floats, Floats]:
    """The estimate and its covariance."""
    covariance = pseudo_inverse(moments.gram)
    return covariance @ moments.cross, covariance


def about(estimate: Floats, valid: tuple[Floats, Floats]) -> Floats:
    """A covariance for intervals around `estimate` that cover as an unbiased estimate's would."""
    return valid[1] + np.outer(estimate - valid[0], estimate - valid[0])
