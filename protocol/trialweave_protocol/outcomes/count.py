"""A number of events, in a time at risk that may differ between people."""

from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from trialweave_protocol.outcomes.scales import People, Scale
from trialweave_protocol.outcomes.stand_ins import Columns, Synthetic, rounded
from trialweave_protocol.outcomes.whole_numbers import WholeNumber
from trialweave_protocol.wire import Floats, Integers

if TYPE_CHECKING:
    from trialweave_protocol.cohorts import CohortDefinition
    from trialweave_protocol.variables import Outcome

MOST_EVENTS = 1_000_000  # of one person
BRIEF = 0.25  # of the mean time at risk; a shorter one counts in proportion


class Count(WholeNumber):
    keys = "exposure", "per"
    measures = MappingProxyType({"log-rate-ratio": "negative-binomial"})
    difference = "rate-difference"

    def scale(self, rows: "CohortDefinition") -> Scale:
        return Scale(self.difference, (0, np.inf))

    def arm_parts(self, summands: Floats, arm: Integers, arms: int) -> Floats:
        """A count's spread grows with its mean, so one arm's would swamp a rarer arm's events."""
        return np.array([self.person_part(summands[arm == each]) for each in range(arms)])

    def score(self, people: People) -> Floats:
        """Their own rate."""
        return people.outcome if people.exposure is None else people.outcome / people.exposure

    def steadied(self, people: People) -> Floats:
        """One event in a day is a wild rate, so a brief one is drawn towards its arm's."""
        rates, seen, arm = self.score(people), ~np.isnan(people.outcome), people.arm
        if people.exposure is None or not seen.any():
            return rates
        weights = seen * np.minimum(people.exposure / (BRIEF * people.exposure[seen].mean()), 1)
        totals = np.bincount(arm, weights).clip(1e-100)[arm]
        usual = np.bincount(arm, weights * np.nan_to_num(rates))[arm] / totals
        return usual + (rates - usual) * weights * np.bincount(arm, seen)[arm] / totals

    def validate(self, outcome: "Outcome") -> None:
        super().validate(outcome)
        if outcome.exposure == outcome.column:
            raise ValueError("exposure is the column of time at risk, and not that of the count")
        if not outcome.exposure and (outcome.per or outcome.unit):
            raise ValueError("per and unit describe the time at risk; add `exposure`, its column")
        if outcome.clip and (outcome.clip[0] != 0 or outcome.clip[1] % 1):
            raise ValueError("a count's clip is 0 and a whole number, such as [0, 20]")

    def difference_unit(self, outcome: "Outcome") -> str:
        return f"events per {exposure_unit(outcome)}"

    def stand_ins(self, outcome: "Outcome", people: Synthetic) -> Columns:
        random, n = people.random, len(people.signal)
        times = np.minimum(random.uniform(0.1, 3, n), 1) if outcome.exposure else np.ones(n)
        counts = random.poisson(times * random.gamma(2, 0.5, n) * np.exp(people.signal / 2))
        if outcome.range and outcome.range.max is not None:
            counts = np.minimum(counts, int(outcome.range.max))
        exposure = (
            {outcome.exposure: rounded(times * (outcome.per or 1))} if outcome.exposure else {}
        )
        return {outcome.column: people.with_losses(counts), **exposure}


def exposure_unit(outcome: "Outcome") -> str:
    """What a rate is per."""
    if not outcome.exposure:
        return "person"
    if outcome.per in (None, 1):
        return f"unit of {outcome.unit or outcome.exposure}"
    return f"{outcome.per:g} {outcome.unit or f'units of {outcome.exposure}'}"
