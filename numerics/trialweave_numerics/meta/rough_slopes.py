"""A regression from tiny trials that needs no scale, as a start for one step of Newton's method.

From slopes of zero, that step would fall short wherever a covariate predicts the outcome well.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trialweave_numerics.likelihoods import Outcomes, penalised_mode
from trialweave_protocol.wire import Floats

_RIDGE = 1.0  # on a slope for one standard deviation, so that a trial of five has a finite fit
_FARTHEST = 3.0  # standard deviations, which bounds anyone's part
_LEAST_UNEXPLAINED = 0.1  # of a measurement's variance; less could be the noise's doing


class RoughFit(NamedTuple):
    effect: float
    slopes: Floats  # for a standard deviation of each term and, of a measurement, in its own
    unexplained: float  # of a measurement's variance within arms


def rough_products(treated: Floats, terms: Floats, outcomes: Outcomes) -> Floats:
    """One trial's lower triangle, of the arm, the terms and the working outcome."""
    columns = np.column_stack([2 * treated, _standardised(terms, outcomes)])
    if outcomes.family == "linear":
        # Within arms, so that a huge effect does not pass for spread.
        outcomes = replace(outcomes, stratum=treated.astype(np.intp))
        columns = _standardised(np.column_stack([treated, terms, outcomes.values]), outcomes)
        return (columns.T @ columns)[np.tri(columns.shape[1], dtype=bool)]
    # At this overdispersion no count, however large, has more weight than one.
    counts = outcomes.family == "negative-binomial"
    outcomes = replace(outcomes, conditional=True, overdispersion=1.0 if counts else None)
    ridge = np.append(_RIDGE / 16, np.full(terms.shape[1], _RIDGE))
    at = penalised_mode(columns, outcomes, 0 * ridge, np.eye(len(ridge)), ridge)[0]
    working = at.information @ at.coefficients + at.score
    return np.concatenate([at.information[np.tri(len(ridge), dtype=bool)], working, [0]])


def _standardised(columns: Floats, outcomes: Outcomes) -> Floats:
    centred, spare = outcomes.centred(columns), max(len(columns) - outcomes.intercepts, 1)
    spreads = np.sqrt(np.square(centred).sum(axis=0) / spare)
    varies = spreads > 1e-9 * np.abs(columns).max(axis=0, initial=0)
    return np.clip(centred / np.where(varies, spreads, np.inf), -_FARTHEST, _FARTHEST)


def rough_fit(triangle: Floats, width: int, linear: bool) -> RoughFit:
    """From the total, each figure of which has noise of 1."""
    products = np.zeros((width, width))
    products[np.tri(width, dtype=bool)] = triangle
    products += np.tril(products, -1).T
    values, vectors = np.linalg.eigh(products[:-1, :-1])
    inverse = vectors / (values.clip(0) + np.sqrt(width)) @ vectors.T
    scores = products[-1, :-1] * (np.arange(width - 1) >= linear)
    coefficients = inverse @ scores
    if not linear:
        return RoughFit(float(2 * coefficients[0]), coefficients[1:], 1.0)
    # Each term explains one person's worth by chance.
    explained = (coefficients @ scores - (width - 2)) / max(products[-1, -1] - (width - 2), width)
    return RoughFit(0.0, coefficients[1:], max(1 - explained, _LEAST_UNEXPLAINED))
