"""The subgroup forest plot, and what it does and does not show."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from trialweave.report.figures.axes import Axis
from trialweave.report.figures.intervals import axis_title, estimate_column, in_view, mark_of
from trialweave.report.figures.rows import Column, Row, RowPlot
from trialweave.report.formats import (
    Shown,
    about,
    capitalised,
    counted,
    listed,
    number,
    p_clause,
    p_value,
)
from trialweave.report.parts import Part
from trialweave.report.report_section import LEVEL, Interaction, ReportSection, evidence
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.subgroups import Level, Result

_SMALLEST_SQUARE, _LARGEST_SQUARE = 4, 12  # sides, in pixels. The area follows the precision
_MOST_DESCRIBED = 3


class SubgroupsSection(ReportSection):
    result: "Result"

    @cached_property
    def by_moderator(self) -> dict[str, dict[str, "Level"]]:
        found: dict[str, dict[str, Level]] = {}
        for key, level in self.result.levels.items():
            found.setdefault(level.moderator, {})[key] = level
        return found

    @property
    def method(self) -> str:
        return "subgroup analysis"

    def label(self, key: str) -> str:
        if level := self.result.levels.get(key):
            return capitalised(self.words.group(level.moderator, level.level))
        return super().label(key)

    def who_gains(self) -> list[str]:
        return self._interactions() if self._differs else []

    def variation(self) -> list[str]:
        return [] if self._differs else self._interactions()

    @property
    def _chance(self) -> float:
        """Of so small a p-value among so many tests, by Šidák's rule."""
        tests = self.result.tests.values()
        return 1 - (1 - min((each.p for each in tests), default=1)) ** len(tests) if tests else 1

    @property
    def _differs(self) -> bool:
        """Clearly enough to lead the findings."""
        return self._chance < LEVEL

    def _interactions(self) -> list[str]:
        tests, named = self.result.tests, self.words.covariate
        if not tests:
            return []
        ranked = sorted(tests, key=lambda name: tests[name].p)
        found = [name for name in ranked if tests[name].p < LEVEL]
        if not found:
            which = listed([named(name) for name in tests], "or")
            if len(tests) > _MOST_DESCRIBED:
                which = f"any of the {len(tests)} variables examined"
            least = f"{'smallest ' * (len(tests) > 1)}{p_clause(tests[ranked[0]].p)}"
            return [
                f"There is no clear sign that the effect differs by {which} (test of interaction: "
                f"{least}), so the overall effect is the best guide for each subgroup."
            ]
        sentences = [s for name in found[:_MOST_DESCRIBED] for s in self._difference(name)]
        if rest := found[_MOST_DESCRIBED:]:
            sentences.append(f"It also seems to differ by {listed([*map(named, rest)])}.")
        if len(tests) > 1:
            chance = self._chance
            sentences.append(
                f"Allowing for the {len(tests)} variables that were tested, chance "
                f"{'could' if chance >= LEVEL else 'is unlikely to'} explain "
                f"{'this' if len(found) == 1 else 'the strongest of these'} ({p_clause(chance)})."
            )
        return sentences

    def _difference(self, name: str) -> Iterator[str]:
        """And the effect at the two levels that differ most, the better off first."""
        p, estimates, words = self.result.tests[name].p, self.result.estimates, self.words
        levels = {key: each for key, each in self.by_moderator[name].items() if key in estimates}
        keys = sorted(levels, key=lambda key: -(words.gain or 1) * estimates[key].estimate)
        ends = {words.level(name, levels[key].level): key for key in keys[:1] + keys[1:][-1:]}
        effects = {level: estimates[key] for level, key in ends.items()}
        lead = self.most_and_least(words.covariate(name), effects)
        yield f"{lead} ({evidence(p)} that the effect differs, {p_clause(p)})."
        for level, key in ends.items():
            yield self.briefly(estimates[key], f"Where {words.covariate(name)} is {level}")

    def key_figure(self) -> Part:
        caption = (
            "Each level's effect and 95% interval, from its own people in all the trials. The "
            "dashed line is the overall effect. Judge a difference between levels by the test of "
            "interaction, not by whether one interval excludes no effect."
        )
        if people := self.result.one_armed:
            caption += (
                f" The {people:,} people in trials with only one of these arms are not counted."
            )
        if self.result.blurred:
            caption += " Counts marked ≈ are blurred by one or two people, to protect them."
        return Part("The effect in each subgroup", self._plot(), caption)

    def _plot(self) -> RowPlot:
        result, measure, words = self.result, self.measure, self.words
        overall = result.estimates["overall"]
        decimals = max(map(measure.precision, result.estimates.values()))
        rows, numbers = [], []
        for name, levels in self.by_moderator.items():
            p = p_value(result.tests[name].p) if name in result.tests else ""
            heading = capitalised(words.covariate(name))
            if unit := self.plan.covariates[name].unit:
                heading += f", {unit}"
            rows.append(Row(heading, ["", "", "", p], bold=True))
            for key, level in levels.items():
                cells, marks = [*self._arms(level), "no estimate"], []
                if estimate := result.estimates.get(key):
                    side = _LARGEST_SQUARE * min(overall.se / estimate.se, 1)
                    cells[-1] = measure.cell(estimate, decimals)
                    marks = [mark_of(estimate, size=max(side, _SMALLEST_SQUARE))]
                rows.append(Row(words.level(name, level.level), [*cells, ""], marks, depth=1))
                numbers.append([self.label(key), *cells, p])
        everyone = ["", "", measure.cell(overall, decimals), ""]
        label = f"Everyone (n = {number(result.n - result.one_armed)})"
        rows.append(Row(label, everyone, [mark_of(overall, "diamond")], bold=True))
        events = any(level.events_treated is not None for level in result.levels.values())
        columns = [
            Column(f"{capitalised(arm)}, {'events/' * events}n", before=True, optional=True)
            for arm in (words.treated, words.control)
        ]
        columns += [estimate_column(measure, None), Column("p for interaction")]
        headings = ["Subgroup", *(column.heading for column in columns)]
        shown = list(result.estimates.values())
        lacking = [
            f"{words.covariate(name)} {self._count(n)}" for name, n in result.lacking.items()
        ]
        return RowPlot(
            "Subgroup",
            columns,
            rows,
            Axis.covering(in_view(shown, shown), measure),
            axis_title(measure, None),
            guides=[overall.estimate],
            sides=measure.sides,
            note=f"People with no value: {'; '.join(lacking)}." if lacking else "",
            numbers=Table.of(headings, [*numbers, [label, *everyone]]),
        )

    def _count(self, count: int) -> Shown:
        return about(number(count)) if self.result.blurred else number(count)

    def _arms(self, level: "Level") -> Iterator[Shown]:
        sizes = level.treated, level.n - level.treated
        for events, people in zip((level.events_treated, level.events_control), sizes, strict=True):
            if events is None:
                yield self._count(people)
            else:
                yield Shown(f"{self._count(events)}/{number(people)}", events=events, people=people)

    def methods(self) -> list[str]:
        result, options, rows = self.result, self.options, self.options.rows(self.plan)
        strata = "trial and randomisation stratum" if rows.strata else "trial"
        sentences = [
            f"We estimated the {self.measure.name} overall and at each level of "
            f"{listed([self.words.covariate(name) for name in self.by_moderator])}, one variable "
            f"at a time, by an unadjusted regression that was stratified by {strata} and had one "
            "effect common to the trials.",
            "Each interaction was tested by a score test in a model that gave every trial its own "
            "treatment effect, so that only comparisons within trials contributed. The p-values "
            "are not adjusted for the number of tests.",
            "People who lacked a variable were left out of that variable's subgroups only.",
        ]
        if options.robust(self.plan):
            allowing = f", allowing for clustering by {rows.cluster}" * bool(rows.cluster)
            sentences.append(f"The levels' standard errors were robust{allowing}.")
        if chosen := [name for name in result.cuts if name not in options.cuts]:
            sentences.append(
                f"We cut {listed([*map(self.words.covariate, chosen)])} at round values near the "
                "tertiles, which were chosen without sight of the outcome."
            )
        return sentences

    def assumptions(self) -> list[str]:
        common = "A level's interval is for these trials; it allows for no variation between them."
        return super().assumptions() + [common] * (len(self.result.trials) != 1)

    def interaction(self, term: str) -> Interaction | None:
        return Interaction(self.result.tests[term].p) if term in self.result.tests else None

    def interaction_facts(self) -> list[str]:
        cut = counted(len(self.result.cuts), "number was", "numbers were")
        return ["Each test compares people within trials."] + [
            f"{cut} cut into bands, which loses power."
        ] * bool(self.result.cuts)
