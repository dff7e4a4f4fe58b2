"""The time to an event, which may be censored."""

from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.outcomes.scales import People, Scale
from trialweave_protocol.outcomes.stand_ins import Columns, Synthetic, rounded
from trialweave_protocol.regression_models import AT_A_HORIZON, Measure
from trialweave_protocol.wire import Flags, Floats

if TYPE_CHECKING:
    from trialweave_protocol.cohorts import CohortDefinition
    from trialweave_protocol.variables import Outcome

_INCIDENCE: Measure = "cumulative-incidence-difference"


class Survival(OutcomeKind):
    has_events = has_follow_up = True
    measures = MappingProxyType(
        {"log-hazard-ratio": "cox", **dict.fromkeys(AT_A_HORIZON, "linear")}
    )
    difference = "restricted-mean-difference"

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return event.astype(float)

    def person_part(self, summands: Floats) -> float:
        return 1.0

    def differences(self, outcome: "Outcome") -> tuple[Measure, ...]:
        return tuple(dict.fromkeys([*[_INCIDENCE] * bool(outcome.competing), *AT_A_HORIZON]))

    def scale(self, rows: "CohortDefinition") -> Scale:
        """A part that was taken from the rows would date a lone event."""
        horizon = rows.model.horizon or 1.0
        if rows.measure == "restricted-mean-difference":
            return Scale(rows.measure, (0, horizon), part=horizon / 2, sign=-1)
        if rows.measure == "survival-difference":
            return Scale(rows.measure, (0, 1), part=1.0, binary=True, sign=-1)
        return Scale(_INCIDENCE, (0, 1), part=1.0, binary=True)

    def score(self, people: People) -> Floats:
        """Times are cut at the horizon. To survive is to have neither kind of event."""
        if not (scale := self.scale(people.rows)).binary:
            return people.outcome
        counted = people.event if scale.sign > 0 else ~(people.event | people.competing)
        return counted.astype(np.float64)

    def stand_ins(self, outcome: "Outcome", people: Synthetic) -> Columns:
        random, n = people.random, len(people.signal)
        longest = (outcome.range and outcome.range.max) or 2 * people.horizon(outcome.column) or 100
        event = random.exponential(longest / 1.5 * np.exp(-people.signal))
        leaves = np.minimum(random.uniform(0.2, 1.6, n), 1) * longest
        codes = people.among(outcome.no_event)
        if outcome.competing:
            codes = np.where(random.random(n) < 0.25, people.among(outcome.competing), codes)
        codes = np.where(event < leaves, people.among(outcome.event), codes)
        assert outcome.status
        times = rounded(np.minimum(event, leaves))
        return {outcome.status: people.with_losses(codes), outcome.column: times}
