"""A trial's outcome models, and its rows weighted to a target."""

import numpy as np

from trialweave_numerics.arm_models import arms
from trialweave_numerics.balancing import effective_size
from trialweave_protocol.operations.weigh import (
    ArmModels,
    FitArms,
    SumArms,
    Weigh,
    Weighing,
)
from trialweave_site.operations.context import Context, Summands
from trialweave_site.operations.outcome_models import (
    OutcomeModels,
    analysed,
    outcome_models,
)
from trialweave_site.operations.weighted_trial import WeightedTrial
from trialweave_site.release.cells import cell_counts, division, participants
from trialweave_site.release.coarsening import hiding_noise
from trialweave_site.release.subgroups import members


def fit_arms(request: FitArms, context: Context) -> ArmModels:
    return _models(request, context).released


def weigh(request: Weigh, context: Context) -> Weighing:
    whole = context.remember(analysed, request.restricted_mean)
    people = members(whole, request.within, context.policy)
    carried = WeightedTrial(request, context, whole, people)
    found, weights = carried.found, carried.found.weights
    relayed = request.relayed and found.reaches
    imputed, residual = carried.modelled(_models(request, context), relayed)
    exact = found.reaches and found.chances is None
    treated, control = (round(effective_size(weights[arm])) for arm in arms(carried.cohort.treated))
    described = participants(carried.cohort, context.policy)
    return Weighing(
        # Losses are known for the whole arm only, which would make a subgroup's look larger.
        participants=described.model_copy(update={"lost_treated": None, "lost_control": None})
        if request.within
        else described,
        unadjusted=carried.unadjusted(),
        weighted=carried.weighted(),
        imputed=imputed,
        residual=residual,
        relayed=relayed,
        reaches=found.reaches,
        reached=() if exact else tuple(carried.reached),
        trend=carried.trend(_models(request, context)) if request.partial else None,
        effective_size=round(effective_size(weights)),
        effective_arms=(treated, control),
        mass=float(f"{found.mass:.4g}") if context.policy.guarded else found.mass,
    )


def sum_arms(request: SumArms, context: Context) -> Summands:
    # These sums could be solved for each member's arm sizes, so a small arm must add nothing.
    if cell_counts(context.cohort.treated).min() < context.policy.smallest_cell:
        return Summands(np.zeros(8), columns=2)
    cohort = analysed(context, request.restricted_mean)
    in_arm = np.column_stack(arms(cohort.treated))
    counts, outcomes = in_arm.sum(axis=0), in_arm * cohort.outcome[:, None]
    inverse_shares = len(cohort) / counts
    totals, squares = outcomes.sum(axis=0), np.square(outcomes).sum(axis=0)
    if context.anchoring and context.policy.guarded:
        # The members' arm sizes are known, so exact sums could be solved for their few events.
        person = 1 if division(cohort.outcome) else cohort.outcome.std()
        random = context.random("pool")
        noise = np.array([hiding_noise(person, random) for _ in totals])
        totals, squares = totals + noise, squares + person * noise
    sums = [counts, *(inverse_shares * each for each in (totals, squares, len(cohort)))]
    return Summands(np.concatenate(sums), columns=2)


def _models(request: FitArms | Weigh, context: Context) -> OutcomeModels:
    return context.remember(
        outcome_models, request.folds, request.learners, request.restricted_mean
    )
