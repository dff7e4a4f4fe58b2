"""Whether the trials that could not show it by themselves reach the horizon together."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Failure
from trialweave_numerics.follow_up import NEARLY_ALL, judged_together, share_of
from trialweave_protocol.errors import Code
from trialweave_protocol.layout import falls_short
from trialweave_protocol.permits import Permit

_FEWEST_CENSORED = 15  # in an arm, for some trials to fail the others


def require_follow_up(
    federation: Federation,
    permit: Permit,
    counts: ArrayLike = (),
    left_out: Mapping[str, str] | None = None,
) -> None:
    """`counts` are from a masked total. By then the trials are in it, and cannot be left out.

    A lone trial needs none, and nor does `open`.
    """
    roster, why = federation.roster, Code.SHORT_FOLLOW_UP.meaning
    overviews, exact = roster.answering(permit), not roster.policy(permit).guarded
    if [each.few_followed for each in overviews.values()] == [True]:
        absent = roster.absent(permit.rows, permit.sites)
        raise nobody_left({**absent, **(left_out or {}), **dict.fromkeys(overviews, why)})
    if not (names := judged_together(federation, permit)):
        return
    if exact:
        counts = np.sum([overviews[name].follow_up for name in names], axis=0)
    sizes = np.sum([overviews[name].people for name in names], axis=0)
    others = share_of(names, overviews) <= NEARLY_ALL
    if falls_short(counts, sizes, exact, _FEWEST_CENSORED * others):
        advice = ""
        if not any(overviews[name].large for name in names):
            advice = ', or small_sites = "leave-out"'
        elif others:
            advice = f", or leave out {', '.join(names)}"
        raise Failure(
            f"In the small trials together, {why}. Choose an earlier `horizon`{advice}.", left_out
        )
