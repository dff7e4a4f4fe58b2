"""Each person's scores. They use that person's row and the request, and nothing else."""

import numpy as np

from trialweave_numerics.hierarchical.vocabulary import Heights
from trialweave_numerics.regression import expit
from trialweave_protocol.bases import risk_scale
from trialweave_protocol.operations.scores import Coefficients, Fitted, Scores
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import Contributions


def scores(request: Scores, cohort: Cohort) -> Contributions:
    heights, people = Heights(cohort.covariates), len(cohort)
    fit = request.fits.get(cohort.trial) or request.fits.get("") or Fitted()

    def value(pairs: Coefficients) -> Floats:
        terms = [request.terms[place] for place, _ in pairs]
        return heights.design(terms) @ np.array([coefficient for _, coefficient in pairs])

    chance = (cohort.chance + value(fit.allocation)).clip(0, 1)
    if fit.propensity:
        chance = expit(value(fit.propensity))
    # In a stratum with one arm there is no contrast, whatever the request says.
    contrast = (cohort.treatment - chance) * (cohort.chance % 1 != 0)
    prognosis, relative = value(fit.prognosis), np.ones(people)
    if request.logistic:
        prognosis, relative = expit(prognosis), risk_scale(prognosis)
    residual = (cohort.outcome - prognosis - contrast * relative * value(fit.effect)) / fit.scale

    plain, contrasted = (
        heights.design(request.terms[: len(each)]) @ np.array(each or np.zeros((0, 0)))
        for each in (request.plain, request.contrasted)
    )
    columns = np.hstack([plain, contrasted])
    if request.reach:
        lengths = np.sqrt(np.einsum("ij,ij->i", columns, columns))
        columns *= (request.reach / np.maximum(lengths, request.reach))[:, None]
    columns[:, plain.shape[1] :] *= contrast[:, None]
    clip = request.clip or np.inf
    inside, residual = np.abs(residual) < clip, residual.clip(-clip, clip)
    if request.products:
        return Contributions(np.column_stack([columns, residual]), outer=True)
    columns *= residual[:, None]
    if request.spread:
        spread = request.spread * np.column_stack([inside, np.square(residual / clip)])
        columns = np.hstack([columns, spread])
    return Contributions(columns)
