"""A level of an ordered scale. A person's outcome is their level's place, from 0."""

from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from trialweave_protocol.outcomes.scales import Scale
from trialweave_protocol.outcomes.stand_ins import Columns, Synthetic
from trialweave_protocol.outcomes.whole_numbers import WholeNumber
from trialweave_protocol.wording import by_name

if TYPE_CHECKING:
    from trialweave_protocol.cohorts import CohortDefinition
    from trialweave_protocol.variables import Outcome


class Ordinal(WholeNumber):
    has_scale = False
    keys = "levels", "labels"
    measures = MappingProxyType({"log-odds-ratio": "proportional-odds"})
    difference = "mean-level-difference"

    def scale(self, rows: "CohortDefinition") -> Scale:
        assert rows.outcome
        return Scale(self.difference, (0, len(rows.outcome.levels) - 1), arbitrary_zero=True)

    def validate(self, outcome: "Outcome") -> None:
        super().validate(outcome)
        if len(outcome.levels) < 2 or not all(outcome.levels):
            raise ValueError(
                "an ordinal outcome needs two or more levels in rising order, such as [0, 1, 2]"
            )
        if outcome.clip:
            raise ValueError("in place of clip, merge levels in an inner list, as in [0, [1, 2]]")
        by_name(
            outcome.labels or {},
            dict(zip(outcome.level_names, outcome.levels, strict=True)),
            "level",
        )

    def difference_unit(self, outcome: "Outcome") -> str:
        return "levels"

    def stand_ins(self, outcome: "Outcome", people: Synthetic) -> Columns:
        cuts = np.linspace(-2, 2, len(outcome.levels) + 1)[1:-1] * 1.5
        places = np.searchsorted(cuts, people.random.logistic(people.signal))
        codes = np.array([level[0] for level in outcome.levels], dtype=object)
        return {outcome.column: people.with_losses(codes[places])}
