"""From looks to sparse posteriors, to screens, and to the error that a sparse fit leaves."""

from collections.abc import Mapping, Sequence

import numpy as np

from trialweave_numerics.hierarchical.averaging import Posterior, average_models
from trialweave_numerics.hierarchical.dictionary import Screened
from trialweave_numerics.hierarchical.looks import Figures, moments_of
from trialweave_numerics.hierarchical.moments import Moments
from trialweave_numerics.hierarchical.screening import screened_terms
from trialweave_numerics.hierarchical.vocabulary import Vocabulary
from trialweave_numerics.hierarchical.working import Crowd
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

# The residuals' variance is known about as well as from so many rows, so a fit that leaves far
# more than noise in the figures widens its own intervals.
KNOWN_VARIANCE = 300
SCREEN_BLOCK = 256
# The SD of each missed direction's coefficient, in its standard errors.
MISSED = np.linspace(0, 1, 200)[1:] ** 2 * 10


def sparse_fit(
    vocabulary: Vocabulary,
    crowd: Crowd,
    contrasted: bool,
    terms: Sequence[Term],
    figures: Figures,
    level: tuple[float, float],
    steps: int,
    rival: Mapping[Term, float] | None = None,
) -> Posterior:
    """`level` is the function's mean and that mean's variance, since looks are within trials."""
    design = crowd.design(terms, contrasted)
    weights = crowd.people * (crowd.contrast_variance > 0 if contrasted else 1)
    means = weights @ design / weights.sum()
    mean, sd = level[0], np.sqrt(level[1])
    moments = moments_of(figures, design) + Moments.of_rows(means[None] / sd, np.array([mean / sd]))
    variances = np.maximum(np.einsum("ij,ij->j", design, design) / len(design) - means**2, 0)
    if contrasted and crowd.binary:
        variances = crowd.heights.design(terms).var(axis=0)
    composite = np.array([[rival.get(term, 0.0)] for term in terms]) if rival else None
    # The sampler's seed is fixed, so that the journal alone gives the same result again.
    rng = np.random.default_rng(0)
    steadied = moments.steadied(KNOWN_VARIANCE)
    return average_models(vocabulary, terms, steadied, variances, steps, rng, composite)


def screen(
    vocabulary: Vocabulary, crowd: Crowd, contrasted: bool, figures: Figures, singles: Floats
) -> Screened:
    """Products are judged beyond the fitted `singles`, which they would otherwise echo."""
    terms, count = screened_terms(vocabulary), len(vocabulary.singles)
    response = figures.response.astype(np.float32)
    blocks = (terms[start : start + SCREEN_BLOCK] for start in range(0, len(terms), SCREEN_BLOCK))
    slopes = np.hstack(
        [np.zeros((response.shape[1], 0))]
        + [response.T @ crowd.design(each, contrasted).astype(np.float32) for each in blocks]
    )
    beyond = figures.values - singles @ figures.response
    scores = np.append(figures.values @ slopes[:, :count], beyond @ slopes[:, count:])
    information = np.square(slopes).sum(axis=0)
    # Of terms that the figures see alike, the one that they see best is the likelier.
    evidence = scores**2 / (information + 0.02 * information.max(initial=0) + 1e-300)
    return Screened(vocabulary, evidence, np.array([scores, information]))


def missed_variance(figures: Figures, fitted: Floats, spent: float, information: Floats) -> float:
    """The mean square, per person, of what a sparse fit has missed: its posterior mean.

    Beside the sparse terms, every direction that was measured has a normal coefficient. Their
    common SD has a flat prior, and its likelihood is that of the fit's residuals, on which the fit
    has `spent` so many degrees of freedom.
    """
    seen = information > 0
    scaled = figures.response[seen] / np.sqrt(information[seen, None])
    reliabilities, directions = np.linalg.eigh(scaled.T @ scaled)
    if not (count := len(reliabilities)):
        return 0.0
    squares = np.square((figures.values - fitted @ figures.response) @ directions)
    left = max(1 - spent / count, 0.2)
    growth = 1 + MISSED[:, None] ** 2 * reliabilities.clip(0, 1)
    log_likelihood = -0.5 * (left * np.log(growth) + squares / growth).sum(axis=1)
    weights = np.exp(log_likelihood - log_likelihood.max()) * np.gradient(MISSED)
    weights /= 1 + MISSED**2
    return float(weights @ MISSED**2 / weights.sum() * count / information.sum())
