"""A cheap look at many terms, one at a time, to decide which deserve a place in a dictionary."""

from collections.abc import Callable
from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np

from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary, covariates_of
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Flags, Floats

MOST_PAIRS = 5000
MOST_BOWED_PAIRS = 800
MOST_TRIPLES = 1200
BLOCK = 500
SCATTER_ROWS = 5

Withhold = Callable[[Floats], Flags]  # from a design to the columns that too few people support


@lru_cache(maxsize=4)
def screened_products(vocabulary: Vocabulary) -> list[Term]:
    """Products of the plainest shapes, as many kinds as the number of covariates allows."""
    lines = [term[0] for term in vocabulary.plain]
    plain = sorted([*lines, *(term[0] for term in vocabulary.bows)], key=lambda f: f.covariate)
    paired = plain if comb(len(plain), 2) <= MOST_BOWED_PAIRS else lines
    terms: list[Term] = list(combinations(paired[: int((2 * MOST_PAIRS) ** 0.5)], 2))
    if comb(len(lines), 3) <= MOST_TRIPLES:
        terms += combinations(lines, 3)
    return [term for term in terms if len(set(covariates_of(term))) == len(term)]


def screened_terms(vocabulary: Vocabulary) -> list[Term]:
    return [*vocabulary.singles, *screened_products(vocabulary)]


def level_scatter(estimate: float, information: float) -> Floats:
    """The scatter of one coefficient, from its estimate."""
    return np.array([estimate, 1, estimate**2, information, 1 / information]) * information


def scatter(design: Floats, residual: Floats, least_noise: float) -> Floats:
    """Per column: the score, its variance, their ratio's square, the variance's square, and 1.

    Summed over sites, these give a column's mean coefficient and how much it varies among them.
    """
    squares = np.square(design)
    lengths = squares.sum(axis=0)
    slopes = residual @ design / np.maximum(lengths, 1e-100)
    sandwich = residual**2 @ squares - slopes * (
        2 * residual @ (squares * design) - slopes * np.einsum("ij,ij->j", squares, squares)
    )
    # The larger of the sandwich and the plain variance, so that no few rows pass for a signal.
    variance = np.maximum(sandwich, lengths * max(np.mean(residual**2), least_noise))
    informative = (lengths > 1e-10 * lengths.max(initial=0)) & (variance > 0)
    weight = informative * lengths / np.where(informative, variance, 1)
    score, information = slopes * lengths * weight, lengths * weight
    squared = score**2 / np.where(informative, information, 1)
    return np.array([score, information, squared, information**2, informative])


def screen(
    heights: Heights,
    terms: list[Term],
    multiplier: Floats,
    residual: Floats,
    withhold: Withhold,
    least_noise: float,
) -> Floats:
    """The scatter of each term times `multiplier`, beyond the multiplier itself."""
    blocks = [np.zeros((SCATTER_ROWS, 0))]
    weights = multiplier**2 / np.sum(multiplier**2)
    for start in range(0, len(terms), BLOCK):
        design = heights.design(terms[start : start + BLOCK])
        design[:, withhold(design)] = 0
        design -= weights @ design
        design *= multiplier[:, None]
        blocks.append(scatter(design, residual, least_noise))
    return np.hstack(blocks)


def dispersion(scatters: Floats) -> tuple[Floats, Floats]:
    """Cochran's Q for each column of summed scatters, and its degrees of freedom."""
    score, information, squared, _, count = scatters
    common = score**2 / np.where(information > 0, information, 1)
    return np.maximum(squared - common, 0), np.maximum(count.round() - 1, 0)


def variation_evidence(statistic: Floats, freedom: Floats) -> Floats:
    """Twice the log likelihood ratio for a coefficient that varies among sites."""
    ratio = np.maximum(statistic / np.maximum(freedom, 1), 1)
    return freedom * (ratio - 1 - np.log(ratio))


def evidence(scatters: Floats) -> Floats:
    """Twice the log likelihood ratio for a term that matters, on average or at some sites."""
    score, information = scatters[:2]
    common = score**2 / np.where(information > 0, information, 1)
    return common + variation_evidence(*dispersion(scatters))
