"""A site's effect if it stands apart: a sparse fit to its own data, or no effect at all.

The shared columns are only candidates here, beside the site's own terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialweave_numerics.hierarchical.fitting import EFFECT_SPARSITY
from trialweave_numerics.hierarchical.surface import Surface
from trialweave_numerics.terms.library import TermLibrary
from trialweave_numerics.terms.model_averaging import average_models, log_evidence
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.reference import reference_of
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

STEPS = 300
# A first term is less likely than in the shared surface: a site often stands apart by lacking it.
SPARSITY = EFFECT_SPARSITY._replace(first_term=0.2)
LEVEL_SPREAD = 4.0  # the least prior SD of such a site's average effect, in standard errors
# The odds that the treatment does nothing there, against a constant effect that is estimated at
# zero. More would add over 6% to the mean squared error of a small constant effect.
INACTIVE_ODDS = 0.3


@dataclass(frozen=True)
class SiteAnswer:
    """A site's regression on the leading columns of the surface, then on terms of its own."""

    moments: Moments
    own_terms: Sequence[Term]

    @property
    def shared(self) -> int:
        return len(self.moments.cross) - len(self.own_terms)


class Effect(NamedTuple):
    terms: list[Term]
    mean: Floats
    covariance: Floats

    def mixed(self, other: "Effect", share: float) -> "Effect":
        """With probability `share` it is `other`, whose terms begin with these."""
        extra = (0, len(other.terms) - len(self.terms))
        gap = other.mean - np.pad(self.mean, extra)
        covariance = (1 - share) * (np.pad(self.covariance, extra) + share * np.outer(gap, gap))
        return Effect(
            other.terms, other.mean - (1 - share) * gap, covariance + share * other.covariance
        )


class Apart:
    def __init__(self, library: TermLibrary, surface: Surface, answer: SiteAnswer) -> None:
        self.library, self.surface, self.answer = library, surface, answer
        given, count = answer.moments, answer.shared
        gram, cross = given.gram, given.cross
        fit = np.linalg.lstsq(gram[:count, :count], cross[:count], rcond=1e-10)[0]
        # The site's own terms were picked for fitting well, so their gain is not taken off.
        dispersion = max(
            (given.total - float(cross[:count] @ fit)) / max(given.freedom - count, 1), 1
        )
        self.moments = Moments(
            gram / dispersion, cross / dispersion, given.total / dispersion, given.freedom
        )
        self.terms = [*(column.term for column in surface.columns[:count]), *answer.own_terms]
        own_variances = reference_of(library).variances([(), *answer.own_terms])[1:]
        self.variances = np.append(np.ones(count), own_variances)

        information, score = self.moments.gram[0, 0], self.moments.cross[0]
        level_spread = LEVEL_SPREAD**2 + information * np.sum(surface.offset[:2] ** 2)
        distance = (score - information * surface.offset[0]) ** 2 / information
        log_level = -0.5 * (np.log1p(level_spread) + distance / (1 + level_spread))
        sparse = log_evidence(library, self.terms, self.moments, self.variances, SPARSITY)
        active = sparse + 0.5 * score**2 / information
        either = np.logaddexp(active, np.log(INACTIVE_ODDS))
        self.active_share = float(np.exp(active - either))
        self.log_likelihood = float(log_level + either)  # relative to that of no effect

    def effect(self, shape_covariance: Floats, rng: np.random.Generator) -> Effect:
        surface, count, own = self.surface, self.answer.shared, len(self.answer.own_terms)
        fit = average_models(
            self.library,
            self.terms,
            self.answer.moments,
            self.variances,
            STEPS,
            rng,
            sparsity=SPARSITY,
        )
        expand = np.pad(surface.loadings[:, :count], (0, own))
        expand[len(surface.loadings) :, count:] = np.eye(own)
        # The shared shape is uncertain too, in proportion to how much of it the site takes.
        taken = np.clip(fit.mean[1] / surface.offset[1], -2, 2) if count > 1 else 0.0
        covariance = expand @ fit.covariance @ expand.T
        covariance += np.pad(taken**2 * shape_covariance, (0, own))
        terms = [*surface.posterior.terms, *self.answer.own_terms]
        inactive = Effect(terms, np.zeros(len(terms)), np.zeros_like(covariance))
        return inactive.mixed(Effect(terms, expand @ fit.mean, covariance), self.active_share)
