"""An event that happened or did not."""

from types import MappingProxyType
from typing import TYPE_CHECKING, get_args

import numpy as np

from trialweave_protocol.missing import MissingOutcomes
from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.outcomes.scales import Scale
from trialweave_protocol.outcomes.stand_ins import Columns, Synthetic
from trialweave_protocol.wire import Flags, Floats

if TYPE_CHECKING:
    from trialweave_protocol.cohorts import CohortDefinition
    from trialweave_protocol.variables import Outcome


class Binary(OutcomeKind):
    has_events, has_scale = True, False
    measures = MappingProxyType(
        {"log-odds-ratio": "logistic", "log-risk-ratio": "poisson", "risk-difference": "linear"}
    )
    difference = "risk-difference"
    handlings = get_args(MissingOutcomes)

    def summand(self, outcome: Floats, event: Flags) -> Floats:
        return outcome

    def outcome_with(self, outcome: Floats, event: Flags) -> Floats:
        return event.astype(float)

    def person_part(self, summands: Floats) -> float:
        return 1.0

    def scale(self, rows: "CohortDefinition") -> Scale:
        return Scale(self.difference, (0, 1), part=1.0, binary=True)

    def stand_ins(self, outcome: "Outcome", people: Synthetic) -> Columns:
        happened = people.random.logistic(1.5 * people.signal - 0.7) > 0
        codes = np.where(happened, people.among(outcome.event), people.among(outcome.no_event))
        return {outcome.column: people.with_losses(codes)}
