"""Effects for individuals: whether they vary, and whom each trial borrowed from."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trialweave.analyses.results import Estimate
from trialweave.report.calculator import Setting
from trialweave.report.formats import listed, p_clause
from trialweave.report.methods import cate_aggregations, cate_parts
from trialweave.report.parts import Part
from trialweave.report.report_section import LEVEL, Interaction, evidence

if TYPE_CHECKING:
    pass

_MAIN_SHARE = 0.2  # of the modelled variation
_MOST_NAMED = 12  # covariates
_HIERARCHY = (
    "We fitted a hierarchical model to the trials' summed statistics: one sparse Bayesian effect "
    "surface for all trials, and for each trial a deviation shrunk towards zero. Its "
    "likelihood allowed for the noise that protects participants."
)


class CateSection(cate_parts.CateFacts):
    @property
    def method(self) -> str:
        result = self.result
        ran = {"rows": f"{result.learner} on pooled rows", "sums": "basis learner on pooled sums"}
        details = [result.aggregation, ran[result.pooled] if result.pooled else result.learner]
        return f"{result.method} ({', '.join(filter(None, details))})"

    @property
    def setting(self) -> str:
        return "On average"

    def weights(self, key: str) -> dict[str, float]:
        # The overall effect is an average over people, not a weighting by precision.
        shares = {name: trial.n / self.result.n for name, trial in self.result.trials.items()}
        return super().weights(key) or (shares if key == "overall" else {})

    def variation(self) -> list[str]:
        p = self.result.heterogeneity.p if self.result.heterogeneity else None
        if p is None:
            return ["This analysis does not test whether the effect varies between people."]
        sentence = f"There is {evidence(p)} that the effect varies between people ({p_clause(p)})"
        found = self.result.diagnostics
        if p >= LEVEL or found is None:
            return [f"{sentence}."]
        if main := [name for name, share in found.importance.items() if share >= _MAIN_SHARE]:
            sentence += f", mostly with {listed(main)}"
        if not (groups := found.by_predicted_effect):
            return [f"{sentence}."]
        held = "bear this out" if groups.difference.lower > 0 else "do not confirm the ranking"
        low, high = (self.measure.point(groups.groups[end].effect) for end in (0, -1))
        return [
            f"{sentence}.",
            f"Held-out people {held}: from the lowest predicted quarter to the highest, the effect "
            f"went from {low} to {self.measure.with_unit(high)}.",
        ]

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
        given = listed(names) if 0 < len(names) <= _MOST_NAMED else f"{len(names)} covariates"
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
        own: dict[str | None, Setting] = {n: Setting([m]) for n, m in result.models.items()}
        return own and own | {None: Setting(result.new_setting, result.new_setting_df, True)}
