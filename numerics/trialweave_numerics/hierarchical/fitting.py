"""From looks to sparse posteriors, to screens, and to the error that a sparse fit leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trialweave_numerics.hierarchical.looks import Figures, moments_of
from trialweave_numerics.hierarchical.working_model import Crowd
from trialweave_numerics.tall_matrices import quadratic_forms
from trialweave_numerics.terms.dictionary import Screened
from trialweave_numerics.terms.heavy_tails import effective_people
from trialweave_numerics.terms.library import TermLibrary
from trialweave_numerics.terms.model_averaging import (
    Posterior,
    Sparsity,
    average_models,
    log_evidence,
    missed_square,
)
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.screening import screened_terms
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Flags, Floats

# The residuals' variance is known about as well as from so many rows, so a fit that leaves far
# more than noise in the figures widens its own intervals.
KNOWN_VARIANCE = 300
# Differences between near terms may be unmeasured. The fit so far counts as this share of the
# people, which keeps those differences from growing without bound.
INERTIA = 0.02
EFFECT_SPARSITY = Sparsity(first_term=0.4, thinning=2)
RELATIVE_ODDS = 10  # a ratio carries over between people better than a difference does
NARROWEST = 0.015  # the share of made-up people on whom a product must rest
SCREEN_BLOCK, MOST_JUDGED = 256, 1500


def sparse_fit(
    library: TermLibrary,
    crowd: Crowd,
    contrasted: bool,
    terms: Sequence[Term],
    figures: Figures,
    level: tuple[float, float],
    variance: float,
    so_far: Floats,
    steps: int,
    least: float,
    rivals: Sequence[Mapping[Term, float]] = (),
) -> Posterior:
    """`level` is the function's mean and that mean's variance, since looks are within trials.

    `variance` is the residuals'. A candidate needs the `least` share of its information measured.
    """
    information = crowd.information(contrasted) / variance
    # Each fold of a cross-validation has the same candidates.
    if (key := (contrasted, tuple(terms), variance)) not in crowd.memory:
        design = crowd.design(terms, contrasted)
        centred = crowd.centred(design, information)
        centred *= np.sqrt(information)[:, None]
        crowd.memory[key] = design, centred, centred.T @ centred, broad_enough(terms, centred)
    design, centred, whole, broad = crowd.memory[key]
    weights = crowd.people * (crowd.contrast_variance > 0 if contrasted else 1)
    means = weights @ design / weights.sum()
    mean, sd, moments = level[0], np.sqrt(level[1]), moments_of(figures, design)
    # A term that the figures barely see could take any size in the part of it that they do not.
    seen = broad & (np.diag(moments.gram) >= least * np.diag(whole))
    seen &= np.diag(whole) > 1e-12 * information.sum()
    seen[0] = True
    so_far = crowd.centred(so_far[:, None], information)[:, 0] * np.sqrt(information)
    moments += Moments(
        INERTIA * whole, INERTIA * so_far @ centred, INERTIA * float(so_far @ so_far), 0
    )
    moments += Moments.of_rows(means[None] / sd, np.array([mean / sd]))
    moments = replace(moments, gram=moments.gram * np.outer(seen, seen), cross=moments.cross * seen)
    variances = (np.diag(whole) / (information.sum() + 1e-300)).round(12)
    sums = np.array([[rival.get(term, 0.0) for rival in rivals] for term in terms]) * seen[:, None]
    # The sampler's seed is fixed, so that the journal alone gives the same result again.
    rng = np.random.default_rng(0)
    steadied = moments.steadied(KNOWN_VARIANCE)
    sparsity = EFFECT_SPARSITY if contrasted else Sparsity()
    fit = average_models(library, terms, steadied, variances, steps, rng, sums, sparsity)
    return replace(fit, gram=whole + np.outer(means, means) / sd**2)


def favours_relative(
    library: TermLibrary,
    crowd: Crowd,
    terms: Sequence[Term],
    figures: Figures,
    level: tuple[float, float],
) -> bool:
    """Whether the effect is simpler as a multiple of the risk scale than as a difference."""
    weights = crowd.people * (crowd.contrast_variance > 0)
    design, sd, merits = crowd.heights.design(terms), np.sqrt(level[1]), []
    for scaled in design * crowd.risk_scale[:, None], design:
        means = weights @ scaled / weights.sum()
        moments = moments_of(figures, scaled)
        moments += Moments.of_rows(means[None] / sd, np.array([level[0] / sd]))
        sparse = log_evidence(library, terms, moments, 0 * means, EFFECT_SPARSITY)
        merits.append(sparse + moments.cross[0] ** 2 / moments.gram[0, 0] / 2)
    return bool(merits[0] + np.log(RELATIVE_ODDS) > merits[1])


def broad_enough(terms: Sequence[Term], centred: Floats) -> Flags:
    """A narrow product may have many times more real people than made-up ones.

    Each round would then overshoot along it. A single shape has its margin right.
    """
    broad = effective_people(centred) >= NARROWEST * len(centred)
    return broad | np.array([len(term) < 2 for term in terms])


def screen(
    library: TermLibrary, crowd: Crowd, contrasted: bool, figures: Figures, singles: Floats
) -> Screened:
    """Products are judged beyond the fitted `singles`, which they would otherwise echo."""
    terms, count = screened_terms(library), len(library.singles)
    response = figures.response.astype(np.float32)

    def sums(weights: NDArray[np.floating], wanted: Sequence[Term]) -> Floats:
        blocks = (wanted[at : at + SCREEN_BLOCK] for at in range(0, len(wanted), SCREEN_BLOCK))
        designs = (
            crowd.design(each, contrasted).astype(weights.dtype, copy=False) for each in blocks
        )
        return np.hstack([np.zeros((weights.shape[1], 0)), *(weights.T @ each for each in designs)])

    values = np.column_stack([figures.values, figures.values - singles @ figures.response])
    both = sums(figures.response @ values, terms)
    scores = np.append(both[0, :count], both[1, count:])
    # Information costs far more than a score, and matters only where that is large.
    claims = np.where([library.kind(term) == 0 for term in terms], np.inf, np.abs(scores))
    judged = np.argsort(-claims, kind="stable")[: MOST_JUDGED + len(library.lines)]
    measured = np.square(sums(response, [terms[j] for j in judged])).sum(axis=0)
    information = np.full(len(terms), measured.max(initial=0))
    information[judged] = measured
    # Of terms that the figures see alike, the one that they see best is the likelier.
    evidence = scores**2 / (information + 0.02 * information.max(initial=0) + 1e-300)
    return Screened(library, evidence, np.array([scores, information]))


def missed_variance(
    library: TermLibrary, crowd: Crowd, fit: Posterior, figures: Figures, variance: float
) -> float:
    """The posterior mean square, per person, of what a sparse fit of the effect lacks."""
    information, design = crowd.information(True) / variance, crowd.design(fit.terms, True)
    residual = figures.values - design @ fit.mean @ figures.response
    centred = crowd.centred(design[:, 1:], information)
    responses, lengths = figures.response.T @ centred, information @ centred**2
    return missed_square(library, fit, responses, lengths, residual) / (information.sum() + 1e-300)


def variance_from_prognosis(crowd: Crowd, prognosis: Posterior) -> float:
    """A bounded outcome's effect is a multiple of the risk scale, which is estimated too."""
    variances = quadratic_forms(crowd.heights.design(prognosis.terms), prognosis.covariance)
    # The square of the risk scale's logarithmic derivative is 1 less the scale.
    squares = np.square(crowd.relative * crowd.fitted[True]) * (1 - crowd.relative)
    return float(np.average(squares * variances, weights=crowd.people))
