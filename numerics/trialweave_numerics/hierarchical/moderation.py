"""A test of whether any covariate modifies the effect, on terms fixed before any outcome is seen.

Scores are taken within sites, so differences between the sites' average effects do not count.
"""

from itertools import combinations, groupby, zip_longest

import numpy as np

from trialweave_numerics.hierarchical.moments import Moments
from trialweave_numerics.hierarchical.people import Columns
from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary, covariates_of
from trialweave_numerics.hierarchical.working import Working, null_residual
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

DRAWS = 3999
MOST_PAIRED_LINES = 12


def tested_terms(vocabulary: Vocabulary, most: int) -> list[Term]:
    """The intercept, then lines, bows and products of two lines."""
    pairs = combinations([line for (line,) in vocabulary.plain[:MOST_PAIRED_LINES]], 2)
    products = [pair for pair in pairs if len(set(covariates_of(pair))) == 2]
    lines = vocabulary.plain
    if len(lines) >= most:
        # Each covariate has a turn before any category has a second, whatever the plan's order.
        turns = zip_longest(*(list(own) for _, own in groupby(lines, covariates_of)))
        lines = [line for turn in turns for line in turn if line]
    return [(), *lines, *vocabulary.bows, *products][:most]


def untested_covariates(vocabulary: Vocabulary, most: int) -> list[int]:
    """Those with a line or level for which the test has no room."""
    tested = set(tested_terms(vocabulary, most))
    return sorted({line[0].covariate for line in vocabulary.plain if line not in tested})


def score_regression(working: Working, columns: Columns, smallest_cell: int) -> Moments:
    """Each person's scores against ones: the moments are the total and its sandwich covariance."""
    contrast = working.people.contrast * working.precision
    residual = null_residual(working)
    # Under the null hypothesis both arms are clipped alike, and no one person makes a score.
    limit = np.sort(np.abs(residual))[-min(smallest_cell, len(residual) // 2)]
    weights = contrast * np.clip(residual, -limit, limit) / np.sqrt(working.noise or np.inf)
    # This multiplies the covariance by the design effect, and leaves the total be.
    widening = np.sqrt(working.design_effect)
    shares = contrast**2 / (contrast @ contrast)
    means = sum(shares[rows] @ columns.on(heights) for rows, heights in working.people.blocks())

    def block(rows: slice, heights: Heights) -> Floats:
        centred = columns.on(heights) - means
        centred[np.abs(centred) < 1e-12] = 0
        scores = centred * (weights[rows] * widening)[:, None]
        return np.column_stack([scores, np.full(len(scores), 1 / widening)])

    return Moments.of(working.people.products(block), len(weights))


def moderation_p(
    vocabulary: Vocabulary, terms: list[Term], moments: Moments, rng: np.random.Generator
) -> float | None:
    """The best of three statistics, against its own simulated null distribution.

    They are the sum of squared scores of the lines, that of the other terms, and the largest.
    """
    variances = np.diag(moments.gram)
    kept = variances > 1e-9 * variances.max(initial=0)
    if not kept.any():
        return None
    spreads = np.sqrt(variances[kept])
    correlation = moments.gram[np.ix_(kept, kept)] / spreads / spreads[:, None]
    root = np.linalg.cholesky(correlation + 1e-8 * np.eye(len(spreads)))
    draws = rng.standard_normal((DRAWS, len(spreads))) @ root.T
    squares = np.square(np.vstack([moments.cross[kept] / spreads, draws]))
    line = np.array([vocabulary.kind(term) == 0 for term in terms])[kept]
    statistics = [squares[:, line].sum(axis=1), squares[:, ~line].sum(axis=1), squares.max(axis=1)]
    tails = np.array([len(each) - np.searchsorted(np.sort(each), each) for each in statistics])
    # Lines are the likeliest moderators, so their sum gets half of the test's size.
    best = (tails / np.array([[2], [1], [1]])).min(axis=0)
    return float(np.mean(best <= best[0]))
