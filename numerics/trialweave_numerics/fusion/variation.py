"""How much the trials' effects differ from each other, along the columns of one regression."""

import numpy as np
from scipy.special import chdtrc

from trialweave_numerics.fusion.sums import Average
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.screening import SCATTER_ROWS, dispersion, level_scatter
from trialweave_protocol.wire import Floats

_LEVEL = 0.02  # over all slopes, since one that varies by chance widens every interval


def scatters(shape: Moments, average: Average, means: Floats, around: Floats) -> Floats:
    """One trial's departure from the coefficients `around`, in as many columns as it has."""
    found = np.zeros((SCATTER_ROWS, len(around)))
    information = np.diag(shape.gram)
    scores = shape.cross - shape.gram @ around[: len(information)]
    for column in np.flatnonzero(information > 1e-8 * information.max()).tolist():
        found[:, column] = level_scatter(scores[column] / information[column], information[column])
    if average.variance > 0:
        found[:, 0] = level_scatter(float(average.effect - means @ around), 1 / average.variance)
    return found


def between_variances(summed: Floats, slopes: int) -> Floats:
    """DerSimonian and Laird's, for the average and for any of the first slopes that clearly differ.

    Later columns are some trial's own favourites, which would seem to differ for that alone.
    """
    statistic, freedom = dispersion(summed)
    information = np.maximum(summed[1], 1e-100)
    weight = np.maximum(information - summed[3] / information, 1e-6 * information)
    clear = chdtrc(np.maximum(freedom, 1), statistic) < _LEVEL / max(slopes, 1)
    clear[0], clear[1 + slopes :] = True, False
    return np.where(clear & (freedom > 0), np.maximum(statistic - freedom, 0) / weight, 0)


def concentration(summed: Floats) -> Floats:
    """The sum of the trials' squared weights: the part of a between variance in their mean."""
    return summed[3] / np.maximum(summed[1], 1e-100) ** 2


def widened(moments: Moments, root: Floats) -> Moments:
    """Where the coefficients are out by a further error, with covariance root @ root.T."""
    reach = moments.gram @ root
    lost = reach @ np.linalg.solve(np.eye(root.shape[1]) + root.T @ reach, root.T)
    gram, cross = moments.gram - lost @ moments.gram, moments.cross - lost @ moments.cross
    return Moments(gram, cross, moments.total, moments.freedom)
