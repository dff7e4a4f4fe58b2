"""Effects for individuals: whether they vary, and whom each trial borrowed from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from trialweave.analyses.results import Estimate
from trialweave.report.account import LEVEL, Account, evidence
from trialweave.report.axes import Axis
from trialweave.report.formats import listed, p_clause, p_value, percent, significant
from trialweave.report.measures import Measure
from trialweave.report.methods.cate_figures import Panel, Strip
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.cate.findings import Calibration, Curve, Groups, Tree
    from trialweave.analyses.cate.result import Result

_QUARTERS = ("Lowest quarter", "Second", "Third", "Highest quarter")
_MAIN_SHARE = 0.2  # of the modelled variation
_MOST_LENDERS = 3
_LEAST_SHARE = 0.005  # below this a share would print as 0%


class CateAccount(Account):
    result: "Result"
    template = "methods/cate.html"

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
        if span := self.new_setting:
            sentence += f"; in a new one, the average could be {span}"
        return [f"{sentence}."]

    @property
    def new_setting(self) -> str:
        interval = self.result.diagnostics.new_setting if self.result.diagnostics else None
        return self.measure.with_unit(self.measure.span(interval)) if interval else ""

    @property
    def unsupported(self) -> bool:
        """Whether the descriptions of the fitted effect may be of noise alone."""
        p = self.result.heterogeneity.p if self.result.heterogeneity else None
        return p is None or p >= LEVEL

    def quarters(self, groups: "Groups", of_effect: bool) -> Strip:
        """Each is noted with its predicted effect, or else with its controls' mean outcome."""
        decimals = self.measure.precision(groups.groups[0].effect)
        notes = [group.predicted if of_effect else group.control for group in groups.groups]
        if self.measure.factor != 1 and not of_effect:
            texts = [percent(min(max(risk, 0), 1)) for risk in notes]
        else:
            texts = [self.measure.value(note, decimals) for note in notes]
        effects = [group.effect for group in groups.groups]
        return Strip.of(list(zip(_QUARTERS, texts, effects, strict=True)), self.measure)

    def held_out(self, calibration: "Calibration") -> Strip:
        rows = [
            (name, self.measure.value(t.predicted, self.measure.precision(t.observed)), t.observed)
            for name, t in calibration.trials.items()
        ]
        return Strip.of(rows, self.measure)

    def leaves(self, tree: "Tree") -> Strip:
        rows = [(" and ".join(leaf.conditions), "", leaf.effect) for leaf in tree.leaves]
        return Strip.of(rows, self.measure)

    def panels(self, curves: Mapping[str, "Curve"]) -> tuple[Axis, list[Panel]]:
        """They share one axis of effects, so that their slopes can be compared."""
        ends = [end for curve in curves.values() for end in (*curve.lower, *curve.upper)]
        axis = Axis.covering(ends, self.measure)
        return axis, [Panel.of(name, curve, axis) for name, curve in curves.items()]

    def projection_table(self, projection: Mapping[str, Estimate]) -> Table:
        def label(key: str) -> str:
            name, covariate, level = self.terms[key]
            if level:
                return f"{name}: {level} against {covariate.level_names[0]}"
            return f"{name}, per {significant(covariate.scale)} {covariate.unit or ''}".strip()

        return Table.of(
            ["Covariate", f"Change in {self.measure.heading}", "95% CI", "p"],
            [
                [label(key), self.measure.point(each), self.measure.span(each), p_value(each.p)]
                for key, each in projection.items()
            ],
        )

    def slope(self, estimate: Estimate) -> str:
        return Measure("slope").phrase(estimate)

    def mixture_table(self) -> Table:
        shares = sorted((self.result.mixture or {}).items(), key=lambda item: -item[1])
        return Table.of(
            ["Trial", "Share"], [[name, percent(s)] for name, s in shares if s >= _LEAST_SHARE]
        )

    def lenders(self, borrower: str, shares: Mapping[str, float]) -> str:
        """The largest shares but the borrower's own, and then the rest as one."""
        others = sorted(shares.keys() - {borrower}, key=lambda name: (-shares[name], name))
        named = [name for name in others[:_MOST_LENDERS] if shares[name] >= _LEAST_SHARE]
        parts = [f"{name} ({percent(shares[name])})" for name in named]
        if (rest := sum(shares[name] for name in others[len(named) :])) >= _LEAST_SHARE:
            parts.append(f"others ({percent(rest)})")
        return ", ".join(parts) or "none"

    def regions_table(self) -> Table:
        return Table.of(
            ["Trial", "People", "Own share", "Borrowed from"],
            [
                [name, people, percent(shares.get(name, 0)), self.lenders(name, shares)]
                for name, trial in self.result.trials.items()
                if trial.regions and len(trial.regions) > 1
                for people, shares in ((each.people, each.weights) for each in trial.regions)
            ],
        )

    def unusual_table(self) -> Table:
        chances = [(t.unusual, name) for name, t in self.result.trials.items() if t.unusual]
        return Table.of(
            ["Trial", "Probability"],
            [[name, percent(p)] for p, name in sorted(chances, reverse=True) if p >= 0.5],
        )
