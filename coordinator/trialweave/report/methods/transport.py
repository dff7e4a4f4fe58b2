"""Transport: the effect in the target, and how unlike the trials the target is."""

from typing import TYPE_CHECKING

from trialweave.report.account import Account
from trialweave.report.axes import Axis
from trialweave.report.formats import counted, decimals_for, number, percent
from trialweave.report.measures import Measure
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.transport.result import Result

_LABELS = {
    "unadjusted": "Unadjusted, in the trials",
    "imputation": "Imputation (outcome models)",
}


class TransportAccount(Account):
    result: "Result"
    template = "methods/transport.html"
    notable_difference = 0.1  # in standard deviations, by convention

    @property
    def headline(self) -> str | None:
        return "doubly_robust" if "doubly_robust" in self.result.estimates else super().headline

    @property
    def setting(self) -> str:
        return f"Carried over to {self.result.target}"

    def label(self, key: str) -> str:
        return _LABELS.get(key) or super().label(key)

    def findings(self) -> list[str]:
        result = self.result
        return [
            *super().findings(),
            f"Weighted to match that target, the trials' {counted(result.n, 'person', 'people')} "
            f"count as {result.effective_size:,}.",
        ]

    def arms_table(self) -> Table:
        risks = self.result.measure == "risk-difference"
        rows = []
        for key, estimate in self.result.estimates.items():
            decimals = self.measure.precision(estimate)
            show = percent if risks else number
            arms = [show(mean, decimals) for mean in (estimate.treated, estimate.control)]
            rows.append([self.label(key), *arms])
        return Table.of(["Risk" if risks else "Mean", "Treated", "Control"], rows)

    def baseline_value(self, term: str, value: float) -> str:
        is_share = term in self.terms and self.terms[term].level is not None
        return percent(value, 1) if is_share else number(value, decimals_for(abs(value) / 10))

    def baseline_axis(self) -> Axis:
        gaps = [abs(row.standardised_difference) for row in self.result.baseline.values()]
        widest = max([2 * self.notable_difference, *gaps])
        return Axis.covering([-widest, widest], Measure("standardised difference"))

    def effective_sizes_table(self) -> Table:
        return Table.of(
            ["Trial", "Analysed", "Effective size", "Share kept"],
            [
                [name, f"{t.n:,}", f"{t.effective_size:,}", percent(t.effective_size / t.n)]
                for name, t in self.result.trials.items()
            ],
        )
