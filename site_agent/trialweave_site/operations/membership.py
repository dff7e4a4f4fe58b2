"""Totals for fitting the density ratio of a target to the trials."""

import numpy as np

from trialweave_numerics.missing.filling import known_means
from trialweave_numerics.regression import expit
from trialweave_numerics.tall_matrices import row_blocks, totals
from trialweave_protocol.operations.membership import SCORE_EDGES, Relate, Tally, Tilt
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.carried_people import People
from trialweave_site.unreleased import Total


def tilt(request: Tilt, cohort: Cohort) -> Total:
    if (people := People.asked(request, cohort)) is None:
        return Total(0 * request.parts())
    fits, groups = request.recipe.fits, [np.ones(len(people.cohort), dtype=bool)]
    if request.of_target:
        weights = np.tile(people.sampling_weights(request)[:, None], fits)
    else:
        weights = people.weights(request, request.ratio)
    squares = np.square(weights).mean(axis=1)
    if request.recipe.logistic:
        chance = expit(people.log_weights(request.ratio) - request.ratio.log_sizes)
        count = weights if request.of_target else people.counts(request)[:, None]
        mistaken = 1 - chance if request.of_target else chance
        weights = count * np.hstack([mistaken, chance * (1 - chance)])
    elif len(request.ratio.coefficients) > 1:
        groups, weights = list(people.in_arm.T), weights / people.own_chance[:, None]
    if fits > 1:
        weights = weights * (people.cohort.folds(fits) != np.arange(fits)[:, None]).T
    curvature = weights[:, 1] if request.recipe.logistic else weights.mean(axis=1)
    figures = []
    for group in groups:
        figures.append(totals([people.design], (group * weights.T).T).T.ravel())
        if request.has_products:
            figures.append(people.products(group * curvature)[request.features.pairs()])
        figures.append(np.array([squares[group].sum()]))
    return Total(np.concatenate(figures))


def relate(request: Relate, cohort: Cohort) -> Total:
    assert request.relations
    features = request.features
    lines = ((cohort.columns() - features.centres) / features.scales)[
        :, list(request.relations.terms)
    ]
    known, centred = 1.0 * ~np.isnan(lines), np.nan_to_num(lines - known_means(lines))
    return Total(np.ravel([known.T @ known, known.T @ np.nan_to_num(lines), centred.T @ centred]))


def tally(request: Tally, cohort: Cohort) -> Total:
    if (people := People.asked(request, cohort)) is None:
        return Total(0 * request.parts())
    terms = people.design[:, 1 : 1 + len(request.slopes)]
    scores = np.full(len(terms), request.constant)
    for rows in row_blocks(len(terms)):
        block = terms[rows].astype(np.float64)
        scores[rows] += block @ request.slopes
        scores[rows] += np.square(block, out=block) @ request.bends
    bands = np.searchsorted(SCORE_EDGES, scores)
    counts = np.bincount(bands, people.sampling_weights(request), len(SCORE_EDGES) + 1)
    return Total(counts.astype(np.float64))
