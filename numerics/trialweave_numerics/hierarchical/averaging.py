"""Bayesian averaging over sparse models, from a dictionary's summed cross-products alone.

Each step of the sampler sets one term aside, or none, and then draws a replacement, or none,
from the exact conditional distribution. So it moves freely among near-duplicate terms, which is
how the uncertainty about a knot or a cut point reaches the intervals.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trialweave_numerics.hierarchical.moments import Moments
from trialweave_numerics.hierarchical.shapes import Vocabulary, covariates_of
from trialweave_numerics.regression import NotEstimable
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_ACTIVE = 70
# Prior counts of lines and of other terms. Each term in the model adds one to its count, so the
# prior is sparse until the data show otherwise.
PRIOR_LINES, PRIOR_OTHERS = 0.4, 0.35
ORDER_SHARES = (0.4, 0.4, 0.2)  # of the other terms, those of one, two and three shapes
# A coefficient's prior variance is one of these multiples of its sampling variance.
SLABS = np.array([5.0, 40.0, 600.0, 30_000.0])
SLAB_SHARES = np.array([0.4, 0.35, 0.2, 0.05])


@dataclass(frozen=True)
class Posterior:
    terms: list[Term]
    mean: Floats
    covariance: Floats
    inclusion: Floats
    gram: Floats
    dispersion: float


def average_models(
    vocabulary: Vocabulary,
    terms: Sequence[Term],
    moments: Moments,
    steps: int,
    rng: np.random.Generator,
    composites: Floats | None = None,
) -> Posterior:
    """The posterior of all coefficients. The first column, the intercept, is in every model.

    `terms` names the columns, with () for one that is no single term. Each column of
    `composites` is one more such candidate: a fixed combination of the columns.
    """
    width = len(moments.cross)
    extra = np.zeros((width, 0)) if composites is None else composites
    if not moments.gram[0, 0] > 0:
        raise NotEstimable("the outcome does not vary")
    # Candidates are taken beyond the intercept, and scaled to unit information.
    candidates = np.hstack([np.eye(width)[:, 1:], extra])
    overlaps = np.hstack([moments.gram[:, 1:], moments.gram @ extra])
    gram = np.vstack([overlaps[1:], extra.T @ overlaps])
    lengths = np.diag(gram).copy()
    candidates[0] -= overlaps[0] / moments.gram[0, 0]
    gram -= np.outer(overlaps[0], overlaps[0]) / moments.gram[0, 0]
    usable = np.diag(gram) > 1e-7 * lengths
    scales = usable / np.sqrt(np.where(usable, np.diag(gram), 1))
    candidates *= scales
    level = moments.cross[0] / moments.gram[0, 0]

    chain = _Chain(
        gram * scales * scales[:, None],
        moments.cross @ candidates,
        moments.total - level * moments.cross[0],
        moments.freedom - 1,
        _Prior(vocabulary, [*terms[1:], *[()] * extra.shape[1]], usable),
    )
    mean, second, inclusion, dispersion = chain.sample(steps, rng)
    seen = np.flatnonzero(inclusion)
    spread = second[np.ix_(seen, seen)] - np.outer(mean[seen], mean[seen])
    covariance = candidates[:, seen] @ spread @ candidates[:, seen].T
    covariance[0, 0] += 1 / moments.gram[0, 0]
    coefficients = candidates @ mean
    coefficients[0] += level
    # A term counts as included in so far as a composite that uses it is.
    included = np.append(1, inclusion[: width - 1]) + (extra != 0) @ inclusion[width - 1 :]
    return Posterior(
        list(terms), coefficients, covariance, np.minimum(included, 1), moments.gram, dispersion
    )


class _Prior:
    def __init__(self, vocabulary: Vocabulary, terms: Sequence[Term], usable: Flags) -> None:
        self.kinds = np.array([vocabulary.kind(term) for term in terms], dtype=np.intp)
        self.log_weights = np.where(usable, [vocabulary.log_weight(t) for t in terms], -np.inf)
        self.uses = np.zeros((len(usable), len(vocabulary.axes)))
        # A line says less than other terms about whether its covariate will matter again.
        for row, term in enumerate(terms):
            self.uses[row, covariates_of(term)] = 1 if self.kinds[row] else 0.5
        self.log_familiarity = vocabulary.log_familiarity

    def log_odds(self, active: Integers) -> Floats:
        """For adding each candidate to the `active` ones."""
        others = np.count_nonzero(self.kinds[active])
        counts = np.array(
            [PRIOR_LINES + len(active) - others, *np.multiply(ORDER_SHARES, PRIOR_OTHERS + others)]
        )
        familiar = self.uses @ self.uses[active].max(axis=0, initial=0)
        odds = self.log_weights + np.log(counts)[self.kinds] + self.log_familiarity * familiar
        odds[active] = -np.inf
        return odds


@dataclass
class _Chain:
    """Candidates are scaled to unit information."""

    gram: Floats
    cross: Floats
    total: float
    freedom: float
    prior: _Prior

    def sample(self, steps: int, rng: np.random.Generator) -> tuple[Floats, Floats, Floats, float]:
        """The posterior mean, second moment, inclusion probabilities and dispersion."""
        width = len(self.cross)
        mean, second, inclusion = np.zeros(width), np.zeros((width, width)), np.zeros(width)
        active, slabs = np.zeros(0, dtype=np.intp), np.zeros(0)
        burn_in, kept, dispersion, dispersions = steps // 4, 0, 1.0, 0.0
        log_shares, choices = np.log(SLAB_SHARES)[:, None], SLABS[:, None]
        for step, (first, draw) in enumerate(rng.random((steps, 2))):
            # Setting nothing aside counts as `idle` terms; early on, mostly grow.
            idle = 100.0 if step < burn_in // 4 else 3.0
            aside = int(first * (len(active) + idle))
            if aside < len(active):
                others = np.arange(len(active)) != aside
                active, slabs = active[others], slabs[others]
            rows, inverse = self._inverse(active, slabs)
            coefficients = inverse @ self.cross[active]
            score = self.cross - coefficients @ rows
            information = np.maximum(1 - np.einsum("ij,ij->j", rows, inverse @ rows), 0)
            growth = 1 + choices * information
            log_odds = 0.5 * (choices * (score**2 / dispersion) / growth - np.log(growth))
            log_odds += log_shares + self.prior.log_odds(active)
            log_stay = np.log(idle * (len(active) + 1 + idle) / (len(active) + idle))
            top = max(log_odds.max(initial=-np.inf), log_stay)
            cumulative = np.cumsum(np.exp(np.maximum(log_odds - top, -60)))
            pick = int(
                np.searchsorted(cumulative, draw * (cumulative[-1:].sum() + np.exp(log_stay - top)))
            )
            if pick < len(cumulative) and len(active) < MOST_ACTIVE:
                active, slabs = (
                    np.append(active, pick % width),
                    np.append(slabs, SLABS[pick // width]),
                )
            if step % 3 and step >= burn_in:
                continue
            inverse = self._inverse(active, slabs)[1]
            coefficients = inverse @ self.cross[active]
            # Deviations that no site absorbed act as noise, so the noise may exceed the sites' own.
            left = self.total - float(coefficients @ self.cross[active])
            dispersion = max(left / max(self.freedom, 1), 1)
            if step >= burn_in:
                kept += 1
                dispersions += dispersion
                mean[active] += coefficients
                second[active[:, None], active] += dispersion * inverse + np.outer(
                    coefficients, coefficients
                )
                inclusion[active] += 1
        return mean / kept, second / kept, inclusion / kept, dispersions / kept

    def _inverse(self, active: Integers, slabs: Floats) -> tuple[Floats, Floats]:
        rows = self.gram[active]
        return rows, np.asarray(np.linalg.inv(rows[:, active] + np.diag(1 / slabs)))
