"""The scale on which an effect is read: a ratio, percentage points, or the outcome's own units."""

import math
from dataclasses import dataclass
from typing import Protocol, Self, get_args

from trialweave.report.formats import Shown, decimals_for, number
from trialweave_protocol.outcomes import KINDS
from trialweave_protocol.regression_models import Measure as StoredMeasure
from trialweave_protocol.variables import Outcome

# exp() overflows a little beyond this, and a trial with separation can get there.
_LARGEST_LOG = 700


class Interval(Protocol):
    @property
    def lower(self) -> float: ...
    @property
    def upper(self) -> float: ...


class Estimated(Interval, Protocol):
    @property
    def estimate(self) -> float: ...


@dataclass(frozen=True)
class Measure:
    name: str
    ratio: bool = False  # whether results hold its logarithm
    factor: float = 1
    unit: str | None = None
    # What a plot says lies left and right of no effect, and what it calls the two arms.
    sides: tuple[str, str] = ("Lower with treatment", "Higher with treatment")
    arms: tuple[str, str] = ("Treated", "Control")

    @classmethod
    def of(cls, measure: str, outcome: Outcome | None) -> Self:
        return cls.named(measure, KINDS[outcome.type].difference_unit(outcome) if outcome else None)

    @classmethod
    def named(cls, measure: str, unit: str | None = None) -> Self:
        """Any `log-…-ratio` is a ratio, so a new measure needs no entry here."""
        words = measure.replace("-", " ").replace("_", " ")
        if words.startswith("log ") and "ratio" in words.split():
            return cls(words.removeprefix("log "), ratio=True)
        if words in ("risk difference", "survival difference", "cumulative incidence difference"):
            return cls(words, factor=100, unit="percentage points")
        return cls(words, unit=unit if measure in get_args(StoredMeasure) else None)

    @property
    def heading(self) -> str:
        return f"{self.name}, {self.unit}" if self.unit else self.name

    @property
    def stored(self) -> "Measure":
        """The scale of results.json."""
        return Measure(f"log {self.name}") if self.ratio else Measure(self.name)

    def shown(self, value: float) -> float:
        return math.exp(min(value, _LARGEST_LOG)) if self.ratio else value * self.factor

    def decimals(self, interval: Interval) -> int:
        """One more than precision calls for, where an end would round to no effect."""
        decimals = self.precision(interval)
        ends = [self.value(end, decimals) for end in (interval.lower, interval.upper)]
        return decimals + (self.value(0, decimals) in ends)

    def precision(self, interval: Interval) -> int:
        decimals = decimals_for((interval.upper - interval.lower) / 2 * self.factor)
        return max(decimals, 2) if self.ratio else decimals

    def value(self, value: float, decimals: int) -> Shown:
        shown = self.shown(value)
        # A ratio is never zero, and the decimals of a large one mean nothing.
        if self.ratio and not 10**-decimals <= shown < 100:
            return Shown(f"{shown:.0f}" if 100 <= shown < 1e5 else f"{shown:.1g}", shown)
        return number(shown, decimals)

    def span(self, interval: Interval, decimals: int | None = None) -> Shown:
        decimals = self.decimals(interval) if decimals is None else decimals
        lower, upper = self.value(interval.lower, decimals), self.value(interval.upper, decimals)
        return Shown(f"{lower} to {upper}", lower=lower.numbers[""], upper=upper.numbers[""])

    def point(self, estimate: Estimated, decimals: int | None = None) -> Shown:
        decimals = self.decimals(estimate) if decimals is None else decimals
        return self.value(estimate.estimate, decimals)

    def cell(self, estimate: Estimated, decimals: int | None = None) -> Shown:
        """The estimate with its interval in brackets."""
        point, span = self.point(estimate, decimals), self.span(estimate, decimals)
        return Shown(f"{point} ({span})", estimate=point.numbers[""], **span.numbers)

    def with_unit(self, text: str) -> str:
        return f"{text} {self.unit}" if self.unit else text

    def phrase(self, estimate: Estimated) -> str:
        return f"{self.with_unit(self.point(estimate))} (95% CI {self.span(estimate)})"
