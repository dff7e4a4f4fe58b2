"""Telling a target's people from the trials' by their covariates."""

import numpy as np

from trialweave_numerics.regression import expit, with_intercept
from trialweave_protocol.operations.membership import (
    SCORE_EDGES,
    Histogram,
    MembershipScore,
    ScoreMembership,
    Tally,
)
from trialweave_protocol.wire import Floats
from trialweave_site.operations.context import Context
from trialweave_site.release.blurring import blurring_weights
from trialweave_site.release.cells import few_valued
from trialweave_site.release.coarsening import coarse_spread, rounded_spreads
from trialweave_site.release.steering import require_spread_weights, singles_out

# The rounds' sums could be solved for the counts of a number with this few values.
_FEW_VALUES = 24


def score_membership(request: ScoreMembership, context: Context) -> MembershipScore:
    cohort, policy = context.cohort, context.policy
    design = with_intercept(request.scaling.standardised(cohort.columns()))
    policy.require(
        design.shape[1] <= policy.most_columns(len(cohort)), "over one column per 10 people"
    )
    sign = 1 if request.rows.treatment is None else -1
    # The chance of the other population. It is this person's weight in the score.
    mistaken = expit(-sign * design @ request.coefficients)
    require_spread_weights(mistaken, cohort, policy)
    steered = singles_out(mistaken[:, None] * design, policy)
    policy.require(not steered.any(), "one person dominates a weighted sum")
    blurring = context.remember(_blurring)
    rooted = np.sqrt(blurring * mistaken * (1 - mistaken))[:, None] * design
    # Newton's method needs the information only roughly: the score alone decides where it ends.
    deviations, root = coarse_spread(rooted, policy, context.random("scramble"))
    centres = np.sqrt(len(cohort)) * rooted.mean(axis=0)
    return MembershipScore(
        score=sign * (blurring * mistaken) @ design,
        information_root=np.vstack(
            [
                root * rounded_spreads(deviations, policy),
                np.sign(centres) * rounded_spreads(np.abs(centres), policy),
            ]
        ),
    )


def tally(request: Tally, context: Context) -> Histogram:
    terms, n, k = context.cohort.columns(), len(context.cohort), context.policy.smallest_cell
    scores = request.constant + terms @ request.slopes + np.square(terms) @ request.bends
    below = np.append(np.searchsorted(np.sort(scores), SCORE_EDGES), n)
    # Fewer than k people at either end are counted with their neighbours, so no extreme shows.
    below = np.where(below < k, 0, np.where(n - below < k, n, below))
    return Histogram(counts=tuple(np.diff(k * np.round(below / k), prepend=0).astype(int).tolist()))


def _blurring(context: Context) -> Floats:
    covariates = context.cohort.covariates
    discrete = (np.array(context.cohort.rows.levels) > 0) | few_valued(covariates, _FEW_VALUES)
    return blurring_weights(covariates[:, discrete], context.policy, context.random("blur cells"))
