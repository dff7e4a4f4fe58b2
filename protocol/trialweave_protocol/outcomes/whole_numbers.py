"""What levels and counts share: a whole number from 0, of which anything more is an event."""

from typing import TYPE_CHECKING

import numpy as np

from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.outcomes.scales import Levels
from trialweave_protocol.wire import Flags, Floats

if TYPE_CHECKING:
    from trialweave_protocol.cohorts import CohortDefinition
    from trialweave_protocol.operations.standing import Overview


class WholeNumber(OutcomeKind):
    has_events, is_whole = False, True

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return outcome

    def outcome_with(self, outcome: Floats, event: Flags) -> Floats:
        return np.where(event, np.maximum(outcome, 1), 0)

    def person_part(self, summands: Floats) -> float:
        """Two standard deviations, but at least one step, and half of a lone extreme's lead."""
        if len(summands) < 2:
            return float(summands.max(initial=1))
        second, largest = np.partition(summands, -2)[-2:]
        return float(max(2 * summands.std(), (largest - second) / 2, 1))

    def levels(self, rows: "CohortDefinition", overview: "Overview") -> Levels:
        """However rare events are, two deviations are at least one of them."""
        time = max(float(np.average(np.abs(overview.exposures or 1.0))), 1e-100)
        sds = np.maximum(overview.rate_sds or overview.sds, 0.5 / time)
        return Levels(tuple(mean / time for mean in overview.means), tuple(sds.tolist()))
