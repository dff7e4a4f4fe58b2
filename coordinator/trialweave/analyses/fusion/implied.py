"""What the trials' one regression implies for others, so that they need answer no more.

Columns that it spans get their own sums. For the rest, such as strata, the effect is taken to be
what that regression shows, among made-up people like the trials'.
"""

from dataclasses import replace

import numpy as np

from trialweave.analyses.fusion.comparison import Compared
from trialweave_numerics.fusion.designs import Design
from trialweave_numerics.fusion.sources import Sources
from trialweave_numerics.fusion.sums import Sums
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.terms.moments import Moments
from trialweave_protocol.wire import Floats


class Implied:
    def __init__(self, design: Design, sources: Sources, compared: Compared) -> None:
        people, self._total = sources.trials.reference.rows, compared.sums
        columns = design.columns.evaluate(people)
        self._weights, beyond = compared.frame.imitation(columns)
        self._beyond = beyond.T @ beyond / len(people)
        # A person's worth of information on one standardised coefficient.
        self._worth = 1 / (compared.evidence.resolution * self._total.moments.freedom)
        self._outcomes: Floats | None = None
        if design.at_trials == "arms":
            outcomes = sources.models.prognosis.effect(people)
            self._outcomes = np.asarray(np.linalg.lstsq(columns, outcomes)[0])

    def sums(self, asked: Moments) -> Sums:
        """From `Compared.moments`, or from a fold's part of them."""
        freedom, information = asked.freedom, self._worth * asked.freedom
        # Estimators allow for differences among trials themselves, so that allowance comes off.
        first = asked.gram[0] / asked.gram[0, 0]
        regained = (information / asked.gram[0, 0] - 1) * first
        whole = replace(
            asked,
            gram=asked.gram + np.outer(regained, asked.gram[0]),
            cross=asked.cross + regained * asked.cross[0],
        )
        moments = _with_noise(whole, 1.0).combined(self._weights)
        moments = replace(moments, gram=moments.gram + information * self._beyond)
        if self._outcomes is not None:
            # Each arm has half of the people, and lies half of the effect from the mean outcome.
            gram, cross = moments.gram / self._worth / 2, moments.cross / self._worth / 2
            by_arm = (gram @ self._outcomes)[:, None] + np.outer(cross, [-0.5, 0.5])
            moments = Moments(np.asarray(np.kron(gram, np.eye(2))), by_arm.ravel(), 0, freedom)
            moments = _with_noise(moments, 1 / (4 * self._worth))
        return Sums(moments, self._total.totals @ self._weights)


def _with_noise(moments: Moments, variance: float) -> Moments:
    """With the total of squares that leaves this residual variance."""
    explained = float(moments.cross @ pseudo_inverse(moments.gram) @ moments.cross)
    return replace(moments, total=explained + variance * (moments.freedom - len(moments.cross)))
