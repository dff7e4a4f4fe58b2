"""Survival curves in the report, for any analysis that has them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from trialweave.report.figures.curves import Point
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.figures.survival import Arm, SurvivalPlot
from trialweave.report.formats import p_clause, significant, time_in
from trialweave.report.measures import Measure
from trialweave.report.parts import Part, extra
from trialweave.report.sentences import Sentences
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.survival.result import Curve, Period, SurvivalCurves

_LEVEL = 0.05
_POINTS = Measure.named("survival-difference")


@dataclass(frozen=True)
class CurvesAccount:
    section: Sentences
    curves: "SurvivalCurves"

    @classmethod
    def of(cls, section: Sentences) -> Self | None:
        curves = extra(section.result, "survival")
        return cls(section, curves) if curves else None

    def parts(self) -> Iterator[Part]:
        yield self.main_figure()
        if self.section.competing:
            quantity = "Cumulative incidence of competing events"
            yield self._figure(quantity, "competing", closed=True)
            yield self._figure("Free of the event and of competing events", "survival", closed=True)
        yield self._differences()
        yield from self._periods()

    def main_figure(self) -> Part:
        event = self.section.words.outcome
        if self.section.competing:
            return self._figure(f"Cumulative incidence of {event}", "incidence")
        return self._figure(f"Free of {event}", "survival")

    def findings(self) -> list[str]:
        return [
            f"The hazard ratio{self._of(name)} changes over time ({p_clause(test.p)}), so it is "
            "only an average; see the curves."
            for name, each in self.curves.comparisons.items()
            if (test := each.proportional_hazards) and test.p < _LEVEL
        ]

    def methods(self) -> list[str]:
        curves, estimator = self.curves, "Kaplan-Meier"
        if self.section.competing:
            estimator = "Aalen-Johansen"
        count, last = len(curves.times), time_in(curves.times[-1], curves.unit)
        sentences = [
            f"{estimator} estimates were made within each {'trial and ' * (curves.trials > 1)}arm "
            f"at {count} fixed time{'s' * (count > 1)} up to {last}, with no adjustment for "
            "covariates" + ", other than the weights to the target" * self._transported + "."
        ]
        if curves.trials > 1:
            sentences.append(
                "Their chances in each interval were pooled with the same mix of trials in every "
                "arm. Their bands do not allow for variation between trials."
            )
        if any(each.proportional_hazards for each in curves.comparisons.values()):
            sentences.append(
                "Proportional hazards were checked by a Wald test of equal hazard ratios in "
                "successive periods, from an unadjusted Cox model stratified by trial."
            )
        return sentences

    @property
    def _transported(self) -> bool:
        return extra(self.section.result, "target") is not None

    def _name(self, arm: str) -> str:
        words = self.section.words
        if self.section.treatment and self.section.treatment.arms:
            return words.arm(arm)
        return words.treated if arm in self.curves.comparisons else words.control

    @property
    def _control(self) -> str:
        return self._name(next(iter(self.curves.arms)))

    def _of(self, arm: str) -> str:
        """Which comparison, where there are several."""
        several = len(extra(self.section.result, "arms") or ()) > 2
        return f" of {self._name(arm)} against {self._control}" * several

    @property
    def _time_title(self) -> str:
        unit, column = self.curves.unit, extra(self.section.outcome, "column")
        return f"Time, {unit}" if unit else f"Time ({column})"

    def _figure(self, quantity: str, field: str, closed: bool = False) -> Part:
        curves = self.curves
        arms = {
            self._name(name): Arm(getattr(each, field), [each.n, *each.at_risk])
            for name, each in curves.arms.items()
        }
        start = field == "survival"
        plot = SurvivalPlot(quantity, self._time_title, curves.times, arms, start, curves.blurred)
        caption = "With pointwise 95% bands. Lines join the estimates at the times that are ticked."
        if self._transported:
            caption += " The trials' people are weighted to the target; those at risk are not."
        elif curves.trials > 1:
            caption += f" Every arm stands for the same mix of {curves.trials} trials."
        if len(extra(self.section.result, "arms") or ()) > len(arms):
            caption += " These arms are those that were compared directly in the most people."
        where = ", in the target" * self._transported
        return Part(f"{quantity}, by arm{where}", plot, caption, closed)

    def _differences(self) -> Part:
        curves, competing = self.curves, self.section.competing
        columns: dict[str, list[str]] = {}
        for name, arm in curves.arms.items():
            columns[f"{self._name(name)} (95% CI)"] = _cells(arm.incidence or arm.survival)
        for name, each in curves.comparisons.items():
            gaps = each.cumulative_incidence_difference or each.survival_difference
            cells: list[str] = [_POINTS.cell(gap, 1) if gap else "" for gap in gaps]
            columns[f"Difference{self._of(name)}, points (95% CI)"] = cells
        times = [significant(time, 6) for time in curves.times]
        table = Table.of([self._time_title, *columns], zip(times, *columns.values(), strict=True))
        quantity = "Cumulative incidence" if competing else "Chance of being free"
        quantity += f" of {self.section.words.outcome}"
        caption = "The curves' own figures, in per cent and percentage points."
        return Part(f"{quantity}, at each time", table, caption, closed=len(times) > 6)

    def _periods(self) -> Iterator[Part]:
        cause = "Cause-specific hazard" if self.section.competing else "Hazard"
        for name, each in self.curves.comparisons.items():
            if test := each.proportional_hazards:
                ratios = {
                    self._period(period): period.log_hazard_ratio
                    for period in each.periods
                    if period.log_hazard_ratio
                }
                caption = (
                    "Unadjusted, among those still at risk, who are no longer alike by "
                    f"randomisation. Test of proportional hazards: {p_clause(test.p)}."
                )
                sides = self.section.words.sides(self._name(name), self._control)
                plot = replace(interval_plot("Period", ratios, self.section.measure), sides=sides)
                title, several = f"{cause} ratio{self._of(name)}, by period", bool(self._of(name))
                yield Part(title, plot, caption, closed=several and test.p >= _LEVEL)

    def _period(self, period: "Period") -> str:
        unit = self.curves.unit
        if period.end is None:
            return f"After {time_in(period.start, unit)}"
        if not period.start:
            return f"Up to {time_in(period.end, unit)}"
        start = significant(period.start, 6) if unit else time_in(period.start, unit)
        return f"From {start} to {time_in(period.end, unit)}"


def _cells(curve: "Curve") -> list[str]:
    rows = zip(curve.estimate, curve.lower, curve.upper, strict=True)
    return [_POINTS.cell(Point(*row), 1) for row in rows]
