"""What there is to say about any analysis. A method's own account extends it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple

from trialweave.analyses.results import AnalysisResult, Estimate, Interval
from trialweave.report.formats import counted, listed, p_clause, significant
from trialweave.report.measures import Measure
from trialweave_protocol.plan import Plan
from trialweave_protocol.variables import Covariate, Outcome, Range

LEVEL = 0.05


def evidence(p: float) -> str:
    """Graded, so that p = 0.049 and p = 0.051 do not read as opposites."""
    if p >= 2 * LEVEL:
        return "no evidence"
    return "weak evidence" if p >= LEVEL else "some evidence" if p >= 0.01 else "evidence"


def extra(source: object, field: str) -> Any:
    """A field that only some estimates, trials or options have, or None."""
    return getattr(source, field, None)


class Term(NamedTuple):
    variable: str
    covariate: Covariate
    level: str | None


@dataclass
class Account:
    name: str
    result: AnalysisResult
    plan: Plan

    template: ClassVar[str | None] = None  # the method's own part of the page

    @property
    def options(self) -> object:
        return self.plan.analyses.get(self.name)

    @property
    def outcome(self) -> Outcome | None:
        return extra(self.options, "outcome") or self.plan.outcome

    @property
    def outcome_definition(self) -> str:
        if self.outcome is None:
            return ""
        column, event = self.outcome.column, self.outcome.event
        if event is None:
            return f"The outcome is {column}."
        if isinstance(event, Range):
            limits = {"at least": event.min, "at most": event.max}
            values = listed(
                [f"{word} {significant(end, 6)}" for word, end in limits.items() if end is not None]
            )
        else:
            values = listed([str(value) for value in event], "or")
        time = f", and the time is {column}" if self.outcome.status else ""
        return f"The event is that {self.outcome.status or column} is {values}{time}."

    @cached_property
    def measure(self) -> Measure:
        return Measure.named(self.result.measure, extra(self.outcome, "unit"))

    @cached_property
    def terms(self) -> dict[str, Term]:
        """By the names that regressions give their columns."""
        return {
            term: Term(name, covariate, level)
            for name, covariate in self.plan.covariates.items()
            for term, level in zip_longest(covariate.terms(name), covariate.level_names[1:])
        }

    @property
    def method(self) -> str:
        return self.result.method

    @property
    def description(self) -> str:
        """The method, and how many people and sites it drew on."""
        result = self.result
        parts = [counted(result.n, "person", "people")] if result.n else []
        sites, trials = len(result.sites_used), len(result.trials)
        # Trials are worth counting apart only where sites hold several, or there are no sites.
        if trials > sites:
            parts.append(("in " if parts else "") + counted(trials, "trial"))
        if sites:
            parts.append(("at " if parts else "") + counted(sites, "site"))
        return f"{self.method}, {' '.join(parts)}" if parts else self.method

    @property
    def headline(self) -> str | None:
        """The key of the estimate that the findings open with."""
        keys = self.result.estimates
        return "overall" if "overall" in keys else next(iter(keys), None)

    def is_central(self, key: str) -> bool:
        """Whether the findings rest on this estimate, so that its plot is never folded away."""
        return key == self.headline

    def label(self, key: str) -> str:
        if key == "overall":
            return "Overall effect"
        words = key.replace("_", " ")
        return words[:1].upper() + words[1:]

    def weights(self, key: str) -> dict[str, float]:
        """Each trial's share in an estimate, where the result says."""
        own = {name: extra(trial, "weight") for name, trial in self.result.trials.items()}
        given = extra(self.result.estimates[key], "weights")
        return given or {name: weight for name, weight in own.items() if weight is not None}

    def findings(self) -> list[str]:
        """Sentences for a reader in a hurry. None of them says which direction is good."""
        if self.headline is None:
            return []
        estimate = self.result.estimates[self.headline]
        return [self.effect(estimate, self.setting), *self.spread(estimate), *self.variation()]

    @property
    def setting(self) -> str:
        return "Overall"

    def variation(self) -> list[str]:
        """Whether the effect differs between people."""
        return []

    def spread(self, estimate: Estimate) -> list[str]:
        """Whether it differs between trials."""
        p: float | None = extra(estimate, "q_p")
        if p is None or p >= LEVEL:
            return []
        prediction: Interval | None = extra(estimate, "prediction")
        sentence = f"The trials differ by more than chance would suggest ({p_clause(p)})"
        if prediction:
            span = self.measure.with_unit(self.measure.span(prediction))
            sentence += f"; in a new one, the {self.measure.name} could be {span}"
        return [f"{sentence}."]

    def effect(self, estimate: Estimate, setting: str) -> str:
        figures = f"{self.measure.name} {self.measure.phrase(estimate)}"
        if estimate.lower <= 0 <= estimate.upper:
            return f"{setting}, there is no clear difference between the arms: {figures}."
        direction = "higher" if estimate.estimate > 0 else "lower"
        return f"{setting}, {self._quantity} {direction} with treatment: {figures}."

    @property
    def _quantity(self) -> str:
        quantities = {
            "odds ratio": "the odds of the event were",
            "risk ratio": "the risk of the event was",
            "risk difference": "the risk of the event was",
            "hazard ratio": "the hazard of the event was",
        }
        column = self.outcome.column if self.outcome else "the outcome"
        return quantities.get(self.measure.name, f"{column} was")
