"""A source's sums for fusion's regressions.

Why this is safe. Only the totals leave, with the noise that the request sets. The columns and
predictors come from another member, which may have aimed them at someone. So a person counts for
less where their columns are long, and predictors that tell the arms apart are ignored.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from trialweave_numerics.average_effect import average_effect, randomised
from trialweave_numerics.fusion.nuisances import (
    FOLDS,
    Residuals,
    cross_fit,
    cross_fitted_chance,
    outcome_terms,
    plain_terms,
)
from trialweave_numerics.regression import with_intercept
from trialweave_numerics.terms.library import BasisEvaluator, library_of
from trialweave_numerics.terms.search import orthonormal
from trialweave_protocol.operations.contrasts import LONGEST, Contrast, Regression
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.allocation import allocation
from trialweave_site.operations.average import follow_up_among
from trialweave_site.unreleased import Deciding, Statistic, Total

FEWEST_TO_ADJUST = 25
FEWEST_CLUSTERS = 6
FEWEST_FOR_A_MEDIAN = 3
IMBALANCE = 17.0  # a chi-squared on two degrees of freedom that 1 trial in 5,000 passes


class People(NamedTuple):
    residuals: Residuals  # in parts
    chance: Floats
    counted: Floats  # 1 for each person who had a chance of either arm
    average: Floats


def contrast(request: Contrast, cohort: Cohort) -> Deciding:
    if request.rows.observational:
        people = _observed(request, cohort)
    else:
        people = yield from _randomised(request, cohort)
    weights = people.residuals.contrast**2
    errors = _limited(request, people.residuals.errors)
    freedom = max(1 - 2 / len(cohort), 0)  # a tiny trial's errors are about its own arms' means
    figures = [people.average, np.array([weights @ errors**2, freedom * weights.sum()])]
    for regression in request.regressions:
        figures += _sums(request, regression, cohort, people)
    figures.append(follow_up_among(request.small, cohort))
    return Total(np.concatenate(figures), [] if request.rows.observational else [(1, 2)])


contrast_briefly = contrast


def _observed(request: Contrast, cohort: Cohort) -> People:
    """Outside a trial, a confounder too weak to be found must still be adjusted for."""
    terms = dict.fromkeys([(), *plain_terms(library_of(request.axes)), *request.adjusters])
    design, folds = BasisEvaluator(cohort.covariates).design(list(terms)), cohort.folds(FOLDS)
    treatment, outcome = cohort.treatment, cohort.outcome / request.scales.part
    chance = cross_fitted_chance(design, treatment, folds)
    modifying = with_intercept(_predictions(request, cohort)[:, 1:])
    centred = treatment - treatment.mean()
    residuals = cross_fit(design, modifying, centred, treatment - chance, outcome, folds)
    return People(residuals, chance, np.ones(len(cohort)), np.zeros(0))


def _randomised(request: Contrast, cohort: Cohort) -> Generator[Statistic, Any, People]:
    """However confounded a predictor is, it cannot bias a randomised comparison."""
    library, heights = library_of(request.axes), BasisEvaluator(cohort.covariates)
    found = yield from allocation(library, cohort)
    counted, outcome = randomised(found.chance), cohort.outcome / request.scales.part
    contrast = counted * (cohort.treatment - found.chance)
    # Centred on the share that was in fact treated, so that a trial with one arm adds nothing.
    contrast -= counted * contrast.sum() / max(counted.sum(), 1)
    predictions, groups = _predictions(request, cohort), found.design[:, 1:]
    if len(cohort) < FEWEST_TO_ADJUST:
        # Too few to fit anything, so the other site's outcome model is taken as it is.
        adjusted = outcome - _limited(request, predictions[:, 0] - np.median(predictions[:, 0]))
        effect = np.full(len(cohort), _slope(contrast, adjusted))
        residuals = Residuals(contrast, adjusted - adjusted.mean() - contrast * effect, effect)
    else:
        explained = np.square(contrast @ orthonormal(predictions - predictions.mean(axis=0))).sum()
        if explained > min(IMBALANCE / len(cohort), 0.5) * (contrast @ contrast):
            predictions = predictions[:, :0]
        given = np.column_stack([predictions, found.chance, groups])
        prognostic, modifiers = outcome_terms(
            library, cohort.covariates, contrast, outcome, given, cohort.rows.scale.bounded
        )
        baseline = with_intercept(given, heights.design(prognostic))
        modifying = with_intercept(predictions[:, 1:], heights.design(modifiers))
        residuals = cross_fit(baseline, modifying, contrast, contrast, outcome, cohort.folds(FOLDS))
        # Taking out how the effect varies leaves the average among these very people.
        adjusted = residuals.errors + contrast * (counted @ residuals.effect) / max(
            counted.sum(), 1
        )
    adjusted = _limited(request, adjusted - adjusted.mean(), contrast)
    people, mean, variance, _ = average_effect(
        adjusted, cohort.treatment, found.chance, cohort.cluster, groups
    )
    average = np.array([people, people * mean, people**2 * variance])
    return People(residuals, found.chance, counted * (people > 0), average)


def _slope(contrast: Floats, outcome: Floats) -> float:
    return float(contrast @ outcome / max(float(contrast @ contrast), 1e-100))


def _predictions(request: Contrast, cohort: Cohort) -> Floats:
    values = np.column_stack([each.evaluate(cohort.covariates) for each in request.predictors])
    values = np.nan_to_num(values).clip(-1e50, 1e50)
    return (values - values[0]) / request.scales.part


def _sums(
    request: Contrast, regression: Regression, cohort: Cohort, people: People
) -> list[Floats]:
    """One regression's blocks of `Contrast.layout`."""
    columns, residuals = regression.columns.evaluate(cohort.covariates), people.residuals
    by_arm, contrast, outcome = regression.loss == "arms", residuals.contrast, residuals.outcome
    shortened = _shortening(request, regression, columns, np.ones(len(cohort)))
    totals = (people.counted * shortened) @ columns
    # A person's weight must not depend on their arm, so it allows for either.
    rarer = np.minimum(people.chance, 1 - people.chance).clip(1e-9)
    either = 1 - rarer
    if by_arm:
        # Trials are added up, so each one's arms must weigh alike, or trials would confound.
        own = np.where(cohort.treated, people.chance, 1 - people.chance).clip(1e-9)
        ones = np.ones(len(cohort))
        multiplier, either = (ones, ones) if cohort.rows.observational else (0.5 / own, 0.5 / rarer)
        outcome = (cohort.outcome - request.scales.centre) / request.scales.part
    elif regression.loss == "within":
        weights = (contrast * shortened) ** 2
        columns = columns - weights @ columns / max(weights.sum(), 1e-100)
        outcome = outcome - contrast * _slope(contrast, outcome)
    either = either / request.multiplier(regression.loss)
    weights = people.counted * _shortening(request, regression, columns, either) ** 2
    outcome = _limited(
        request, outcome, cohort.treatment - cohort.treatment.mean() if by_arm else contrast
    )
    if by_arm:
        weights = weights * multiplier
        design = (columns[:, :, None] * np.eye(2)[cohort.arm, None]).reshape(len(cohort), -1)
    else:
        design = columns * contrast[:, None]
    weighted = design * weights[:, None]
    gram, scored = weighted.T @ design, regression.scored
    if regression.loss == "within":
        # The trial's own intercept takes this much, which matters where it is tiny.
        gram -= np.outer(weights @ design, weights @ design) / max(weights.sum(), 1e-100)
    inflated = np.zeros(0)
    if cohort.rows.cluster:
        scores = weighted * _limited(request, residuals.errors)[:, None]
        inflated = (np.diag(gram) * _design_effects(scores, cohort))[scored]
    squares = np.array([weights @ outcome**2])
    return [
        gram[regression.products],
        (outcome @ weighted)[scored],
        squares,
        totals[: 0 if by_arm else None],
        inflated,
    ]


