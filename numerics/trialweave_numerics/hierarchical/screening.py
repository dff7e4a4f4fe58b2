"""A cheap look at many terms, one at a time, to decide which deserve a place in a dictionary."""

from collections.abc import Callable
from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np

from trialweave_numerics.hierarchical.shapes import Heights, Vocabulary, covariates_of
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Flags, Floats

MOST_PAIRS = 5000
MOST_BOWED_PAIRS = 800
MOST_TRIPLES = 1200
BLOCK = 500

Withhold = Callable[[Floats], Flags]  # from a design to the columns that too few people support


@lru_cache(maxsize=4)
def screened_products(vocabulary: Vocabulary) -> list[Term]:
    """Products of the plainest shapes, as many kinds as the number of covariates allows."""
    lines = [term[0] for term in vocabulary.lines]
    plain = sorted([*lines, *(term[0] for term in vocabulary.bows)], key=lambda f: f.covariate)
    paired = plain if comb(len(plain), 2) <= MOST_BOWED_PAIRS else lines
    terms: list[Term] = list(combinations(paired[: int((2 * MOST_PAIRS) ** 0.5)], 2))
    if comb(len(lines), 3) <= MOST_TRIPLES:
        terms += combinations(lines, 3)
    return [term for term in terms if len(set(covariates_of(term))) == len(term)]


def scatter(design: Floats, residual: Floats) -> Floats:
    """Per column: the score, its variance, their ratio's square, the variance's square, and 1.

    Summed over sites, these give a column's mean coefficient and how much it varies among them.
    """
    information = np.einsum("ij,ij->j", design, design)
    informative = information > 1e-10 * information.max(initial=0)
    variance = float(np.mean(residual**2))
    if variance <= 0:
        return np.zeros((5, design.shape[1]))
    score = residual @ design / variance * informative
    information = information / variance * informative
    squared = score**2 / np.where(informative, information, 1)
    return np.array([score, information, squared, information**2, informative])


def screen(
    heights: Heights, terms: list[Term], multiplier: Floats, residual: Floats, withhold: Withhold
) -> Floats:
    """The scatter of each term times `multiplier`, beyond the multiplier itself."""
    blocks = [np.zeros((5, 0))]
    weights = multiplier**2 / np.sum(multiplier**2)
    for start in range(0, len(terms), BLOCK):
        design = heights.design(terms[start : start + BLOCK])
        design[:, withhold(design)] = 0
        design -= weights @ design
        design *= multiplier[:, None]
        blocks.append(scatter(design, residual))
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
