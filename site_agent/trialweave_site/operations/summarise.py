"""Moments of the covariates, and of other trials' models over them."""

import numpy as np

from trialweave_numerics.regression import expit, mean_outcome, with_intercept
from trialweave_protocol.operations.summarise import Evaluate, Evaluation, Summarise, Summary
from trialweave_protocol.operations.weigh import ArmModels
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.checks.columns import known
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.context import Context
from trialweave_site.release.bases import thin_terms
from trialweave_site.release.cells import few_valued, participants
from trialweave_site.release.coarsening import (
    coarse_means,
    coarse_spread,
    hiding_noise,
    rounded_spreads,
)
from trialweave_site.release.features import releasable_features
from trialweave_site.release.policy import Policy
from trialweave_site.release.steering import require_spread_weights, singles_out
from trialweave_site.release.subgroups import members, unlinked


def summarise(request: Summarise, context: Context) -> Summary:
    columns = context.cohort.columns()
    fewest = 2 * context.policy.smallest_cell
    withheld = len(columns) - np.isnan(columns).sum(axis=0) < fewest
    columns[:, withheld] = 0
    return Summary(
        participants=participants(context.cohort, context.policy),
        means=np.array([known(values).mean() for values in columns.T]),
        deviations=np.array([known(values).std() for values in columns.T]),
        withheld=tuple(np.compress(withheld, request.rows.terms)),
    )


def evaluate(request: Evaluate, context: Context) -> Evaluation:
    cohort, policy, models = context.cohort, context.policy, context.received
    people, shuffled = members(cohort, request.within, policy), tuple[str, ...]()
    if request.within:
        cohort, shuffled = unlinked(cohort, request.within.covariate, policy, context.random)
    cohort = cohort.take(people)
    terms, n = cohort.columns(), len(cohort)
    # A linear model's average follows from the terms' means, and any other's is one more column.
    curved = sum(not each.linear for each in models)
    policy.require(2 * len(models) <= n, "more averages than people")
    policy.require(2 * curved <= policy.most_columns(n), "over one average per 10 people")

    predictions, means = np.zeros((n, len(models), 2)), np.zeros((len(models), 2))
    for position, model in enumerate(models):
        predictions[:, position], means[position] = _predict(model, cohort, terms, context)
    effects, controls = predictions @ [1, -1], predictions[:, :, 1]
    # An effect that is the same for everyone would otherwise vary by rounding error alone.
    effects[:, np.ptp(effects, axis=0) <= 1e-13 * np.abs(controls).max(axis=0)] = 0
    withheld = np.any(
        [singles_out(each, policy) for each in (predictions[:, :, 0], controls, effects)], axis=0
    )
    policy.require(not (models and withheld.all()), "the models single out one person")
    effects[:, withheld] = controls[:, withheld] = means[withheld] = 0

    features, shown = _features(request, cohort, terms, policy)
    features[:, ~shown] = 0
    deviations, root = coarse_spread(
        np.hstack([terms, features, effects, controls]), policy, context.random("scramble")
    )
    deviations[terms.shape[1] :] = rounded_spreads(deviations[terms.shape[1] :], policy)
    return Evaluation(
        n=n,
        means=np.append(terms.mean(axis=0), coarse_means(features, np.full(n, 1 / n), policy)),
        withheld_features=tuple(np.flatnonzero(~shown).tolist()),
        withheld=tuple(np.flatnonzero(withheld).tolist()),
        treated=means[:, 0],
        control=means[:, 1],
        deviations=deviations,
        correlation_root=root.T / np.sqrt(n - 1),
        shuffled=shuffled,
    )


def _predict(
    model: ArmModels, cohort: Cohort, terms: Floats, context: Context
) -> tuple[Floats, Floats]:
    """Both arms' predictions without the model's thin terms, and their means with them.

    A term that is broad in its trial may rest on one person here. Its mean then gets secret noise,
    the same whichever model asks, which hides that person and does not bias the average.
    """
    coefficients = np.column_stack([model.treated, model.control])
    columns = np.hstack([terms, model.products.evaluate(terms)]) if model.products else terms
    lines = 1 + columns.shape[1]
    linear = mean_outcome(coefficients[:lines], columns, model.logistic)
    if model.basis is None:
        return linear, linear.mean(axis=0)
    heights = model.basis.evaluate(cohort.covariates)
    averages = heights.mean(axis=0)
    thin = thin_terms(heights, cohort.treated, context.policy)
    # A product of indicators is a cell of a table whose other cells follow from the margins.
    crossed = few_valued(heights, 2) & [len(term) > 1 for term in model.basis.terms]
    for position in np.flatnonzero((thin | crossed) & context.policy.guarded):
        random = context.random(f"term {len(cohort)} {model.basis.terms[position]}")
        averages[position] += hiding_noise(np.ptp(heights[:, position]) / len(cohort), random)
    heights[:, thin] = 0
    curves = coefficients[lines:]
    return linear + heights @ curves, linear.mean(axis=0) + averages @ curves


def _features(
    request: Evaluate, cohort: Cohort, terms: Floats, policy: Policy
) -> tuple[Floats, Flags]:
    """A column per feature, and whether its moments may leave."""
    if request.features is None:
        return terms[:, :0], np.zeros(0, dtype=bool)
    room = policy.most_columns(len(cohort)) - terms.shape[1]
    if not request.membership:
        values = request.features.evaluate(terms)
        return values, releasable_features(request.features, terms, values, policy, room)
    design = with_intercept(request.features.standardised(terms))
    residuals = expit(-design @ request.membership)
    require_spread_weights(residuals, cohort, policy)
    policy.require(room >= 1, "over one column per 10 people")
    scores = residuals[:, None] * design
    return scores, ~singles_out(scores, policy)
