"""Weights and coefficients from outside must not aim an answer at one person."""

import numpy as np

from trialweave_numerics.balancing import effective_size
from trialweave_protocol.errors import Refusal
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.cells import require_cells
from trialweave_site.release.policy import MOST_LEVERAGE, Policy

_NEGLIGIBLE = 1e-6  # of the largest weight


def require_spread_weights(weights: Floats, cohort: Cohort, policy: Policy) -> None:
    k = policy.smallest_cell
    policy.require(weights.max() <= weights.sum() / k, f"one person has over 1/{k} of the weight")
    policy.require(effective_size(weights) >= 2 * k, f"the effective sample size is under {2 * k}")
    for arm in filter(np.any, (cohort.treated, ~cohort.treated)):
        policy.require(
            weights[arm].max() > 0 and effective_size(weights[arm]) >= k,
            f"an arm's effective sample size is under {k}",
        )
    # Weights that are all or nothing pick a subgroup, and plain means then give its complement.
    counted = weights > _NEGLIGIBLE * weights.max()
    if policy.guarded and not counted.all() and np.ptp(weights[counted]) < 1e-3 * weights.max():
        require_cells(cohort.take(counted), policy)
        require_cells(cohort.take(~counted), policy)


def are_spread(weights: Floats, cohort: Cohort, policy: Policy) -> bool:
    """For choosing among weights. Those that are used still go through the check itself."""
    try:
        require_spread_weights(weights, cohort, policy)
    except Refusal:
        return False
    return True


def require_low_leverage(leverage: Floats, policy: Policy) -> None:
    policy.require(
        leverage.max(initial=0) <= MOST_LEVERAGE, f"one person's leverage is over {MOST_LEVERAGE}"
    )


def singles_out(columns: Floats, policy: Policy) -> Flags:
    """The columns whose variation is mostly one person's, so that their sums are about them."""

    def dominated(values: Floats) -> bool:
        # No square about the median passes the range's, and their sum is least about the mean.
        if np.ptp(values) ** 2 < MOST_LEVERAGE * len(values) * values.var():
            return False
        squares = np.square(values - np.median(values))
        return bool(squares.max() > MOST_LEVERAGE * squares.sum())

    return np.array([policy.guarded and dominated(values) for values in columns.T], dtype=bool)
