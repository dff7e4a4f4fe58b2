"""An analysis's effects as sentences, in the plan's words. Every section builds on these."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from trialweave.analyses.results import AnalysisResult
from trialweave.report import trends
from trialweave.report.figures.curves import Curve
from trialweave.report.formats import capitalised, time_in
from trialweave.report.measures import Estimated, Measure
from trialweave.report.parts import extra
from trialweave.report.words import Words, is_clear
from trialweave_protocol.plan import Plan
from trialweave_protocol.variables import Outcome, Treatment


def _side(effects: Collection[Estimated]) -> int:
    """The side of no effect on which they lie, or 0 if they lie on both.

    One that is within a standard error of no effect is on neither, unless all are.
    """
    telling = [each for each in effects if 4 * abs(each.estimate) > each.upper - each.lower]
    sides = {1 if each.estimate > 0 else -1 for each in telling or effects}
    return sum(sides)


@dataclass
class Sentences:
    name: str
    result: AnalysisResult
    plan: Plan

    @property
    def options(self) -> Any:
        return self.plan.analyses[self.name]

    @property
    def outcome(self) -> Outcome | None:
        return self.options.outcome or self.plan.outcome

    @cached_property
    def _planned_words(self) -> Words:
        return Words.of(self.plan, self.name, self.result.measure)

    @cached_property
    def words(self) -> Words:
        return self._planned_words

    @property
    def treatment(self) -> Treatment | None:
        """The arms that were compared at the sites."""
        treatment: Treatment | None = self.options.treatment(self.plan)
        if not (treatment and self.result.sites_used):
            return None
        if treatment.arms or not self.words.named:
            return treatment
        labels = {"treated": self.words.treated, "control": self.words.control}
        return treatment.model_copy(update={"labels": labels})

    @property
    def horizon(self) -> str:
        return time_in(extra(self.result, "horizon") or 0, extra(self.outcome, "unit"))

    @property
    def competing(self) -> bool:
        return bool(self.outcome and self.outcome.competing and self.result.sites_used)

    @property
    def at_horizon(self) -> str:
        """What is compared between the arms, where the measure is of pseudo-values."""
        event = extra(self.words.of_outcome, "label") or "the event"
        having = "having the event" if event == "the event" else event
        events = f"{event} and of competing events" if self.competing else event
        return {
            "survival difference": f"chance of being free of {events} at {self.horizon}",
            "restricted mean difference": f"mean time free of {events} up to {self.horizon}"
            if events != "the event"
            else f"mean event-free time up to {self.horizon}",
            "cumulative incidence difference": f"chance of {having} by {self.horizon}",
        }.get(self.measure.name, "")

    @cached_property
    def measure(self) -> Measure:
        measure = Measure.of(self.result.measure, self.outcome)
        return replace(measure, sides=self.words.sides(), arms=self.words.arms)

    @property
    def quantity(self) -> str:
        """What the arms are compared in."""
        if self.at_horizon:
            return f"the {self.at_horizon}"
        outcome, name = self.words.of_outcome, self.measure.name
        known = outcome and (outcome.label or self.result.sites_used)
        what = self.words.outcome if known else "the outcome"
        what += self._at_visit
        kind = name.partition(" ")[0]
        if kind not in ("odds", "risk", "hazard", "rate"):
            return f"the mean level of {what}" if extra(outcome, "levels") else what
        if extra(outcome, "levels"):
            return f"the {kind} of a higher level of {what}"
        event = what if known and outcome and (outcome.label or kind == "rate") else "the event"
        return f"the {'cause-specific ' * self.competing}{kind} of {event}"

    @property
    def _at_visit(self) -> str:
        visit = extra(self.words.of_outcome, "at")
        if not visit:
            return ""
        return f" at visit {visit}" if visit[0].isdigit() else f" at {visit}"

    @property
    def was(self) -> str:
        return "were" if self.quantity.startswith("the odds") else "was"

    def figures(self, estimate: Estimated) -> str:
        cause = "cause-specific " * (self.competing and self.measure.ratio)
        return f"{cause}{self.measure.name} {self.measure.phrase(estimate)}"

    def effect(self, estimate: Estimated, setting: str) -> str:
        words, figures = self.words, self.figures(estimate)
        if not is_clear(estimate):
            arms = f"{words.treated} and {words.control}" if words.named else "the arms"
            what = f" in {words.outcome}" if extra(words.of_outcome, "label") else ""
            what += self._at_visit
            if self.outcome and self.outcome.counts_both_events(self.result.measure):
                what = f" in {self.quantity}"
            return f"{setting}, there is no clear difference{what} between {arms}: {figures}."
        if better := words.better_arm(estimate.estimate):
            return (
                f"{setting}, people did better with {better}: {self._moved(estimate)}, {figures}."
            )
        return f"{setting}, {self._moved(estimate)}: {figures}."

    def _moved(self, estimate: Estimated) -> str:
        words, way = self.words, "higher" if estimate.estimate > 0 else "lower"
        against = f" than with {words.control}" * words.named
        return f"{self.quantity} {self.was} {way} with {words.treated}{against}"

    def briefly(self, estimate: Estimated, setting: str, leaning: bool = False) -> str:
        """For one of several groups. With `leaning`, an unclear effect has a direction too."""
        better = self.words.better_arm(estimate.estimate)
        if is_clear(estimate):
            found = f"people did better with {better}" if better else self._moved(estimate)
        elif better and leaning:
            found = f"the estimate leans to {better}, but not clearly"
        else:
            found = "there is no clear difference"
        return f"{setting}, {found}: {self.figures(estimate)}."

    def tell(self, trend: trends.Trend, grounds: str) -> list[str]:
        """The direction, and then the effect in those who gain most and least."""
        words = self.words
        effects = {trend.quoted(value): each for value, each in trend.extremes(words.gain).items()}
        lead = self.most_and_least(trend.covariate, effects)
        if trend.slope:
            lead = f"The higher the {trend.covariate}, the {self._way(trend.slope, effects)}"
        ends = [
            self.briefly(effect, trend.where(value), leaning=True)
            for value, effect in trend.extremes(words.gain).items()
        ]
        return [f"{lead} ({grounds}).", " ".join(ends)]

    def _way(self, slope: int, effects: Mapping[str, Estimated]) -> str:
        words, side = self.words, _side(effects.values())
        if benefit := self._benefit(effects):
            return f"{'larger' if slope == side else 'smaller'} {benefit}"
        if self._changes_sides(effects):
            return f"more the results favour {words.better_arm(slope)}"
        way = f"{'higher' if slope > 0 else 'lower'} {self.quantity}"
        return f"{way} with {words.treated}, relative to {words.control}"

    def _benefit(self, effects: Mapping[str, Estimated]) -> str | None:
        """Where one arm is the better throughout."""
        arm = self.words.better_arm(_side(effects.values()))
        return (
            arm and f"{'the' if any(map(is_clear, effects.values())) else 'any'} benefit of {arm}"
        )

    def _changes_sides(self, effects: Mapping[str, Estimated]) -> bool:
        """Whether each arm can be said to be favoured somewhere."""
        return bool(self.words.gain and not (self.words.doubted or _side(effects.values())))

    def most_and_least(self, covariate: str, effects: Mapping[str, Estimated]) -> str:
        """`effects` are by the covariate's value."""
        if len(effects) < 2:
            return f"The effect differs with {covariate}"
        lowest, *_, highest = sorted(effects, key=lambda value: effects[value].estimate)
        if benefit := self._benefit(effects):
            way, most, least = _side(effects.values()), "largest", "smallest"
            subject = f"{capitalised(benefit)} is"
        elif self._changes_sides(effects):
            way, most, least = self.words.gain, "most", "least"
            subject = f"The results favour {self.words.treated}"
        else:
            way, most, least, subject = 1, "highest", "lowest", f"The {self.measure.name} is"
        first, last = (highest, lowest)[::way]
        return f"{subject} {most} where {covariate} is {first}, and {least} where it is {last}"

    def worded(self, curves: Mapping[str, trends.Curve]) -> dict[str, Curve]:
        """With their covariates' and levels' labels."""
        words = self.words
        worded: dict[str, Curve] = {}
        for name, each in curves.items():
            at = [words.level(name, v) if isinstance(v, str) else v for v in each.at]
            label = name if words.covariate(name) in worded else words.covariate(name)
            worded[label] = Curve(at, each.effect, each.lower, each.upper)
        return worded
