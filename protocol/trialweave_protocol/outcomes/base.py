"""What every type of outcome supplies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trialweave_protocol.missing import MissingOutcomes
from trialweave_protocol.outcomes.scales import Levels, People, Scale
from trialweave_protocol.outcomes.stand_ins import Columns, Synthetic
from trialweave_protocol.regression_models import Family, Measure
from trialweave_protocol.wire import Flags, Floats, Integers

if TYPE_CHECKING:
    from trialweave_protocol.cohorts import CohortDefinition
    from trialweave_protocol.operations.standing import Overview
    from trialweave_protocol.variables import Outcome


class OutcomeKind(ABC):
    has_events: ClassVar[bool]  # whether an arm is summed up by a count, and not by a mean
    has_scale: ClassVar[bool] = True  # whether its column holds measurements, and not codes
    has_follow_up: ClassVar[bool] = False  # whether it can be cut short at a horizon
    is_whole: ClassVar[bool] = False  # whether it is a count, or the place of a level
    # Whether sites should measure it alike. Times and counts are as large as follow-up made them.
    has_one_scale: ClassVar[bool] = False
    keys: ClassVar[tuple[str, ...]] = ()  # of the plan's outcome, that are for this type alone
    # Each measure of a regression's effect, the default first, and its likelihood.
    measures: ClassVar[Mapping[Measure, Family]]
    difference: ClassVar[Measure]  # between the arms' means of the pseudo-outcome
    handlings: ClassVar[tuple[MissingOutcomes, ...]] = ("auto", "weight", "ignore")

    @property
    def is_yes_or_no(self) -> bool:
        """Whether an arm's events and its size say all that there is."""
        return self.has_events and not self.has_follow_up

    def implied(self, outcome: "Outcome") -> dict[str, Any]:
        """The keys that follow from the others. Raise `ValueError` if it has no column."""
        if outcome.visits or outcome.at:
            raise ValueError('columns and at need type = "repeated"')
        if not outcome.column:
            raise ValueError("the key 'column' is required; add it")
        return {}

    def validate(self, outcome: "Outcome") -> None:
        """Raise `ValueError` unless the plan's keys suit this type."""
        if self.has_follow_up != (outcome.status is not None):
            raise ValueError('type = "survival" goes with `status`, the column that marks events')
        if outcome.competing and not self.has_follow_up:
            raise ValueError('competing needs type = "survival"')
        coded = [each is not None for each in (outcome.event, outcome.no_event)]
        if not self.has_events and any(coded):
            raise ValueError('event and no_event need type = "binary" or "survival"')
        if self.has_events and not all(coded):
            raise ValueError(
                f"a {outcome.type} outcome needs event and no_event, such as [1] and [0]"
            )
        if self.has_events and outcome.clip:
            raise ValueError('clip needs type = "continuous" or "count"')
        if not self.has_scale and (outcome.range or outcome.scales_differ):
            raise ValueError(
                f"range and scales_differ are for numbers, not for {outcome.type} outcomes"
            )

    @abstractmethod
    def summand(self, outcome: Floats, event: Flags) -> Floats:
        """What each person adds to their arm's total."""

    def outcome_with(self, outcome: Floats, event: Flags) -> Floats:
        """The outcomes, had these people had the event."""
        return outcome

    @abstractmethod
    def person_part(self, summands: Floats) -> float:
        """How far one person moves that total."""

    def differences(self, outcome: "Outcome") -> tuple[Measure, ...]:
        """The measures on which it can be one number for each person, the default first."""
        return (self.difference,)

    def arm_parts(self, summands: Floats, arm: Integers, arms: int) -> Floats:
        """One person's part in each arm's total."""
        return np.full(arms, self.person_part(summands))

    def scale(self, rows: "CohortDefinition") -> Scale:
        """Of that number."""
        return Scale(self.difference)

    def score(self, people: People) -> Floats:
        """That number, from each person's own row. It counts only for those who were not lost."""
        return people.outcome

    def steadied(self, people: People) -> Floats:
        """The same with less noise, where it may use the trial's other rows too."""
        return self.score(people)

    def levels(self, rows: "CohortDefinition", overview: "Overview") -> Levels:
        """Of that number in a large trial. They set the size of noise, and starting points."""
        scale = self.scale(rows)
        if not (self.has_events and scale.part):
            return Levels(overview.means, overview.sds)
        risks = (e / max(n, 1) for e, n in zip(overview.events, overview.people, strict=True))
        means = tuple(scale.event_free + scale.sign * scale.part * risk for risk in risks)
        return Levels(means, (scale.part / 2,) * len(means))

    def difference_unit(self, outcome: "Outcome") -> str | None:
        """What a reader is told that a difference in that number is in."""
        return outcome.unit

    @abstractmethod
    def stand_ins(self, outcome: "Outcome", people: Synthetic) -> Columns:
        """Its columns for made-up people."""
