"""One value for each missing covariate, from baseline variables alone.

Neither the arm nor the outcome has a say, so the filled column is itself a baseline variable, and
adjusting for it cannot bias a randomised comparison.
"""

import numpy as np

from trialweave_numerics.tall_matrices import less_means
from trialweave_protocol.wire import Floats

_RIDGE = 1.0  # in people
# A variable that most people lack, and so few have, could separate their outcomes.
_FEWEST_KNOWN = 10


def filled(design: Floats, lines: int, lent: Floats | None = None) -> Floats:
    """In place, a missing value becomes its regression on the person's other terms.

    The first column is the intercept, and the terms are the rest of the first `lines`, on a common
    scale. Later columns are filled in likewise, since a curve of a mean is not the curve's mean.
    `lent` receives what each known value adds to its column's total through the filled ones.
    """
    blank = np.isnan(design)
    if not blank.any():
        return design
    means = np.nansum(design, axis=0) / np.maximum((~blank).sum(axis=0), 1)
    centred = np.where(blank, 0, design - means)
    patterns: dict[bytes, list[int]] = {}
    for column in np.flatnonzero(blank.any(axis=0)).tolist():
        patterns.setdefault(blank[:, column].tobytes(), []).append(column)
    whole = centred[:, :lines].T @ centred[:, :lines]
    for columns in patterns.values():
        lacking = blank[:, columns[0]]
        others = np.setdiff1d(np.arange(1, lines), columns)
        unseen, known = centred[lacking][:, others], max(int(np.sum(~lacking)), 1)
        totals = centred[:, others].sum(axis=0) - unseen.sum(axis=0)
        gram = whole[others][:, others] - unseen.T @ unseen - np.outer(totals, totals) / known
        cross = (centred[:, columns].T @ centred[:, :lines])[:, others].T
        gram += _RIDGE * np.eye(len(others))
        slopes, unseen = np.linalg.solve(gram, cross), unseen - totals / known
        blanks = np.ix_(lacking, np.array(columns))
        design[blanks] = means[columns] + unseen @ slopes
        if lent is not None:
            seen = centred[~lacking][:, others] - totals / known
            cells = np.ix_(~lacking, np.array(columns))
            stands_for = len(unseen) / known + seen @ np.linalg.solve(gram, unseen.sum(axis=0))
            lent[cells] = stands_for[:, None] * (centred[cells] - seen @ slopes)
    return design


def known_means(terms: Floats) -> Floats:
    """NaN for a term that nobody has."""
    sums, known = terms.sum(axis=0), np.full(terms.shape[1], len(terms))
    gapped = terms[:, gaps := np.isnan(sums)]
    sums[gaps], known[gaps] = np.nansum(gapped, axis=0), np.sum(~np.isnan(gapped), axis=0)
    return sums / np.where(known > 0, known, np.nan)


def centred_and_filled(terms: Floats, means: Floats, out: Floats | None = None) -> Floats:
    """A term that does not vary is exactly zero, so that rounding cannot make a faint one of it."""
    if not np.isnan(terms.sum()):
        return less_means(terms, np.nan_to_num(means), out)
    known = len(terms) - np.isnan(terms).sum(axis=0)
    varies = np.fmax.reduce(terms) > np.fmin.reduce(terms)
    varies &= (known >= min(_FEWEST_KNOWN, len(terms) / 2)) & ~np.isnan(means)
    centred = np.where(varies, terms - means, 0)
    spreads = np.where(varies, np.nanstd(centred, axis=0), 1)
    design = np.column_stack([np.ones(len(terms)), centred / spreads])
    return np.multiply(filled(design, design.shape[1])[:, 1:], spreads, out=out)
