"""A cheap look at many terms, one at a time, to decide which deserve a place in a dictionary."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np

from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary, covariates_of
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

MOST_PAIRS = 5000
MOST_BOWED_PAIRS = 800
MOST_TRIPLES = 1200
BLOCK_CELLS = 50_000  # which stay in the processor's cache
FEWEST_IN_A_BLOCK = 12
SCATTER_ROWS = 5


@lru_cache(maxsize=4)
def screened_products(library: TermLibrary) -> list[Term]:
    """Products of the plainest shapes, as many kinds as the number of covariates allows."""
    lines = [term[0] for term in library.plain]
    plain = sorted([*lines, *(term[0] for term in library.bows)], key=lambda f: f.covariate)
    paired = plain if comb(len(plain), 2) <= MOST_BOWED_PAIRS else lines
    terms: list[Term] = list(combinations(paired[: int((2 * MOST_PAIRS) ** 0.5)], 2))
    if comb(len(lines), 3) <= MOST_TRIPLES:
        terms += combinations(lines, 3)
    return [term for term in terms if len(set(covariates_of(term))) == len(term)]


@lru_cache(maxsize=4)
def _factored(library: TermLibrary) -> tuple[list[Term], list[Term], list[int], list[int]]:
    """The screened products' beginnings and last factors, and each product's place among both."""
    firsts, lasts, products = dict[Term, int](), dict[Term, int](), screened_products(library)
    rows = [firsts.setdefault(term[:-1], len(firsts)) for term in products]
    columns = [lasts.setdefault(term[-1:], len(lasts)) for term in products]
    return list(firsts), list(lasts), rows, columns


def plain_squares(
    heights: BasisEvaluator, library: TermLibrary, multiplier: Floats, residual: Floats
) -> Floats:
    """Each screened product's chi-squared beyond the multiplier, without forming the products."""
    firsts, lasts, rows, columns = _factored(library)
    first, last = heights.design(firsts).T, heights.design(lasts)
    weights, scores = np.square(multiplier), multiplier * residual
    means = (first * weights) @ last / weights.sum()
    cross = (first * scores) @ last - means * scores.sum()
    lengths = (np.square(first) * weights) @ np.square(last) - means**2 * weights.sum()
    return (cross**2 / np.maximum(lengths * np.mean(residual**2), 1e-100))[rows, columns]


def screened_terms(library: TermLibrary) -> list[Term]:
    return [*library.singles, *screened_products(library)]


def level_scatter(estimate: float, information: float) -> Floats:
    """The scatter of one coefficient, from its estimate."""
    return np.array([estimate, 1, estimate**2, information, 1 / information]) * information


def _weights(multiplier: Floats, residual: Floats) -> tuple[Floats, ...]:
    """Of the rows, for the first to fourth powers of a column that is yet to be multiplied."""
    scores, squares = residual * multiplier, np.square(multiplier)
    return scores, np.array([squares, np.square(scores)]), scores * squares, np.square(squares)


def _sums(design: Floats, weights: Sequence[Floats]) -> Floats:
    """Of each column's powers. The design is overwritten."""
    first, squares = weights[0] @ design, np.square(design)
    second, third = weights[1] @ squares, weights[2] @ np.multiply(design, squares, out=design)
    return np.array([first, *second, third, weights[3] @ np.square(squares, out=squares)])


def _scatter(sums: Floats, residual: Floats, least_noise: float) -> Floats:
    cross, lengths, unfitted, third, fourth = sums
    slopes = cross / np.maximum(lengths, 1e-100)
    sandwich = unfitted - slopes * (2 * third - slopes * fourth)
    # The larger of the sandwich and the plain variance, so that no few rows pass for a signal.
    variance = np.maximum(sandwich, lengths * max(np.mean(residual**2), least_noise))
    informative = (lengths > 1e-10 * lengths.max(initial=0)) & (variance > 0)
    weight = informative * lengths / np.where(informative, variance, 1)
    score, information = slopes * lengths * weight, lengths * weight
    squared = score**2 / np.where(informative, information, 1)
    return np.array([score, information, squared, information**2, informative])


def screen_roles(
    heights: BasisEvaluator,
    terms: list[Term],
    roles: Sequence[tuple[Floats, Floats]],
    least_noise: float,
) -> Floats:
    """For each multiplier and its residual, the scatter of each term beyond the multiplier itself.

    A scatter is the score, its variance, their ratio's square, the variance's square, and 1.
    Summed over sites, these give a term's mean coefficient and how much it varies among them.
    """
    weights = [_weights(*role) for role in roles]
    shares = [multiplier**2 / np.sum(multiplier**2) for multiplier, _ in roles]
    sums = np.empty((len(roles), SCATTER_ROWS, len(terms)))
    width = max(BLOCK_CELLS // len(heights.covariates), FEWEST_IN_A_BLOCK)
    for start in range(0, len(terms), width):
        design = heights.design(terms[start : start + width])
        for own, share, weight in zip(sums, shares, weights, strict=True):
            own[:, start : start + width] = _sums(design - share @ design, weight)
    return np.array([_scatter(s, r, least_noise) for s, (_, r) in zip(sums, roles, strict=True)])


def dispersion(scatters: Floats, share: Floats | float = 1.0) -> tuple[Floats, Floats]:
    """Cochran's Q for each column of summed scatters, and its degrees of freedom.

    Where only a `share` of the sites measured a column, the others count as zeros in its mean.
    """
    score, information, squared, _, count = scatters
    common = score**2 / np.where(information > 0, information, 1)
    return np.maximum(squared - share * common, 0), np.maximum(count.round() - share, 0)


def variation_evidence(statistic: Floats, freedom: Floats) -> Floats:
    """Twice the log likelihood ratio for a coefficient that varies among sites."""
    ratio = np.maximum(statistic / np.maximum(freedom, 1), 1)
    return freedom * (ratio - 1 - np.log(ratio))


def evidence(scatters: Floats) -> Floats:
    """Twice the log likelihood ratio for a term that matters, on average or at some sites."""
    score, information = scatters[:2]
    common = score**2 / np.where(information > 0, information, 1)
    return common + variation_evidence(*dispersion(scatters))
