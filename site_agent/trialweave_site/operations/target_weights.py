"""The weights that carry a trial's people to a target, or as near to it as they can go."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trialweave_numerics import balancing
from trialweave_numerics.arm_models import arms
from trialweave_numerics.balancing import Balance, NoOverlap
from trialweave_numerics.regression import expit, with_intercept
from trialweave_numerics.tall_matrices import take_rows
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.weigh import Weigh
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.context import Context
from trialweave_site.operations.outcome_models import VALIDATION_FOLDS, all_discrete, folds_of
from trialweave_site.release.blurring import blurring_weights
from trialweave_site.release.cells import outcome_division
from trialweave_site.release.steering import are_spread, require_spread_weights

# With less, a trial that may stop short of the target says more by doing so.
_LEAST_EFFECTIVE_SIZE = 10


@dataclass(frozen=True)
class TargetWeights:
    weights: Floats  # they sum to 1
    strata: list[tuple[Flags, Floats]]  # the people who were balanced together, and the penalties
    reaches: bool
    chances: Floats | None = None  # of being in the target, behind logistic weights
    mass: float = 0.0


def target_weights(request: Weigh, cohort: Cohort, gaps: Floats, context: Context) -> TargetWeights:
    """`gaps` are the terms and features less the target's means of them."""
    policy, terms = context.policy, len(request.rows.terms)
    if request.membership and request.features:
        design = with_intercept(request.features.standardised(cohort.columns()))
        found = _logistic(design @ request.membership, terms, reaches=not request.partial)
    else:
        try:
            found = _balanced(request, cohort, gaps, partial(_exact, request, context))
            if request.partial and not (
                balancing.effective_size(found.weights) >= _LEAST_EFFECTIVE_SIZE
                and are_spread(found.weights, cohort, policy)
            ):
                raise NoOverlap
        except NoOverlap:
            if not request.partial:
                raise Refusal(Code.NO_OVERLAP) from None
            nearest = _balanced(request, cohort, gaps, partial(_nearest, context))
            found = replace(nearest, reaches=False)
    require_spread_weights(found.weights, cohort, policy)
    if not ((outcome := outcome_division(cohort)) and all_discrete(cohort)):
        return found
    # Plain and weighted risks together would give the events in each of so few groups.
    cells = np.column_stack([cohort.treated, *outcome, cohort.covariates])
    weights = found.weights * blurring_weights(cells, policy, context.random("blur events"))
    return replace(found, weights=weights / weights.sum())


def _logistic(log_odds: Floats, terms: int, reaches: bool) -> TargetWeights:
    log_mass, weights = balancing.normalised(log_odds)
    strata = [(np.ones(len(weights), dtype=bool), np.zeros(terms))]
    return TargetWeights(weights, strata, reaches, expit(log_odds), float(np.exp(log_mass)))


def _balanced(
    request: Weigh,
    cohort: Cohort,
    gaps: Floats,
    solve: Callable[[Cohort, Floats], Balance],
) -> TargetWeights:
    """Balanced by itself, an arm's people also stand in for those whose outcome is missing."""
    weights, strata = np.empty(len(cohort)), []
    for people in arms(cohort.treated) if request.by_arm else [np.ones(len(cohort), dtype=bool)]:
        found = solve(cohort.take(people), take_rows(gaps, people))
        weights[people] = found.weights * people.mean()
        strata.append((people, found.penalties))
    return TargetWeights(weights, strata, reaches=True)


def _exact(request: Weigh, context: Context, cohort: Cohort, gaps: Floats) -> Balance:
    terms = len(request.rows.terms)
    linear = balancing.balance_terms(gaps, terms)
    if gaps.shape[1] == terms:
        return linear
    if request.tuned:
        folds = folds_of(cohort, VALIDATION_FOLDS, context)
        penalties = balancing.tuned_penalties(gaps, linear, folds)
    else:
        penalties = balancing.adaptive_penalties(gaps, linear, request.target_size)
    acceptable = partial(are_spread, cohort=cohort, policy=context.policy)
    return balancing.balance_features(gaps, linear, penalties, acceptable)


def _nearest(context: Context, cohort: Cohort, gaps: Floats) -> Balance:
    acceptable = partial(are_spread, cohort=cohort, policy=context.policy)
    return balancing.nearest_balance(gaps, len(cohort.rows.terms), acceptable)
