"""Arms that clearly differ in competing events. An event is also rarer if people die before it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trialweave.analyses.results import AnalysisResult, Estimate
from trialweave.checks.results import Checks, CompetingEvents
from trialweave.report.formats import percent, time_in
from trialweave.report.measures import Measure
from trialweave.report.parts import extra
from trialweave.report.trends import Point
from trialweave_protocol.variables import Outcome

if TYPE_CHECKING:
    from trialweave.analyses.survival.result import SurvivalCurves

_LEVEL = 0.05  # shared among a network's pairs of arms
_POINTS = Measure.named("risk-difference")


class Excess(NamedTuple):
    """Of competing events, in one arm over another."""

    more: str  # these two are the arms' names in the results
    fewer: str
    risks: Sequence[float]
    difference: Point
    when: str

    def figures(self) -> str:
        more, fewer = (percent(risk, 1) for risk in self.risks)
        gap = _POINTS.phrase(self.difference)
        return f"{more} against {fewer} {self.when}, a difference of {gap}"


def excesses(result: AnalysisResult, checks: Checks, outcome: Outcome | None) -> list[Excess]:
    """The largest first. Curves allow for censoring, so their figures are preferred."""
    horizon, unit = extra(result, "horizon"), extra(outcome, "unit")
    seen = f"seen by {time_in(horizon, unit)}" if horizon else "seen during follow-up"
    sources = [(checks.competing, seen)]
    if curves := extra(result, "survival"):
        where = " in the target" * (extra(result, "target") is not None)
        sources.append(([*_at_the_end(curves)], f"by {time_in(curves.times[-1], unit)}{where}"))
    found = {
        frozenset(each.arms): _excess(each, when)
        for pairs, when in sources
        for each in pairs
        if _beyond_outliving(each) < _LEVEL / max(len(pairs), len(checks.competing))
    }
    return sorted(found.values(), key=lambda each: -each.difference.estimate)


def _beyond_outliving(pair: CompetingEvents) -> float:
    """The p-value of an excess, less what equal hazards give the arm that is longer at risk."""
    gap = pair.difference
    way = 1 if gap.estimate > 0 else -1
    ended = np.clip(pair.either[::way], 1e-6, 0.999)
    more, fewer = ended / -np.log1p(-ended)  # times at risk, under constant hazards
    explained = pair.risks[::way][1] * max(more / fewer - 1, 0)
    return Estimate.of(max(abs(gap.estimate) - explained, 0), gap.se**2).p


def _at_the_end(curves: "SurvivalCurves") -> Iterator[CompetingEvents]:
    ends = [
        (
            name,
            each.competing.estimate[-1],
            each.competing.se[-1] ** 2,
            1 - each.survival.estimate[-1],
        )
        for name, each in curves.arms.items()
        if each.competing
    ]
    for place, (name, risk, variance, ended) in enumerate(ends):
        for other, its_risk, its_variance, its_ended in ends[:place]:
            if (both := variance + its_variance) > 0:
                gap = Estimate.of(risk - its_risk, both)
                yield CompetingEvents(
                    arms=(name, other),
                    risks=(risk, its_risk),
                    difference=gap,
                    either=(ended, its_ended),
                )


def _excess(pair: CompetingEvents, when: str) -> Excess:
    gap = pair.difference
    way = 1 if gap.estimate > 0 else -1
    ends = sorted(min(way * end, 1) for end in (gap.lower, gap.upper))
    more, fewer = pair.arms[::way]
    return Excess(more, fewer, pair.risks[::way], Point(min(abs(gap.estimate), 1), *ends), when)
