"""Effects and their variances from each arm's published counts or moments.

Arguments have the treated in their first row and the controls in their second.
"""

import math

import numpy as np

from trialweave_protocol.wire import Floats


def from_counts(events: Floats, sizes: Floats, measure: str) -> tuple[Floats, Floats]:
    values, variances = arms_from_counts(events, sizes, measure)
    return values[0] - values[1], variances.sum(axis=0)


def arms_from_counts(events: Floats, sizes: Floats, measure: str) -> tuple[Floats, Floats]:
    """A study with an empty cell has ½ added to each, though not for a risk difference itself."""
    empty = ((events == 0) | (events == sizes)).any(axis=0)
    totals = sizes + empty
    risks = (events + empty / 2) / totals
    if measure == "risk-difference":
        values, variances = events / sizes, risks * (1 - risks) / totals
    elif measure == "log-risk-ratio":
        values, variances = np.log(risks), (1 - risks) / (totals * risks)
    else:
        values, variances = np.log(risks / (1 - risks)), 1 / (totals * risks * (1 - risks))
    return values, variances


def arms_from_rates(events: Floats, exposures: Floats) -> tuple[Floats, Floats]:
    """Log rates and their Poisson variances. A study with an empty arm has ½ added to each."""
    events = events + (events == 0).any(axis=0) / 2
    return np.log(events / exposures), 1 / events


def from_means(
    means: Floats, deviations: Floats, sizes: Floats, measure: str
) -> tuple[Floats, Floats]:
    """The mean difference, or Hedges' g with its exact correction."""
    difference = means[0] - means[1]
    if measure == "mean-difference":
        return difference, (np.square(deviations) / sizes).sum(axis=0)
    df = sizes.sum(axis=0) - 2
    pooled = np.sqrt(((sizes - 1) * np.square(deviations)).sum(axis=0) / df)
    g = np.array([hedges_correction(each) for each in df]) * difference / pooled
    return g, (1 / sizes).sum(axis=0) + np.square(g) / (2 * sizes.sum(axis=0))


def hedges_correction(df: float) -> float:
    return math.exp(math.lgamma(df / 2) - math.lgamma((df - 1) / 2)) / math.sqrt(df / 2)


def combined_means(means: Floats, deviations: Floats, sizes: Floats) -> tuple[float, float, float]:
    """The mean, standard deviation and size of several groups as one."""
    mean = float(np.average(means, weights=sizes))
    squares = (sizes - 1) @ np.square(deviations) + sizes @ np.square(means - mean)
    return mean, math.sqrt(squares / (sizes.sum() - 1)), float(sizes.sum())
