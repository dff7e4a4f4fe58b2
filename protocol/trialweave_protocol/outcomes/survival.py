"""The time to an event, which may be censored."""

from types import MappingProxyType

import numpy as np

from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.outcomes.curves import pseudo_values
from trialweave_protocol.wire import Flags, Floats, Integers


class Survival(OutcomeKind):
    has_events = has_follow_up = True
    measures = MappingProxyType({"log-hazard-ratio": "cox", "restricted-mean-difference": "linear"})
    difference = "restricted-mean-difference"
    total_name = "Events"

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return event.astype(float)

    def person_part(self, summands: Floats) -> float:
        return 1.0

    def pseudo_outcome(
        self, outcome: Floats, event: Flags, arm: Integers, horizon: float | None = None
    ) -> Floats:
        """Each arm's jackknife values of the restricted mean. They depend on the arm's others."""
        if horizon is None:
            raise ValueError("a censored time needs a horizon to become one number")
        values = np.empty(len(outcome))
        for own in arm == np.unique(arm)[:, None]:
            values[own] = pseudo_values(outcome[own], event[own], horizon)
        return values
