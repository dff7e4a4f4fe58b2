"""Each held-out person's score, placed in their leaf and their group. Others add nothing."""

import numpy as np

from trialweave_numerics.scores import loaded
from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_protocol.bases import weighted_sum
from trialweave_protocol.operations.gains import (
    COUNT_WEIGHT,
    GROUP_WEIGHT,
    SQUARE_WEIGHT,
    SumGains,
)
from trialweave_protocol.policies import LEARNING_SHARE
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.scores import residuals_of
from trialweave_site.unreleased import Contributions


def sum_gains(request: SumGains, cohort: Cohort) -> Contributions:
    heights = BasisEvaluator(cohort.covariates)
    fit = residuals_of(request, cohort, heights)
    variance = (fit.chance * (1 - fit.chance)).clip(1e-9)
    rarer, correction = np.minimum(fit.chance, 1 - fit.chance), fit.residual * fit.contrast
    if request.longest:
        correction *= np.minimum(request.longest * rarer.clip(request.least_chance) / fit.unit, 1)
    score = (fit.effect + correction / variance - request.centre) / request.unit
    weight = np.minimum(rarer / request.least_chance, 1)
    weight *= (cohort.lot >= LEARNING_SHARE) & (fit.contrast != 0)
    score = (weight * score).clip(-request.clip, request.clip)

    loadings, ranking = np.array(request.loadings), request.ranking
    loadings = np.hstack([loadings, loadings @ np.eye(2)[np.array(request.treats, dtype=np.intp)]])
    columns = loaded(heights.design(request.terms[: len(loadings)]), loadings)
    leaves, sides = columns[:, :-2], columns[:, -2:]
    predicted = weighted_sum(ranking.basis.evaluate(cohort.covariates), ranking.coefficients)
    groups = np.eye(len(request.edges) + 1)[np.searchsorted(request.edges, predicted)]
    blocks = [
        (leaves, score),
        (groups, GROUP_WEIGHT * score),
        (leaves, COUNT_WEIGHT * weight),
        (groups, COUNT_WEIGHT * weight),
        (sides, SQUARE_WEIGHT * score**2),
    ]
    return Contributions(np.hstack([cells * values[:, None] for cells, values in blocks]))
