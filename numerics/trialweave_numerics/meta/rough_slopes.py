"""A regression from tiny trials that needs no scale, as a start for one step of Newton's method.

From slopes of zero, that step would fall short wherever a covariate predicts the outcome well.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trialweave_numerics.likelihoods import Outcomes, penalised_mode
from trialweave_numerics.triangles import lower_triangle, symmetric
from trialweave_protocol.operations.products import ROUGH_PART, Gauge
from trialweave_protocol.wire import Flags, Floats

# On a slope for one standard deviation, and on an arm's effect, so that five people have a fit.
_SLOPE_RIDGE, _EFFECT_RIDGE = 1.0, 0.25
_FARTHEST = 3.0  # standard deviations, which bounds anyone's part
_LEAST_UNEXPLAINED = 0.1  # of a measurement's variance; less could be the noise's doing


class RoughFit(NamedTuple):
    effects: Floats  # of each later arm, unless the model is linear
    slopes: Floats  # for a standard deviation of each term and, in a linear model, of the outcome
    unexplained: float  # the share of a linear model's variance within arms


def rough_figures(in_arm: Flags, terms: Floats, outcomes: Outcomes) -> Floats:
    """One trial's, as `Gauge` lists them."""
    if outcomes.family == "linear":
        # Within arms, so that a huge effect does not pass for spread.
        by_arm = replace(outcomes, stratum=in_arm.argmax(axis=1))
        columns = _standardised(np.column_stack([terms, outcomes.values]), by_arm)
        return lower_triangle(columns.T @ columns)
    # At this overdispersion no count, however large, has more weight than one.
    counts = outcomes.family == "negative-binomial"
    outcomes = replace(outcomes, conditional=True, overdispersion=1.0 if counts else None)
    terms, arms = _standardised(terms, outcomes), in_arm[:, 1:]
    ridge = np.repeat([_EFFECT_RIDGE, _SLOPE_RIDGE], [arms.shape[1], terms.shape[1]])
    columns = np.column_stack([arms, terms]).astype(np.float64)
    at = penalised_mode(columns, outcomes, 0 * ridge, np.eye(len(ridge)), ridge)[0]
    triangle = lower_triangle(at.information)
    working = at.information @ at.coefficients + at.score
    spare = len(columns) - outcomes.intercepts
    return np.concatenate([triangle, working, [spare], np.square(terms).sum(axis=0)])


def _standardised(columns: Floats, outcomes: Outcomes) -> Floats:
    """A column's squares add up to about its people who are off the commonest value.

    By its deviation alone, a level that one person has would count for the whole trial.
    """
    centred, spare = outcomes.centred(columns), max(len(columns) - outcomes.intercepts, 1)
    commonest = [np.unique(each, return_counts=True)[1].max() for each in columns.T]
    off = (len(columns) - np.array(commonest)) / max(len(columns) - 1, 1)
    spreads = np.sqrt(np.square(centred).sum(axis=0) / spare)
    varies = spreads > 1e-9 * np.abs(columns).max(axis=0, initial=0)
    scaled = centred * np.sqrt(off) / np.where(varies, spreads, np.inf)
    return np.clip(scaled, -_FARTHEST, _FARTHEST)


def rough_fit(request: Gauge, total: Floats) -> RoughFit:
    width, terms = request.regressed, len(request.rows.terms)
    products, squares = symmetric(total, width)
    values, vectors = np.linalg.eigh(products[:-1, :-1])
    scores, whole = products[-1, :-1], max(products[-1, -1], ROUGH_PART * width)
    coefficients = vectors @ (scores @ vectors / values.clip(2 * ROUGH_PART * np.sqrt(width)))
    effects, slopes = np.split(coefficients, [width - 1 - terms])
    if not request.linear:
        return RoughFit(effects, slopes * np.sqrt((squares / whole).clip(0, 1)), 1.0)
    slopes *= np.sqrt(np.diag(products)[:-1].clip(0) / whole)
    # Each term explains one person's worth by chance.
    explained = (coefficients @ scores - terms) / (whole - terms)
    return RoughFit(effects, slopes, float(np.clip(1 - explained, _LEAST_UNEXPLAINED, 1)))
