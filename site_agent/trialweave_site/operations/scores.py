"""Each person's scores. They use that person's row and the request, and nothing else."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.average_effect import randomised
from trialweave_numerics.hierarchical.spread import spread_of
from trialweave_numerics.pseudo_outcomes.released import inflation
from trialweave_numerics.scores import (
    between,
    largest_contrast,
    largest_residual,
    loaded,
    shortening,
)
from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_protocol.bases import risk_scale, weighted_sum
from trialweave_protocol.operations.scores import Coefficients, Fitted, Scores
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.pseudo_outcomes import steered_outcomes
from trialweave_site.unreleased import Contributions


class Residuals(NamedTuple):
    """Each person's, from the request's fit."""

    chance: Floats
    contrast: Floats  # 0 for anyone who had no chance of the other arm
    effect: Floats
    residual: Floats
    unit: Floats  # in which the residual is clipped
    emphasis: Floats | None  # on their columns


def residuals_of(request: Scores, cohort: Cohort, heights: BasisEvaluator) -> Residuals:
    shared, own = request.shared, request.own.get(cohort.trial) or Fitted()

    def value(pairs: Coefficients) -> Floats:
        terms = [request.terms[place] for place, _ in pairs]
        return weighted_sum(heights.design(terms), [coefficient for _, coefficient in pairs])

    chance = (cohort.chance + value(shared.allocation + own.allocation)).clip(0, 1)
    contrast = (cohort.treatment - chance) * randomised(chance) * randomised(cohort.chance)
    prognosis, effect = value(shared.prognosis + own.prognosis), value(shared.effect + own.effect)
    uneven, scale = spread_of(value(shared.log_spread)), request.rows.scale
    unit, emphasis = shared.scale * own.scale * uneven, None
    if request.relative:
        effect *= risk_scale(prognosis)
    elif shared.log_spread:
        emphasis = 1 / uneven
    if limits := scale.limits if scale.bounded else request.ceiling and (0, request.ceiling):
        prognosis = between(limits, prognosis)
    if scale.bounded:
        unit = largest_residual(scale.limits, prognosis, effect, chance)
    losses = own.losses if cohort.trial in request.own else shared.losses
    outcome = steered_outcomes(cohort, losses, prognosis + contrast * effect)
    unit = unit * inflation(request.rows, cohort.covariates, losses).unit
    return Residuals(
        chance, contrast, effect, outcome - prognosis - contrast * effect, unit, emphasis
    )


def scores(request: Scores, cohort: Cohort) -> Contributions:
    heights = BasisEvaluator(cohort.covariates, keep=False)
    chance, contrast, _, residual, unit, emphasis = residuals_of(request, cohort, heights)
    residual = residual / unit
    inside, residual = np.abs(residual) < request.clip, residual.clip(-request.clip, request.clip)

    design = heights.design(request.terms[: len(request.loadings)])
    weights = residual * contrast / largest_contrast(chance) if request.contrasted else residual
    vectors = np.empty((len(cohort), request.width), order="F")
    columns = loaded(design, np.array(request.loadings))
    if emphasis is not None:
        columns *= emphasis[:, None]
    factors = shortening(columns, request.reach) * weights
    np.multiply(columns, factors[:, None], out=vectors[:, : request.columns])
    if request.spread:
        spread = np.column_stack([inside, np.square(residual / request.clip)])
        vectors[:, request.columns :] = request.spread * spread
    return Contributions(vectors)
