"""The adjusted difference between an observational site's arms, as a sparse surface."""

from collections.abc import Callable, Sequence

import numpy as np

from trialweave_numerics.fusion.nuisances import SEARCHED, Residuals
from trialweave_numerics.likelihoods import pseudo_inverse, square_root
from trialweave_numerics.terms.dictionary import Screened, first_terms, refined_terms
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary, covariates_of
from trialweave_numerics.terms.model_averaging import Posterior, average_models, missed_square
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.reference import reference_of
from trialweave_numerics.terms.screening import evidence, screen_roles, screened_terms
from trialweave_numerics.terms.search import Choice, Search, orthonormal, whitener
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats, Integers

MOST_CANDIDATES = 250
BLOCK_ROWS = 4096
FIRST_STEPS, FINAL_STEPS = 400, 1000
LEAST_INCLUSION = 0.008

Usable = Callable[[Sequence[Term]], list[Term]]  # those that a model may have, in their order


def fit_difference(
    library: TermLibrary,
    moderators: Floats,
    residuals: Residuals,
    modifiers: Sequence[Term],
    binary: bool,
    usable: Usable,
    rng: np.random.Generator,
) -> PortableModel:
    """The search starts from the `modifiers` that are of moderators alone."""
    contrast, outcome = residuals.contrast[SEARCHED], residuals.outcome[SEARCHED]
    search = Search(library, BasisEvaluator(moderators[SEARCHED]), contrast)
    start = [Choice(True, term) for term in _within(library, modifiers)]
    chosen = search.run(outcome, contrast[:, None], (True,), start, binary=binary)
    found = [choice.term for choice in chosen]
    screened = _screened(library, search.heights, contrast, outcome)

    def posterior(
        wanted: Sequence[Term], people: Integers, steps: int
    ) -> tuple[Posterior, Moments]:
        terms = list(dict.fromkeys([(), *found, *wanted]))[:MOST_CANDIDATES]
        moments = _moments(terms, moderators, residuals, people)
        variances = reference_of(library).variances(terms)
        return average_models(library, terms, moments, variances, steps, rng), moments

    everyone = np.arange(len(moderators))
    first, _ = posterior(first_terms(library, screened, [found]), everyone[SEARCHED], FIRST_STEPS)
    refined = refined_terms(library, screened, first, [])
    final, moments = posterior(refined, everyone, FINAL_STEPS)
    return _condensed(final, usable, _missed(library, final, moments))


def likeliest_modifiers(
    library: TermLibrary,
    covariates: Floats,
    contrast: Floats,
    outcome: Floats,
    found: Sequence[Term],
) -> list[Term]:
    """Those that a search has `found`, and then the best of each other set of moderators."""
    heights, contrast = BasisEvaluator(covariates[SEARCHED]), contrast[SEARCHED]
    found = _within(library, found)
    span = orthonormal(heights.design([(), *found]) * contrast[:, None])
    left = outcome[SEARCHED] - span @ (outcome[SEARCHED] @ span)
    ranked = _screened(library, heights, contrast, left).ranked
    best = {covariates_of(term): term for term in reversed(ranked)}
    return [*found, *(term for term in ranked if best[covariates_of(term)] == term)]


def _within(library: TermLibrary, terms: Sequence[Term]) -> list[Term]:
    return [term for term in terms if max(covariates_of(term)) < len(library.axes)]


def _screened(
    library: TermLibrary, heights: BasisEvaluator, contrast: Floats, outcome: Floats
) -> Screened:
    level = contrast * (contrast @ outcome) / max(float(contrast @ contrast), 1e-100)
    roles = [(contrast + 1e-50, outcome - level)]
    scatters = screen_roles(heights, screened_terms(library), roles, 0.0)[0]
    return Screened(library, evidence(scatters))


def _moments(
    terms: Sequence[Term], moderators: Floats, residuals: Residuals, people: Integers
) -> Moments:
    """A block at a time, since a large site's whole design would not fit in memory."""
    scale = max(residuals.noise, 1e-100) ** -0.5
    contrast, outcome = scale * residuals.contrast, scale * residuals.outcome
    gram, cross = np.zeros((len(terms),) * 2), np.zeros(len(terms))
    for block in np.array_split(people, 1 + len(people) // BLOCK_ROWS):
        design = BasisEvaluator(moderators[block]).design(terms)
        design *= contrast[block, None]
        gram += design.T @ design
        cross += outcome[block] @ design
    return Moments(gram, cross, float(np.square(outcome[people]).sum()), len(people))


def _missed(library: TermLibrary, fit: Posterior, moments: Moments) -> float:
    gram, score = moments.gram, moments.cross - moments.gram @ fit.mean
    centred = gram[1:, 1:] - np.outer(level := gram[0, 1:] / gram[0, 0], gram[0, 1:])
    root, lengths = whitener(centred), np.diag(centred).clip(0)
    return missed_square(
        library, fit, root.T @ centred, lengths, (score[1:] - level * score[0]) @ root
    )


def _condensed(posterior: Posterior, usable: Usable, missed: float) -> PortableModel:
    """Projected on the likeliest terms that may leave. What is lost goes to the intervals."""
    order = np.argsort(-posterior.inclusion, kind="stable")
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
    unseen = max(lost, 0) + missed
    return PortableModel(
        basis=Basis(terms=tuple(terms)),
        coefficients=mean,
        covariance_root=square_root(covariance).T,
        approximation_variance=float(f"{unseen / gram[0, 0]:.2g}"),
    )