def _shortening(
    request: Contrast, regression: Regression, columns: Floats, times: Floats
) -> Floats:
    """What brings each person's columns within the longest that the noise hides."""
    if request.scales.limit is None:
        return np.ones(len(columns))
    lengths = times * np.linalg.norm(columns / regression.reach, axis=1)
    return LONGEST / np.maximum(lengths, LONGEST)


def _limited(request: Contrast, values: Floats, contrast: Floats | None = None) -> Floats:
    """Given the `contrast`, a large effect is first taken out, by medians, and then put back."""
    limit, effects = request.scales.limit or np.inf, 0.0 * values
    if (
        contrast is not None
        and min(np.sum(contrast > 0), np.sum(contrast < 0)) >= FEWEST_FOR_A_MEDIAN
    ):
        rise, run = (
            np.median(v[contrast > 0]) - np.median(v[contrast < 0]) for v in (values, contrast)
        )
        effects = contrast * rise / run
    return effects + (values - effects).clip(-limit, limit)


def _design_effects(scores: Floats, cohort: Cohort) -> Floats:
    """Each column has its own, so one that varies within clusters keeps its precision."""
    starts = np.flatnonzero(np.diff(cohort.cluster, prepend=-1))
    worst = len(cohort) / len(starts)
    if len(starts) < FEWEST_CLUSTERS:
        return np.full(scores.shape[1], worst)  # so few cannot show better
    together = np.square(np.add.reduceat(scores, starts)).sum(axis=0)
    ratios = together / np.square(scores).sum(axis=0).clip(1e-100)
    return np.asarray(ratios * len(starts) / (len(starts) - 3)).clip(1, 2 * worst)
