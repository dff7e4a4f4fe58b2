"""The effect at a few values of one covariate: who gains most and least, as words and as a plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from trialweave.report.figures.intervals import interval_plot
from trialweave.report.figures.rows import Row
from trialweave.report.formats import capitalised
from trialweave.report.measures import Estimated, Measure
from trialweave.report.parts import Part
from trialweave.report.words import Words

_MOST_ROWS = 4  # of one covariate, in a figure that stands beside the findings
_WOBBLE = 0.1  # of a curve's rise, by which it may fall back and still be said to rise


class Point(NamedTuple):
    estimate: float
    lower: float
    upper: float


class Curve(Protocol):
    @property
    def at(self) -> Sequence[float | str]: ...
    @property
    def effect(self) -> Sequence[float]: ...
    @property
    def lower(self) -> Sequence[float]: ...
    @property
    def upper(self) -> Sequence[float]: ...


@dataclass(frozen=True)
class Trend:
    covariate: str  # in words, as are the keys of `points`
    points: Mapping[str, Estimated]
    slope: int = 0  # 1 if the effect rises all along a number, and -1 if it falls
    of_category: bool = False

    @classmethod
    def of_levels(cls, words: Words, name: str, effects: Mapping[str, Estimated]) -> Self:
        named = {words.level(name, level): each for level, each in effects.items()}
        return cls(words.covariate(name), named, of_category=True)

    @classmethod
    def along(cls, words: Words, name: str, curve: Curve) -> Self:
        """A number is read at round values, leaving out the ends, where few people are."""
        ends = curve.effect, curve.lower, curve.upper
        if isinstance(curve.at[0], str):
            levels = map(str, curve.at)
            return cls.of_levels(words, name, dict(zip(levels, map(Point, *ends), strict=True)))
        at, cut = np.array(curve.at, dtype=float), len(curve.at) // 6
        inner, effects = at[cut : len(at) - cut], np.array(curve.effect)[cut : len(at) - cut]
        rise = effects[-1] - effects[0]
        steady = np.abs(np.diff(effects)).sum() <= (1 + 2 * _WOBBLE) * abs(rise)
        between = [len(inner) // 2] if steady else [effects.argmin(), effects.argmax()]
        digits = 1 - math.floor(math.log10(2 * np.ptp(inner) or 1))
        values = np.unique(inner[[0, *between, -1]].round(digits).clip(at[0], at[-1]))
        points = {
            words.amount(name, value): Point(*(float(np.interp(value, at, each)) for each in ends))
            for value in values.tolist()
        }
        return cls(words.covariate(name), points, int(np.sign(rise)) * bool(steady))

    def where(self, value: str) -> str:
        return f"Where {self.covariate} is {self.quoted(value)}"

    def quoted(self, value: str) -> str:
        return f"“{value}”" if self.of_category else value

    def extremes(self, gain: int = 1) -> dict[str, Estimated]:
        """The two values that differ most, the one that gains more first."""
        ranked = sorted(self.points, key=lambda key: -(gain or 1) * self.points[key].estimate)
        return {key: self.points[key] for key in (ranked[0], ranked[-1])}

    @property
    def apart(self) -> bool:
        """Whether their intervals are. Chance does that under one time in a hundred."""
        highest, *others = self.extremes().values()
        return any(highest.lower > each.upper for each in others)

    def rows(self) -> Mapping[str, Estimated]:
        return self.points if len(self.points) <= _MOST_ROWS else self.extremes()


def key_part(
    title: str,
    main: Mapping[str, Estimated],
    groups: Mapping[str, Mapping[str, Estimated]],
    measure: Measure,
    caption: str,
) -> Part:
    """A small plot to stand beside the findings. The first of `main` stands out."""
    labelled = [("", label, each) for label, each in main.items()]
    labelled += [(name, *each) for name, own in groups.items() for each in own.items()]
    # Places stand in for labels, which two groups may share.
    numbered = {str(place): each for place, (*_, each) in enumerate(labelled)}
    plot, rows, flat = interval_plot("", numbered, measure, main="0"), [], []
    for place, ((group, label, _), row) in enumerate(zip(labelled, plot.rows, strict=True)):
        if group and group != labelled[place - 1][0]:
            rows.append(Row(capitalised(group), bold=True))
        rows.append(replace(row, label=label))
        flat.append(replace(row, label=f"{group}: {label}" if group else label))
    numbers = replace(plot, heading="People", rows=flat).table()
    return Part(title, replace(plot, rows=rows, numbers=numbers), caption, beside=True)
