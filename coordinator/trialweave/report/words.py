"""The trial's own words for its outcome, arms and covariates, and who is better off.

All are users' text. Pages, figures, files and the terminal each escape it as they write it.
"""

from dataclasses import dataclass
from typing import Self

from trialweave.report.formats import significant
from trialweave.report.measures import Estimated, Interval
from trialweave_protocol.plan import Plan
from trialweave_protocol.sections import spelt
from trialweave_protocol.variables import Outcome


@dataclass(frozen=True)
class Words:
    plan: Plan
    of_outcome: Outcome | None
    pair: tuple[str, str] | None  # the names in the plan of the treated arm and the control
    measure: str  # as results.json names it

    @classmethod
    def of(cls, plan: Plan, analysis: str, measure: str) -> Self:
        options, pair = plan.analyses[analysis], None
        if plan.treatment and len(arms := list(plan.treatment.named)) == 2:
            pair = arms[1], arms[0]
        if plan.treatment and options.compare:
            treated, control = (spelt(name, arms) for name in options.compare)
            pair = treated, control
        return cls(plan, options.outcome or plan.outcome, pair, measure)

    @property
    def outcome(self) -> str:
        """For a binary or survival outcome, its event."""
        outcome = self.of_outcome
        if outcome is None:
            return "the outcome"
        named = outcome.any_of or outcome.event is None
        return outcome.label or (outcome.column if named else "the event")

    def arm(self, name: str) -> str:
        treatment = self.plan.treatment
        if treatment is None:
            return name
        unlabelled = name if treatment.arms else {"treated": "treatment"}.get(name, name)
        return (treatment.labels or {}).get(name, unlabelled)

    @property
    def treated(self) -> str:
        return self.arm(self.pair[0]) if self.pair else "treatment"

    @property
    def control(self) -> str:
        return self.arm(self.pair[1]) if self.pair else "control"

    def covariate(self, name: str) -> str:
        covariate = self.plan.covariates.get(name)
        return (covariate and covariate.label) or name

    def level(self, name: str, level: str) -> str:
        covariate = self.plan.covariates.get(name)
        return ((covariate and covariate.labels) or {}).get(level, level)

    def group(self, name: str, level: str) -> str:
        """People at one level of a category: `sex: women`."""
        return f"{self.covariate(name)}: {self.level(name, level)}"

    def amount(self, name: str, value: float) -> str:
        """A number with its covariate's unit."""
        covariate = self.plan.covariates.get(name)
        unit = covariate and covariate.unit
        return f"{significant(value)} {unit}" if unit else significant(value)

    @property
    def gain(self) -> int:
        """1 where an effect above zero is good, -1 where it is bad, 0 if the plan does not say."""
        return self.of_outcome.gain(self.measure) if self.of_outcome else 0

    def better_arm(self, effect: float) -> str | None:
        """With which arm people are better off, given treated minus control."""
        if not self.gain * effect:
            return None
        return self.treated if self.gain * effect > 0 else self.control

    def verdict(self, effect: Estimated) -> str:
        """What the 95% interval bears out, to follow "people" or a group's name."""
        if not is_clear(effect):
            return f"show no clear difference between {self.treated} and {self.control}"
        if better := self.better_arm(effect.estimate):
            other = self.control if self.gain * effect.estimate > 0 else self.treated
            return f"do better with {better} than with {other}"
        way = "higher" if effect.estimate > 0 else "lower"
        return f"have a {way} outcome with {self.treated} than with {self.control}"


def is_clear(effect: Interval) -> bool:
    return not effect.lower <= 0 <= effect.upper
