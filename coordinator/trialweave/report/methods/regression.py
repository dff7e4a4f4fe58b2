"""Meta-analyses of regressions, whose `treatment:…` terms say how the effect varies."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from trialweave.analyses.results import Estimate, critical_value
from trialweave.report.baseline import spread_of
from trialweave.report.calculator import Setting, Surface
from trialweave.report.figures.curves import Curve, curve_parts
from trialweave.report.figures.funnel import funnel_parts
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.figures.levels import level_parts
from trialweave.report.formats import (
    capitalised,
    counted,
    listed,
    number,
    p_clause,
    p_value,
    percent,
    significant,
)
from trialweave.report.measures import Measure
from trialweave.report.methods import regression_words, visits
from trialweave.report.parts import Part, extra
from trialweave.report.report_section import LEVEL, Interaction, evidence
from trialweave.report.tables import Table
from trialweave.report.trends import Trend, key_part

if TYPE_CHECKING:
    from trialweave.analyses.meta.result import EffectLine

_INTERACTION = "treatment:"
_FEW_INTERACTIONS = 3  # of more, only those with some evidence start open
_MOST_TRENDS = 2  # moderators that the findings describe
_OTHERS = " Other moderators are at their centres or first levels."
_CURVE_POINTS, _CURVE_REACH = 25, 1.5  # the reach is in standard deviations about the mean


class RegressionSection(regression_words.RegressionFacts):
    def is_central(self, key: str) -> bool:
        if not self.is_change(key) or self._of_spline(key):
            return super().is_central(key)
        few = sum(map(self.is_change, self.result.estimates)) <= _FEW_INTERACTIONS
        return few or self.result.estimates[key].p < 2 * LEVEL

    def effects(self, headline: str) -> dict[str, Estimate]:
        """A published table may give several outcomes, none of which is the overall one."""
        if headline == "overall" or self.result.method != "aggregate":
            return super().effects(headline)
        estimates = self.result.estimates
        return {f"For {key}": each for key, each in estimates.items() if not self.is_change(key)}

    def step(self, term: str) -> str:
        name = self._variable(term)
        if term in self.terms or not term.startswith(f"{name}["):
            return super().step(term)
        first = self.options.published.at.get(name, "the first")
        return f"for {name} = {term[len(name) + 1 : -1]} against {first}"

    def is_change(self, key: str) -> bool:
        return key.startswith(_INTERACTION)

    def label(self, key: str) -> str:
        if self._of_spline(key):
            return f"Spline term {key.removeprefix(_INTERACTION)}"
        if self.is_change(key):
            change = f"Ratio of {self.measure.name}s" if self.measure.ratio else "Change in effect"
            return f"{change} {self.step(key.removeprefix(_INTERACTION))}"
        if key.startswith("visit["):
            return f"Effect at visit {key[len('visit[') : -1]}"
        if key != "treatment":
            return super().label(key)
        point = [
            f"{self.words.covariate(name)} = "
            + (self.words.level(name, value) if isinstance(value, str) else significant(value, 4))
            for name, value in (self.result.estimates[key].at or {}).items()
        ]
        return f"Effect at {', '.join(point)}" if point else "Effect of treatment"

    @cached_property
    def _trends(self) -> dict[str, tuple[float, Trend]]:
        """Each moderator within trials, with its test's p-value, the smallest first."""
        found, across = {}, self._between_trials(list(self.options.moderators))
        for name in self.options.moderators:
            test = self.result.tests.get(name) or self.result.estimates.get(_INTERACTION + name)
            if test and name not in across and (curve := self._curve(name)):
                found[name] = test.p, Trend.along(self.words, name, curve)
        return dict(sorted(found.items(), key=lambda each: each[1][0]))

    @property
    def _borne_out(self) -> dict[str, tuple[float, Trend]]:
        # With many moderators one will pass by chance, which is no matter for a headline.
        level = LEVEL / max(len(self.options.moderators), 1)
        return dict([each for each in self._trends.items() if each[1][0] < level][:_MOST_TRENDS])

    def who_gains(self) -> list[str]:
        sentences = []
        for name, (p, trend) in self._borne_out.items():
            sentences += self.tell(trend, f"{evidence(p)} that the effect varies, {p_clause(p)}")
            if len(terms := self._interactions[name]) == 1:
                [(term, estimate)] = terms.items()
                sentences[-1] += f" {capitalised(self._change(term, estimate))}."
        return sentences

    def key_figure(self) -> Part | None:
        if not self._trends:
            return next(iter(visits.over_time(self)), None)
        groups = {
            f"{trend.covariate} ({p_clause(p)} for a difference)": trend.rows()
            for p, trend in list(self._trends.values())[:_MOST_TRENDS]
        }
        caption = "The pooled model's effect at these values, with 95% intervals."
        caption += _OTHERS * (len(self.options.moderators) > 1)
        everyone = {"Everyone": self.result.estimates["overall"]}
        return key_part("The effect in different people", everyone, groups, self.measure, caption)

    @cached_property
    def _interactions(self) -> dict[str, dict[str, Estimate]]:
        by_variable: dict[str, dict[str, Estimate]] = defaultdict(dict)
        for key in filter(self.is_change, self.result.estimates):
            term = key.removeprefix(_INTERACTION)
            by_variable[self._variable(term)][term] = self.result.estimates[key]
        return by_variable

    def variation(self) -> list[str]:
        found = {name: self._varying(name, terms) for name, terms in self._interactions.items()}
        sentences = [s for name, own in found.items() if name not in self._borne_out for s in own]
        if any(found.values()):
            if len(found) > 1:
                sentences.append(
                    f"The p-values do not allow for testing {len(found)} interactions."
                )
            if self._between_trials([name for name, own in found.items() if own]):
                sentences.append(
                    "This draws on differences between trials, so may not hold for people."
                )
        if others := [name for name, own in found.items() if not own]:
            named = listed([*map(self.words.covariate, others)], "or")
            sentences.append(f"There is no evidence that the effect varies with {named}.")
        return sentences

    def _varying(self, name: str, terms: dict[str, Estimate]) -> list[str]:
        """A spline's or a category's several terms are judged together, where they were tested."""
        if len(terms) > 1 and (test := self.result.tests.get(name)):
            grounds = [(test.p, f" (joint test of {len(terms)} terms, {p_clause(test.p)})")]
        else:
            grounds = [
                (each.p, f" ({p_clause(each.p)}): {self._change(term, each)}")
                for term, each in terms.items()
            ]
        return [
            f"There is {evidence(p)} that the effect varies with {self.words.covariate(name)}{how}."
            for p, how in grounds
            if p < 2 * LEVEL
        ]

    def _change(self, term: str, estimate: Estimate) -> str:
        change = "is multiplied by" if self.measure.ratio else "changes by"
        return (
            f"{self.step(term)}, the {self.measure.name} {change} {self.measure.phrase(estimate)}"
        )

    def _between_trials(self, names: list[str]) -> list[str]:
        """Those whose interactions draw on differences between trials, which are not randomised."""
        if self.result.method == "aggregate":
            return [name for name in names if name in self.options.moderators]
        if extra(self.options, "centering") == "none" and self.trial_count > 1:
            return names
        return [name for name in names if name in (extra(self.options, "trial_moderators") or ())]

    def _variable(self, term: str) -> str:
        if term in self.terms:
            return self.terms[term].variable
        if term.rstrip("'") in self._splines:
            return term.rstrip("'")
        # A published table's categories need not be in the plan.
        published = self.options.published.terms if self.options.published else {}
        return next((name for name, own in published.items() if term in own), term)

    @property
    def _splines(self) -> dict[str, tuple[float, ...]]:
        return extra(self.options, "splines") or {}

    def _of_spline(self, key: str) -> bool:
        return self.is_change(key) and key.removeprefix(_INTERACTION).rstrip("'") in self._splines

    def forest_caption(self, key: str) -> str:
        note = " The trials' estimates are the model's predictions, shrunk towards each other."
        trials, counted_ = self.result.trials.values(), not self.is_change(key)
        timed = any(each.exposure_treated is not None for each in trials)
        among = f"in its {self.words.exposure}" if timed else "out of its people"
        events = f" Each arm has its events {among}." * (
            counted_ and any(each.events_treated is not None for each in trials)
        )
        blurred = (
            " A figure marked ≈ has noise of about one person's part, for privacy. The pooled "
            "estimate comes from a total with less noise, so it is not exactly the rows' average."
        ) * any(each.blurred_effect or each.blurred_events for each in trials)
        return super().forest_caption(key) + events + note * self._shrunken + blurred

    @property
    def _shrunken(self) -> bool:
        return extra(self.options, "effects") == "random"

    def parts(self) -> Iterator[Part]:
        if self.result.distribution:
            yield from level_parts(self.result.distribution, self.words, self.measure)
        yield from visits.over_time(self)
        curves = {name: self._curve(name) for name in self.options.moderators}
        caption = "The pooled effect, with pointwise 95% limits."
        caption += _OTHERS * (len(curves) > 1)
        drawn = {name: curve for name, curve in curves.items() if curve}
        title = "The effect along each moderator"
        yield from curve_parts(title, self.worded(drawn), self.measure, caption, most_levels=0)
        yield from self._tests()
        yield from self._across()
        yield from self._leaving_one_out()
        yield from funnel_parts(self.result.funnel, self.measure)

    def _curve(self, name: str) -> Curve | None:
        result = self.result
        if result.method == "aggregate" or result.covariance is None:
            return None
        rows = self.options.rows(self.plan)
        rows = rows.model_copy(update={"covariates": {name: rows.covariates[name]}})
        keys = ["treatment", *(_INTERACTION + term for term in rows.terms)]
        if not set(keys) <= set(result.covariance.keys):
            return None
        centre = result.estimates["treatment"]
        levels, knots = rows.covariates[name].level_names, self._splines.get(name)
        if levels:
            values, origin = np.arange(len(levels), dtype=float), 0.0
        else:
            origin, spread = float((centre.at or {})[name]), spread_of(self.checks, name)
            if knots:
                values = np.linspace(knots[0], knots[-1], _CURVE_POINTS)
            elif spread and spread.sd:
                ends = spread.mean + _CURVE_REACH * spread.sd * np.array([-1, 1])
                if limits := rows.covariates[name].range:
                    ends = ends.clip(limits.min, limits.max)
                values = np.linspace(ends[0], ends[1], _CURVE_POINTS)
            else:
                return None
        steps = rows.expand(values[:, None]) - rows.expand(np.array([[origin]]))
        design = np.column_stack([np.ones(len(values)), steps])
        effect = design @ [result.estimates[key].estimate for key in keys]
        variance = np.einsum("ij,jk,ik->i", design, result.covariance.among(keys), design)
        margin = critical_value(centre.df) * np.sqrt(variance)
        lines = (each.tolist() for each in (effect, effect - margin, effect + margin))
        return Curve(levels or values.tolist(), *lines)

    def _tests(self) -> Iterator[Part]:
        result = self.result
        named = self.words.covariate
        tests = {
            "No variation with " + ("any moderator" if name == "(all)" else named(name)): test
            for name, test in result.tests.items()
        }
        for name in self._splines:
            if test := tests.pop(f"No variation with {name} (curvature)", None):
                tests[f"Any variation with {named(name)} is a straight line"] = test
        if result.heterogeneity:
            tests["No further variation between trials"] = result.heterogeneity
        rows = [
            [
                name,
                number(test.statistic / (test.df if test.denominator_df else 1), 2),
                f"F({test.df}, {significant(test.denominator_df)})"
                if test.denominator_df
                else f"χ²({test.df})",
                p_value(test.p),
            ]
            for name, test in tests.items()
        ]
        caption = "Each test takes a moderator's terms together."
        if fit := result.meta_regression:
            caption += (
                f" The meta-regression of {counted(fit.trials, 'trial')} leaves τ² = "
                f"{significant(fit.tau2)} and I² = {percent(fit.i2)}"
                + ("." if fit.r2 is None else f", and explains {percent(fit.r2)} of τ².")
            )
        # A test of one term repeats that term's own.
        if fit or result.heterogeneity or any(test.df > 1 for test in tests.values()):
            table = Table(["Null hypothesis", "Statistic", "Distribution", "p"], rows)
            yield Part("Joint tests", table, caption)

    def _across(self) -> Iterator[Part]:
        rows, show = [], self.measure.cell
        for term, each in (extra(self.result, "across") or {}).items():
            within, gap = (
                self.result.estimates.get(_INTERACTION + term),
                p_value(each.gap.p) if each.gap else "",
            )
            rows.append([term, show(within) if within else "", show(each.across), gap])
        if rows:
            headings = ["Term", "Within trials (95% CI)", "Across trials (95% CI)", "p of the gap"]
            caption = (
                "Only the interaction within trials is protected by randomisation. A gap between "
                "the two points to bias in comparing whole trials."
            )
            yield Part("Interactions within and across trials", Table.of(headings, rows), caption)

    def _leaving_one_out(self) -> Iterator[Part]:
        for key, whole in self.result.estimates.items():
            if self.is_central(key) and whole.leave_one_out:
                change = self.label(key) if self.is_change(key) else None
                estimates = {f"Without {name}": each for name, each in whole.leave_one_out.items()}
                estimates["All trials"] = whole
                plot = interval_plot(
                    "Trials", estimates, self.measure, main="All trials", change=change
                )
                caption = "The pooled estimate again, to show whether it rests on any one trial."
                yield Part(f"{self.label(key)}: each trial left out", plot, caption, closed=True)

    def methods(self) -> list[str]:
        return regression_words.methods(self)

    def assumptions(self) -> list[str]:
        return super().assumptions() + regression_words.assumptions(self)

    def interaction(self, term: str) -> Interaction | None:
        key, result = _INTERACTION + term, self.result
        if term in self._splines:
            return Interaction(result.tests[term].p) if term in result.tests else None
        if key not in result.estimates:
            return None
        own = [t.estimates[key].estimate for t in result.trials.values() if key in t.estimates]
        pooled = result.estimates[key]
        return Interaction(pooled.p, pooled, () if self._shrunken else own)

    def interaction_facts(self) -> list[str]:
        names = list(self.options.modifier_terms(self.plan))
        across = self._between_trials(names)
        return [
            f"The comparison by {self.words.covariates(across)} is partly or wholly between trials."
            if across
            else "Each comparison is within trials.",
            f"Trials are combined with {'random effects' if self.random else 'a common effect'}."
            if self.trial_count > 1
            else "There is one trial.",
            "No number was cut into groups by the analysis.",
        ]

    def settings(self) -> dict[str | None, Setting]:
        models = self.result.effect_models
        if models is None:
            return {}

        def setting(line: "EffectLine", predictive: bool = False) -> Setting:
            return Setting([Surface.of_line(line, models.terms, models.rows)], line.df, predictive)

        lines = models.trials | {
            site: models.trials[pool]
            for site, pool in models.pooled.items()
            if pool in models.trials
        }
        own: dict[str | None, Setting] = {name: setting(lines[name]) for name in sorted(lines)}
        return own | {None: setting(models.new_setting, self.random)}

    @property
    def profile_measure(self) -> Measure:
        models = self.result.effect_models
        return Measure.of(models.measure, self.outcome) if models else self.measure
