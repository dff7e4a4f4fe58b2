"""Totals of outcomes for transport, and of the trials' models over the target."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.regression import expit
from trialweave_numerics.tall_matrices import totals, weighted_products
from trialweave_protocol.operations.weigh import (
    TO_EFFECT,
    AverageArms,
    Averages,
    FitArms,
    Weigh,
    Weighed,
    flattened,
)
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.carried_people import People
from trialweave_site.operations.outcome_models import PooledModels, own_baseline, strongest_terms
from trialweave_site.operations.weighted_trial import plain_means, weigh_alone
from trialweave_site.unreleased import Total

__all__ = ["average_arms", "fit_arms", "weigh", "weigh_alone"]


def fit_arms(request: FitArms, cohort: Cohort) -> Total:
    if (people := People.asked(request, cohort)) is None:
        return Total(0 * request.parts())
    models, figures = PooledModels(request.models, people), []
    pairs = request.features.pairs(request.models.columns)
    curvatures, weighted = models.counts * models.derivatives, models.counts * models.residuals
    sums = models.totals(np.hstack([weighted, curvatures]))
    for arm in range(2):
        figures += [sums[arm], sums[2 + arm]]
        if request.products == "by-arm":
            figures.append(models.products(curvatures[:, arm])[pairs])
        figures.append(np.array([weighted[:, arm] @ models.residuals[:, arm]]))
    if request.products == "together":
        figures.append(models.products(curvatures.sum(axis=1))[pairs])
    return Total(np.concatenate(figures))


def average_arms(request: AverageArms, cohort: Cohort) -> Total:
    if (people := People.asked(request, cohort)) is None:
        return Total(0 * request.parts())
    models, weights = PooledModels(request.models, people), people.sampling_weights(request)
    values, linearised = (
        (models.fitted - request.centres) @ TO_EFFECT,
        people.times(request.slopes) + people.through_gaps(request.slopes),
    )
    if request.membership:
        linearised *= expit(-people.times(np.array(request.membership)))[:, None]
    influence = values + models.through_gaps @ TO_EFFECT
    columns = np.column_stack([people.design[:, 0], influence, linearised @ TO_EFFECT])
    averages = Averages(
        np.array([weights.sum()]),
        weights @ values,
        models.totals(weights[:, None] * models.derivatives),
        weighted_products(columns, weights**2),
    )
    return Total(flattened(averages))


def weigh(request: Weigh, cohort: Cohort) -> Total:
    people = People.asked(request, cohort)
    if people is None:
        return Total(0 * request.parts())
    recipe, ratio, n = request.recipe, request.ratio, len(people.cohort)
    own = np.arange(n), people.cohort.folds(ratio.coefficients.shape[1])
    weights, outcome = people.weights(request, ratio)[own][:, None], people.outcome[:, None]
    by_arm = weights * people.in_arm / people.own_chance[:, None]

    models = PooledModels(request.models, people)
    predictions, moves = models.held_out(request)
    residuals = np.sum(people.in_arm * (outcome - predictions), axis=1)
    balanced = by_arm if recipe.by_arm else weights
    if recipe.logistic:
        balanced = weights * expit(ratio.log_sizes - people.log_weights(ratio))
    balanced, loadings = balanced * people.times(request.slopes), models.loadings(request)
    filling = weights.mean() * models.through_gaps
    leverages = models.leverages(request) if recipe.folds == 1 else np.zeros(n)
    terms = totals([people.design[:, 1 : 1 + len(request.features.centres)]], by_arm).T

    # The trial's own learners read few columns, and need the memory that the others take.
    people = replace(people, design=people.design[:, strongest_terms(request)])
    del models
    cohort.shed()
    baseline, learners = own_baseline(request, people, residuals)
    errors, level = (residuals - baseline)[:, None], baseline[:, None]
    robust = by_arm * errors + weights * (level + moves)
    weighted = by_arm * (outcome - request.centres)
    plain, plain_influence = plain_means(people, request.centres)

    # Each person's influence on each estimator, times the number of people.
    errors = errors / np.sqrt(1 - leverages)[:, None]
    influences = [
        plain_influence,
        by_arm * errors + weights * level - filling,
        request.people * loadings * errors + level - filling,
        weighted - balanced - filling,
    ]
    units = np.array([people.by_cluster(each) for each in influences])
    effects = units @ [-1, 1]
    assert cohort.recorded is not None
    small = cohort.trial in request.small
    trials = [weights.sum() * (name == cohort.trial) for name in request.sizes]
    sums = Weighed(
        people=np.array([n * people.in_arm.any(axis=0).all(), weights.sum(), np.sum(weights**2)]),
        arms=np.array([by_arm.sum(axis=0), np.sum(by_arm**2, axis=0)]),
        terms=terms,
        outcomes=np.array([plain, robust.sum(axis=0), weighted.sum(axis=0)]),
        variances=np.column_stack([np.sum(units**2, axis=1), units.prod(axis=2).sum(axis=1)]),
        disagreements=np.sum((effects[2:] - effects[1]) ** 2, axis=1),
        follow_up=cohort.recorded.split()
        .follow_up()[: 4 * request.rows.kind.has_follow_up]
        .astype(np.float64)
        * small,
        trials=np.array(trials),
        learners=learners,
    )
    places = request.read(np.arange(len(figures := flattened(sums)), dtype=np.float64))
    pairs = np.column_stack([places.outcomes.ravel(), places.variances[[0, 1, 3], :2].ravel()])
    return Total(figures, [(int(outcome), int(variance)) for outcome, variance in pairs])
