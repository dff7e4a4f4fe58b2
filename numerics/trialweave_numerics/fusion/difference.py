"""The adjusted difference between an observational site's arms, as a sparse surface."""

from collections.abc import Callable, Sequence

import numpy as np

from trialweave_numerics.fusion.frames import is_curved
from trialweave_numerics.fusion.nuisances import Nuisances, Usable
from trialweave_numerics.hierarchical.averaging import Posterior, average_models
from trialweave_numerics.hierarchical.dictionary import Screened, first_terms, refined_terms
from trialweave_numerics.hierarchical.moments import Moments
from trialweave_numerics.hierarchical.people import BLOCK_ROWS
from trialweave_numerics.hierarchical.reference import reference_of
from trialweave_numerics.hierarchical.screening import evidence, screen, screened_terms
from trialweave_numerics.hierarchical.search import Choice, Search
from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary, covariates_of
from trialweave_numerics.likelihoods import pseudo_inverse, square_root
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_CANDIDATES, MOST_TERMS = 250, 50
FIRST_STEPS, FINAL_STEPS = 400, 1000
LEAST_INCLUSION = 0.008
# Intervals allow for so many coefficients' worth of terms too faint to find, set by simulation.
UNSEEN_ALWAYS, UNSEEN_PER_SHAPE = 2.0, 2.0


def fit_difference(
    vocabulary: Vocabulary,
    moderators: Floats,
    nuisances: Nuisances,
    thin: Callable[[Floats], Flags],
    usable: Usable,
    rng: np.random.Generator,
) -> PortableModel:
    """`thin` flags the columns of a design, on the searched rows, that too few people support."""
    rows = nuisances.searched
    contrast, residual = nuisances.contrast[rows], nuisances.residual[rows]
    search = Search(vocabulary, Heights(moderators[rows]), contrast)
    start = [
        Choice(True, term)
        for term in nuisances.modifiers
        if max(covariates_of(term)) < moderators.shape[1]
    ]
    found = [choice.term for choice in search.run(residual, contrast[:, None], (True,), start)]
    level = contrast * (contrast @ residual) / (contrast @ contrast)
    scatters = screen(
        search.heights, screened_terms(vocabulary), contrast, residual - level, thin, 0.0
    )
    screened = Screened(vocabulary, evidence(scatters))

    def posterior(wanted: Sequence[Term], people: Integers, steps: int) -> Posterior:
        terms = list(dict.fromkeys([(), *found, *wanted]))[:MOST_CANDIDATES]
        unsupported = thin(search.heights.design(terms))
        terms = [term for term, drop in zip(terms, unsupported, strict=True) if not drop]
        moments = _moments(terms, moderators, nuisances, people)
        variances = reference_of(vocabulary).variances(terms)
        return average_models(vocabulary, terms, moments, variances, steps, rng)

    first = posterior(first_terms(vocabulary, screened, [found]), rows, FIRST_STEPS)
    refined = refined_terms(vocabulary, screened, first, [])
    return _condensed(posterior(refined, np.arange(len(moderators)), FINAL_STEPS), usable)


def _moments(
    terms: Sequence[Term], moderators: Floats, nuisances: Nuisances, people: Integers
) -> Moments:
    """A block at a time, since a large site's whole design would not fit in memory."""
    scale = nuisances.scale()
    contrast, residual = scale * nuisances.contrast, scale * nuisances.residual
    gram, cross = np.zeros((len(terms),) * 2), np.zeros(len(terms))
    for block in np.array_split(people, 1 + len(people) // BLOCK_ROWS):
        design = Heights(moderators[block]).design(terms)
        design *= contrast[block, None]
        gram += design.T @ design
        cross += residual[block] @ design
    return Moments(gram, cross, float(np.square(residual[people]).sum()), len(people))


def _condensed(posterior: Posterior, usable: Usable) -> PortableModel:
    """Projected on the likeliest terms that may leave. What is lost goes to the intervals."""
    order = np.argsort(-posterior.inclusion, kind="stable")[:MOST_TERMS]
    terms = usable([posterior.terms[j] for j in order if posterior.inclusion[j] > LEAST_INCLUSION])
    kept, gram = [posterior.terms.index(term) for term in terms], posterior.gram
    narrow = gram[np.ix_(kept, kept)]
    ridge = np.diag(1e-4 * np.diag(narrow) * (np.arange(len(kept)) > 0))
    projection = pseudo_inverse(narrow + ridge) @ gram[kept]
    projection[:, kept] = np.eye(len(kept))
    mean = projection @ posterior.mean
    covariance = projection @ posterior.covariance @ projection.T

    whole = posterior.covariance + np.outer(posterior.mean, posterior.mean)
    lost = np.sum(whole * gram) - np.sum((covariance + np.outer(mean, mean)) * narrow)
    shapes = posterior.inclusion @ [is_curved(term) for term in posterior.terms]
    unseen = max(lost, 0) + UNSEEN_ALWAYS + UNSEEN_PER_SHAPE * shapes
    return PortableModel(
        basis=Basis(terms=tuple(terms)),
        coefficients=mean,
        covariance_root=square_root(covariance).T,
        approximation_variance=float(f"{unseen / gram[0, 0]:.2g}"),
    )
