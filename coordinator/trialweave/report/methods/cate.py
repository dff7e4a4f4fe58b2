"""Effects for individuals: whether they vary, and whom each trial borrowed from."""

from collections.abc import Iterator
from functools import cached_property

from trialweave.analyses.results import Estimate
from trialweave.report.calculator import Setting
from trialweave.report.formats import p_clause
from trialweave.report.methods import cate_aggregations, cate_parts
from trialweave.report.parts import Part
from trialweave.report.report_section import LEVEL, Interaction, evidence
from trialweave.report.trends import Trend, key_part
from trialweave.report.words import is_clear

_MAIN_SHARE = 0.2  # of the modelled variation
_SURELY_USED = 0.9  # terms of the fit that a covariate is expected to be in
_ONE_MODEL = ("complete-pooling", "minimax-regret")
_MOST_TRENDS = 2
_MOST_NAMED = 12  # covariates
_HIERARCHY = (
    "We fitted a hierarchical model to the trials' summed statistics: one sparse Bayesian "
    "model of the effect for all trials, and each trial's departure from it, shrunk towards zero."
    " Its likelihood allowed for the noise that protects participants."
)


class CateSection(cate_parts.CateFacts):
    @property
    def method(self) -> str:
        result = self.result
        ran = {
            "rows": f"{result.learner} on pooled rows",
            "sums": "hierarchical learner on pooled sums",
        }
        details = [result.aggregation, ran[result.pooled] if result.pooled else result.learner]
        return f"effects for individuals (CATE: {', '.join(filter(None, details))})"

    @property
    def setting(self) -> str:
        return "On average"

    def weights(self, key: str) -> dict[str, float]:
        # The overall effect is an average over people, not a weighting by precision.
        shares = {name: trial.n / self.result.n for name, trial in self.result.trials.items()}
        return super().weights(key) or (shares if key == "overall" else {})

    @property
    def _p(self) -> float | None:
        return self.result.heterogeneity.p if self.result.heterogeneity else None

    @cached_property
    def _trends(self) -> list[Trend]:
        """The covariates that the fit leans on, where there is evidence for each by itself."""
        found, tested = self.result.diagnostics, self.result.heterogeneity
        if not (found and tested) or self.caution:
            return []
        trends = []
        for name, curve in found.curves.items():
            trend = Trend.along(self.words, name, curve)
            slopes = [e for t, e in found.projection.items() if self._variable(t) == name]
            borne_out = (
                trend.apart
                or tested.terms_per_covariate.get(name, 0) >= _SURELY_USED
                or any(e.p < LEVEL / len(slopes) and e.estimate * trend.slope >= 0 for e in slopes)
            )
            if found.importance[name] >= _MAIN_SHARE and len(trend.points) > 1 and borne_out:
                trends.append(trend)
        return trends[:_MOST_TRENDS]

    def _variable(self, term: str) -> str:
        return self.terms[term].variable if term in self.terms else term

    @cached_property
    def _quarters(self) -> dict[str, Estimate]:
        """The effects seen in the first and last quarters of a ranking made without them."""
        if self.caution or not self.ranked:
            return {}
        lowest, *_, highest = (each.effect for each in self.ranked.groups)
        if not self.words.gain:
            return {"the highest effect": highest, "the lowest effect": lowest}
        most, least = (highest, lowest)[:: self.words.gain]
        return {"most gain": most, "least gain": least}

    def who_gains(self) -> list[str]:
        if self._p is None or self.caution:
            return []
        grounds = f"{evidence(self._p)} that the effect varies between people, {p_clause(self._p)}"
        sentences = [
            sentence
            for place, trend in enumerate(self._trends)
            for sentence in self.tell(
                trend, "a smaller part of the variation" if place else grounds
            )
        ] or [
            f"There is {evidence(self._p)} that the effect varies between people "
            f"({p_clause(self._p)}), but this analysis does not show clearly with what."
        ]
        return sentences + self._checked()

    def _checked(self) -> list[str]:
        if not (self._quarters and (groups := self.ranked)):
            return []
        check = "A check on outcomes that did not shape the prediction"
        if not (is_clear(groups.difference) and groups.difference.estimate > 0):
            return [f"{check} does not confirm these differences."]
        ends = (
            self.briefly(effect, f"In the quarter with {name} predicted")
            for name, effect in self._quarters.items()
        )
        return [f"{check} bears this out. {' '.join(ends)}"]

    def variation(self) -> list[str]:
        if (p := self._p) is None:
            return ["This analysis does not test whether the effect varies between people."]
        if p < LEVEL:
            return []
        sentence = f"There is {evidence(p)} that the effect varies between people ({p_clause(p)})"
        if p < 2 * LEVEL:
            return [f"{sentence}, which is too little to say who gains more."]
        return [f"{sentence}, so the average is the best guide for everyone."]

    def key_figure(self) -> Part | None:
        everyone = {"Everyone": self.result.estimates["overall"]}
        groups = {f"{each.covariate}, as fitted": each.rows() for each in self._trends}
        caption = "Fitted effects are for the average trial. " * bool(groups)
        if self.ranked:
            ranked = [each.effect for each in self.ranked.groups]
            gain = self.words.gain
            names = ["most", "second", "third", "least"] if gain else ["highest", "second"]
            names += ["third", "lowest"] * (not gain)
            heading = f"quarters by predicted {'gain' if gain else 'effect'}, as observed"
            groups[heading] = dict(zip(names, ranked[:: -(gain or 1)], strict=True))
            caption += "The quarters are judged on outcomes that did not shape them. "
        if not groups:
            return None
        caption += "Lines are 95% intervals."
        caption += " The quarters differ no more than chance allows." * self._quarters_alike
        return key_part("The effect in different people", everyone, groups, self.measure, caption)

    @property
    def _quarters_alike(self) -> bool:
        return bool(self.ranked and self.caution and not is_clear(self.ranked.difference))

    def spread(self, estimate: Estimate) -> list[str]:
        p = self.result.heterogeneity.between_trials_p if self.result.heterogeneity else None
        if p is None or p >= LEVEL:
            return []
        sentence = f"The trials differ by more than chance would suggest ({p_clause(p)})"
        if span := self._new_setting:
            sentence += f"; in a new one, the average could be {span}"
        return [f"{sentence}."]

    @property
    def _new_setting(self) -> str:
        interval = self.result.diagnostics.new_setting if self.result.diagnostics else None
        return self.measure.with_unit(self.measure.span(interval)) if interval else ""

    def forest_caption(self, key: str) -> str:
        caption = f"{super().forest_caption(key)} Trials count by their sizes."
        if span := self._new_setting:
            caption += f" In a new setting the average could be {span} (95% prediction interval)."
        return caption

    def parts(self) -> Iterator[Part]:
        if found := self.result.diagnostics:
            yield from cate_parts.description(self, found)
            yield from cate_parts.validation(self, found)
        yield from cate_parts.borrowing(self.result)

    def methods(self) -> list[str]:
        result, names = self.result, list(self.options.rows(self.plan).covariates)
        given = (
            self.words.covariates(names)
            if 0 < len(names) <= _MOST_NAMED
            else f"{len(names)} covariates"
        )
        sentences = [
            f"We estimated conditional average treatment effects, as {self.measure.name}s, given "
            f"{given}. People with missing covariates were kept.",
            *self._fitting(),
        ]
        if self.options.cluster:
            sentences.append(f"Variances allowed for randomisation by {self.options.cluster}.")
        if result.heterogeneity and result.heterogeneity.p is not None:
            sentences.append(
                "Variation between people was tested by a score test on terms fixed before any "
                "outcome was read."
            )
        if self.cross_validated:
            sentences.append(
                "Calibration was assessed by threefold cross-validation, with the folds drawn from "
                "the summed statistics by Gaussian data thinning."
            )
        if (found := result.diagnostics) and found.by_predicted_effect:
            sentences.append(
                "Predictions were checked against the observed effects in quarters of each trial, "
                f"ranked by {cate_parts.RANKINGS[found.ranked_by]}."
            )
        return sentences

    def _fitting(self) -> list[str]:
        result = self.result
        by_sums = result.aggregation == "hierarchical" or result.pooled == "sums"
        return [_HIERARCHY] * by_sums + cate_aggregations.fitting(result)

    def assumptions(self) -> list[str]:
        return [
            *super().assumptions(),
            "A profile is like some of the trials' people, or its effect is an extrapolation.",
            "A new setting differs from these trials no more than they differ from each other.",
            "Intervals hold their 95% on average over profiles, not at each one.",
        ]

    def interaction(self, term: str) -> Interaction | None:
        found = self.result.diagnostics
        slope = found.projection.get(term) if found else None
        return Interaction(slope.p, slope) if slope else None

    def interaction_facts(self) -> list[str]:
        return [
            "The observed directions and p-values are the best linear projection's, which compares "
            "within trials, has no random effects and cuts no number into groups."
        ]

    def settings(self) -> dict[str | None, Setting]:
        result = self.result
        if not result.models:
            return {}
        # Some aggregations give every trial one model, with the errors of a new setting.
        alike = len(result.models) > 1 and result.aggregation in _ONE_MODEL
        note = "This aggregation gives every site the same estimate." * alike
        own: dict[str | None, Setting] = {
            name: Setting([model], predictive=alike, note=note)
            for name, model in result.models.items()
            if result.has_own_model(name)
        }
        return own | {None: Setting(result.new_setting, result.new_setting_df, True)}
