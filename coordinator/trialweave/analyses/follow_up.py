"""Whether the small trials reach the horizon, which only their masked total can show."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Failure
from trialweave_numerics.derivations.average import judged_together
from trialweave_protocol.errors import Code
from trialweave_protocol.layout import small_trials_fall_short
from trialweave_protocol.permits import Permit


def require_follow_up(
    federation: Federation,
    permit: Permit,
    counts: ArrayLike,
    left_out: Mapping[str, str] | None = None,
) -> None:
    """By then they are in the totals, so they cannot be left out."""
    roster, small = federation.roster, judged_together(federation, permit)
    overviews, exact = roster.answering(permit), not roster.policy(permit).guarded
    sizes = np.sum([overviews[name].people for name in small], axis=0)
    if small and small_trials_fall_short(
        counts, sizes, roster.people(permit.rows, overviews), exact
    ):
        raise Failure(
            f"In the small trials, {Code.SHORT_FOLLOW_UP.meaning}. Choose an earlier `horizon`, "
            'or small_sites = "leave-out".',
            left_out,
        )
