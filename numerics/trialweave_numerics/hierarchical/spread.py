"""How the spread of a measurement's noise depends on the covariates.

Taken as even, the noise of the most variable people would pass for an effect on them.
"""

import numpy as np

from trialweave_numerics.hierarchical.looks import evident_fit
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.search import whitener
from trialweave_protocol.wire import Floats

LARGEST_SIZE = 5.0  # times the mean size of a residual
SIZE_VARIANCE = 1.0  # of that ratio: 0.57 for normal noise, and more for a long tail
EVIDENT, HOPEFUL = 12.0, 6.0  # chi-squared to enter, and by itself to be tried
STEPS = 4
MOST_ROWS = 12_000
LIMITS = np.log([1 / 3.5, 20])  # of anyone's spread, relative to the usual one


def _excess_sizes(residual: Floats) -> Floats:
    """How far each residual's size is above the mean one, as a share of that."""
    sizes = np.abs(residual) + 1e-100
    sizes = np.minimum(sizes, LARGEST_SIZE * sizes.mean())
    return np.asarray(sizes / sizes.mean() - 1)


def spread_of(logarithms: Floats) -> Floats:
    return np.exp(logarithms.clip(*LIMITS))


def log_spread(centred: Floats, people: Floats, totals: Floats, noise: Floats | float) -> Floats:
    """Sparse slopes of a log-linear model, from the columns' `totals` of the excess sizes.

    Each row stands for so many `people`, and `noise` is the variance added to each total.
    """
    slopes, noise = np.zeros(len(totals)), noise + np.full(len(totals), 1e-9)
    tried = totals**2 > HOPEFUL * (SIZE_VARIANCE * people @ centred**2 + noise)
    if not tried.any():
        return slopes
    columns = np.column_stack([np.ones(len(people)), centred[:, tried]])
    wanted, found = np.append(people.sum(), totals[tried]), np.zeros(1 + tried.sum())
    for _ in range(STEPS):
        weighted = columns * (spread := spread_of(columns @ found))[:, None]
        gram, scatter = (weighted.T * people @ each for each in (columns, weighted))
        root = whitener(SIZE_VARIANCE * scatter + np.diag(np.append(0, noise[tried])))
        target = wanted - people * spread @ columns + gram @ found
        found = evident_fit(Moments.of_rows(root.T @ gram, target @ root), EVIDENT)
    slopes[tried] = found[1:]
    return slopes


def own_spread(
    library: TermLibrary, covariates: Floats, outcome: Floats, residual: Floats
) -> Floats:
    """Of each of a trial's people, whose order must be random. It may follow their mean."""
    terms, rows = [*library.plain, *library.spikes, *library.bows], slice(MOST_ROWS)
    design = BasisEvaluator(covariates[rows]).design(terms)
    columns = np.column_stack([(fitted := outcome - residual)[rows], design])
    columns -= columns.mean(axis=0)
    slopes = log_spread(columns, np.ones(len(columns)), _excess_sizes(residual[rows]) @ columns, 0)
    used = np.flatnonzero(slopes[1:])
    design = BasisEvaluator(covariates).design([terms[j] for j in used])
    logarithms = slopes[0] * fitted + design @ slopes[1:][used]
    return spread_of(logarithms - logarithms.mean())
