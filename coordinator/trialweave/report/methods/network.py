"""Networks: each arm against the reference, every pair, their agreement, and the ranks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from trialweave.analyses.meta.result import JointTest
from trialweave.analyses.network.result import versus
from trialweave.analyses.results import Estimate
from trialweave.report.calculator import Setting, Surface
from trialweave.report.competing import Excess
from trialweave.report.figures.funnel import funnel_parts
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.figures.network import NetworkPlot
from trialweave.report.formats import (
    capitalised,
    counted,
    listed,
    number,
    p_clause,
    p_value,
    percent,
)
from trialweave.report.parts import LONG, Part
from trialweave.report.report_section import LEVEL, Interaction, ReportSection, evidence
from trialweave.report.tables import Table
from trialweave.report.words import is_clear
from trialweave_protocol.variables import Treatment

if TYPE_CHECKING:
    from trialweave.analyses.network.result import Result, TrialArms

_MOST_STATED, _MOST_IN_A_SQUARE = 8, 5  # arms
_POOLINGS = {"reml": "restricted maximum likelihood", "dl": "the method of moments"}


def _distribution(test: JointTest) -> str:
    if test.denominator_df:
        return f"{test.df} × F({test.df}, {test.denominator_df:.0f})"
    return f"χ²({test.df})"


class NetworkSection(ReportSection):
    result: "Result"

    @property
    def method(self) -> str:
        return f"network of {len(self.result.arms)} arms"

    @property
    def treatment(self) -> Treatment | None:
        """Without the arms that only published trials have."""
        result, planned = self.result, super().treatment
        here = [each.arms for name, each in result.trials.items() if name not in result.published]
        if not planned or not result.published:
            return planned
        arms = {name: codes for name, codes in planned.arms.items() if any(name in a for a in here)}
        return planned.model_copy(update={"arms": arms})

    @property
    def main(self) -> dict[str, Estimate]:
        """Each arm against the reference."""
        reference, *arms = self.result.arms
        return {arm: self.result.estimates[versus(arm, reference)] for arm in arms}

    @property
    def random(self) -> bool:
        return self.options.pooling != "common" and self.result.heterogeneity is not None

    def _arm(self, name: str) -> str:
        return self._planned_words.arm(name)

    def is_behind(self, excess: Excess, gain: int) -> bool:
        for pair in self.result.comparisons.values():
            if {pair.treated, pair.control} == {excess.more, excess.fewer}:
                gain *= 1 if pair.treated == excess.more else -1
                return is_clear(pair.network) and gain * pair.network.estimate < 0
        return True

    def is_change(self, key: str) -> bool:
        return key not in self.result.covariance.keys

    def label(self, key: str) -> str:
        if not self.is_change(key):
            return self._pair(key)
        pair = max((k for k in self.result.covariance.keys if key.startswith(f"{k}:")), key=len)
        change = f"ratio of {self.measure.name}s" if self.measure.ratio else "change in effect"
        return f"{self._pair(pair)}: {change} {self.step(key[len(pair) + 1 :])}"

    def _pair(self, key: str) -> str:
        if each := self.result.comparisons.get(key):
            return versus(self.words.arm(each.treated), self.words.arm(each.control))
        return key

    def findings(self) -> list[str]:
        result, main = self.result, self.main
        arms = [arm for arm in result.rankings if arm in main]
        arms = arms if len(arms) <= _MOST_STATED else arms[:3]
        named, reference = self.words.arm, self.words.arm(result.reference)
        effects = "; ".join(f"{self.measure.phrase(main[arm])} with {named(arm)}" for arm in arms)
        rest = len(main) - len(arms)
        sentences = [self._against_reference(), *self.who_gains()]
        sentences.append(f"Against {reference}, the {self.measure.name} is {effects}.")
        sentences += [f"The estimates' table has the other {rest} arms."] * (rest > 0)
        top, ranking = next(iter(result.rankings.items()))
        first = f"has the {result.first.removesuffix('r')}st {self._ranked}"
        sentences.append(
            f"The chance that {named(top)} {'is the best' if self.words.gain else first} is "
            f"{percent(min(ranking.chances[0], 0.99))}{' or more' * (ranking.chances[0] > 0.99)}."
        )
        if (test := result.within_designs) and test.p < LEVEL:
            sentences.append(
                f"Trials of the same arms differ by more than chance would suggest "
                f"({p_clause(test.p)})."
            )
        if test := result.inconsistency:
            sentences.append(
                f"There is {evidence(test.p)} that direct and indirect comparisons disagree "
                f"({p_clause(test.p)})."
            )
            if test.p < 2 * LEVEL and not result.within_designs:
                sentences.append("No two trials have the same arms, so trials may simply differ.")
        elif any(not each.trials for each in result.comparisons.values()):
            sentences.append("No loop of trials allows the indirect comparisons to be checked.")
        return sentences + self.variation()

    def _against_reference(self) -> str:
        words, main = self.words, self.main
        reference, arms = words.arm(self.result.reference), self.result.rankings
        sides: dict[int, list[str]] = {1: [], -1: [], 0: []}
        for arm in (arm for arm in arms if arm in main):
            side = is_clear(main[arm]) * (1 if main[arm].estimate > 0 else -1)
            sides[side].append(words.arm(arm))
        named = {
            side: listed(own) if len(own) <= _MOST_STATED else f"{len(own)} arms"
            for side, own in sides.items()
            if own
        }
        ways = {1: "higher", -1: "lower"}
        if words.gain:
            ways = {words.gain: "better", -words.gain: "worse"}
        clear = [f"{way} with {named[side]}" for side, way in ways.items() if side in named]
        if not clear:
            return f"No arm is clearly different from {reference} in {self.quantity}."
        subject = "people did" if words.gain else f"{self.quantity} {self.was}"
        rest = f" There is no clear difference with {named[0]}." if 0 in named else ""
        return f"Compared with {reference}, {subject} {', and '.join(clear)}.{rest}"

    @property
    def _ranked(self) -> str:
        return self.quantity.removeprefix("the ")

    def who_gains(self) -> list[str]:
        """For a moderator that passes its test of all arms, the clear interactions, or the best."""
        result, sentences = self.result, []
        for name, test in result.tests.items():
            slopes = [
                (slope, arm, term)
                for arm, term in product(self.main, self.plan.covariates[name].terms(name))
                if (slope := result.estimates.get(f"{versus(arm, result.reference)}:{term}"))
            ]
            if test.p < LEVEL / len(result.tests):
                slopes.sort(key=lambda each: each[0].p)
                clear = [each for each in slopes if is_clear(each[0])]
                sentences += [self._shift(*each) for each in clear or slopes[:1]]
        return sentences[:_MOST_STATED]

    def _shift(self, slope: Estimate, arm: str, term: str) -> str:
        gain, pair = self.words.gain, (self.words.arm(arm), self.words.arm(self.result.reference))
        change = "is multiplied by" if self.measure.ratio else "changes by"
        sentence = (
            f"{capitalised(self.step(term))}, the {self.measure.name} of {pair[0]} against "
            f"{pair[1]} {change} {self.measure.phrase(slope)}"
        )
        main, a = self.main[arm], "a" if is_clear(slope) else "an uncertain"
        named = pair[gain * (main if is_clear(main) else slope).estimate < 0]
        if not gain or named in self.words.doubted:
            return f"{sentence}."
        if not is_clear(main):
            return f"{sentence}, {a} shift in favour of {named}."
        way = "rise" if main.estimate * slope.estimate > 0 else "fall"
        return f"{sentence}, {a} {way} in the benefit of {named}."

    def variation(self) -> list[str]:
        return [
            f"There is {evidence(test.p)} that the arms' effects vary with "
            f"{self.words.covariate(name)} ({p_clause(test.p)})."
            for name, test in self.result.tests.items()
        ]

    def interaction(self, term: str) -> Interaction | None:
        test = self.result.tests.get(self.terms[term].variable)
        return Interaction(test.p) if test else None

    def interaction_facts(self) -> list[str]:
        return [
            "Each comparison is within the sites' trials, and each test is of all arms at once."
        ]

    def forests(self) -> Iterator[Part]:
        result, named = self.result, self.words.arm
        sized = all(each.n for each in result.trials.values())
        sizes = {
            named(arm): each.n if sized and each.n else each.trials
            for arm, each in result.arms.items()
        }
        links = {
            (named(c.treated), named(c.control)): c.trials
            for c in result.comparisons.values()
            if c.trials
        }
        caption = (
            "A line joins two arms that trials compare, and its number and width say how many do. "
            f"An arm's area follows its {'people' if sized else 'trials'}."
        )
        caption += " The small trials count as one." * bool(result.small_trials)
        yield Part("The network", NetworkPlot(sizes, links), caption)

    def key_figure(self) -> Part:
        result, main = self.result, self.main
        arms = [arm for arm in result.rankings if arm in main]
        trials = {"Trials": [number(result.arms[arm].trials) for arm in arms]}
        effects = {self.words.arm(arm): main[arm] for arm in arms}
        reference = self.words.arm(result.reference)
        plot = interval_plot("Arm", effects, self.measure, notes=trials)
        plot = replace(plot, sides=self.words.sides("the arm", reference))
        caption = "From direct and indirect comparisons together, with 95% intervals."
        title = f"Each arm against {reference}: forest plot"
        return Part(title, plot, caption, beside=len(arms) <= _MOST_STATED)

    def parts(self) -> Iterator[Part]:
        yield from (self._league(), self._ranks(), self._sources())
        yield from self._agreement()
        note = (
            "Each point is a trial's contrast with its first arm, less the network's, so the plot "
            "makes sense only if the arms are listed from older to newer. "
        )
        yield from funnel_parts(self.result.funnel, self.measure, note)
        yield self._trials()

    def _league(self) -> Part:
        pairs, arms, show = self.result.comparisons, list(self.result.arms), self.measure.cell
        if len(arms) > _MOST_IN_A_SQUARE:
            rows = [
                [self._pair(key), show(each.network), p_value(each.network.p)]
                for key, each in pairs.items()
            ]
            table = Table(["Comparison", f"{self.measure.heading} (95% CI)", "p"], rows)
            return Part("League table", table, "Every pair of arms.", len(rows) > 2 * LONG)
        rows = [
            [
                self.words.arm(arm),
                *(
                    show(pairs[k].network) if (k := versus(arm, b)) in pairs else ""
                    for b in arms[:-1]
                ),
            ]
            for arm in arms[1:]
        ]
        caption = f"The {self.measure.heading} (95% CI) of the row's arm against the column's."
        return Part("League table", Table(["Arm", *map(self.words.arm, arms[:-1])], rows), caption)

    def _ranks(self) -> Part:
        rows = [
            [
                self.words.arm(arm),
                number(each.median),
                f"{each.interval.lower:.0f} to {each.interval.upper:.0f}",
                percent(each.chances[0]),
                number(each.p_score, 2),
            ]
            for arm, each in self.result.rankings.items()
        ]
        headings = ["Arm", "Median rank", "95% interval", "Chance of first", "P-score"]
        caption = f"The {self.result.first.removesuffix('r')}st {self._ranked} ranks first"
        if not self.words.gain:
            caption += ", which need not be the best"
            said = self.options.better or (self.outcome and self.outcome.better)
            caption += "" if said else ": the plan's `better` can say"
        caption += "."
        caption += (
            " A P-score is the mean chance of being ahead of another arm. A rank does not show by "
            "how much arms differ."
        )
        return Part("Rankings", Table(headings, rows), caption, len(rows) > LONG)

    def _sources(self) -> Part:
        def show(estimate: Estimate | None) -> str:
            return self.measure.cell(estimate) if estimate else ""

        rows = [
            [
                *(self._pair(key), number(each.trials), percent(each.direct_share)),
                *(show(each.direct), show(each.indirect), p_value(each.gap.p) if each.gap else ""),
            ]
            for key, each in self.result.comparisons.items()
            if each.trials
        ]
        headings = ["Comparison", "Trials", "Direct share", "Direct", "Indirect", "p of the gap"]
        caption = (
            f"The {self.measure.heading} (95% CI) from the trials that have both arms, and from "
            "the rest of the network. Other pairs have only indirect evidence. The p-values do not "
            "allow for testing many pairs."
        )
        table = Table.of(headings, rows)
        return Part("Direct and indirect evidence", table, caption, len(rows) > 2 * LONG)

    def _agreement(self) -> Iterator[Part]:
        result = self.result
        tests = {
            "All trials agree": result.heterogeneity,
            "Trials of the same arms agree": result.within_designs,
            "Trials of different arms are consistent": result.inconsistency,
        }
        rows = [
            [name, number(test.statistic, 2), _distribution(test), p_value(test.p)]
            for name, test in tests.items()
            if test
        ]
        if rows:
            tau = number(math.sqrt(result.tau2) * self.measure.factor, 2)
            caption = f"I² = {percent(result.i2 or 0)}."
            if self.random:
                size = (
                    f"{tau} on the log scale" if self.measure.ratio else self.measure.with_unit(tau)
                )
                caption += f" Between trials, τ = {size}. The test of consistency allows for the "
                caption += "variation between trials of the same arms."
            table = Table(["Null hypothesis", "Q", "Distribution", "p"], rows)
            yield Part("Heterogeneity and inconsistency", table, caption)

    def _trials(self) -> Part:
        def row(name: str, trial: "TrialArms", arm: str) -> list[str]:
            own = trial.estimates.get(versus(arm, next(iter(trial.arms))))
            events = f"{'≈' * trial.blurred}{trial.events[arm]:,}" if trial.events else ""
            people = number(trial.arms[arm]) if trial.arms[arm] else ""
            return [
                name,
                self.words.arm(arm),
                people,
                events,
                self.measure.cell(own) if own else "",
            ]

        trials = self.result.trials
        rows = [row(name, trial, arm) for name, trial in trials.items() for arm in trial.arms]
        headings = ["Trial", "Arm", "People", "Events", "Against its first arm (95% CI)"]
        caption = f"Each trial's own {self.measure.heading}."
        caption += " The sites' figures are blurred." * any(t.blurred for t in trials.values())
        return Part("Participants by trial and arm", Table.of(headings, rows), caption, closed=True)

    def methods(self) -> list[str]:
        result, options = self.result, self.options
        names = [*dict.fromkeys([*options.moderators, *options.adjust])]
        adjusted = f", adjusted at the sites for {self.words.covariates(names)}" if names else ""
        sentences = [
            f"In a network meta-analysis of {len(result.arms)} arms, each trial gave its "
            f"{self.measure.name}s among its arms with their covariance{adjusted}, and these "
            "were pooled by generalised least squares."
        ]
        if result.sites_used and result.published:
            sentences.append(
                f"The network included {counted(len(result.published), 'published trial')}."
            )
        if options.published and options.published.corrected:
            sentences.append("A published trial with an empty cell had ½ added to every cell.")
        if self.random:
            sentences.append(
                "Effects varied between trials with one variance for all comparisons, estimated by "
                f"{_POOLINGS[options.pooling]}."
            )
            if options.interval == "hksj":
                sentences.append("Intervals had the modified Hartung–Knapp adjustment.")
        else:
            sentences.append("Each comparison had one effect in all trials.")
        if result.inconsistency:
            sentences.append(
                "We tested inconsistency by the design-by-treatment interaction, and by setting "
                "each pair's direct estimate against the back-calculated indirect one."
            )
        if result.tests:
            sentences.append(
                "Interactions were estimated within trials, and pooled in the same way."
            )
        return [*sentences, "Arms were ranked by P-scores, and by simulation from the estimates."]

    def assumptions(self) -> list[str]:
        lines = [
            "Trials of different arms are alike in whatever changes the effects, so that anyone "
            "could have been randomised to any arm.",
            "An arm is the same treatment in every trial.",
        ]
        spread = ["Every comparison varies equally between trials."] * self.random
        return [*super().assumptions(), *lines, *spread]

    def settings(self) -> dict[str | None, Setting]:
        """In place of sites, each arm against the reference."""
        result, named = self.result, self.words.arm
        settings: dict[str | None, Setting] = {}
        for arm in self.main:
            if line := result.effects.get(versus(arm, result.reference)):
                surface = Surface.of_line(line, line.terms, result.profile_rows)
                pair = named(arm), named(result.reference)
                settings[versus(*pair)] = Setting([surface], line.df, self.random, arms=pair)
        return settings
