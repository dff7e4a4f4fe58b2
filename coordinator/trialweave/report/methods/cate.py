"""Effects for individuals: whether they vary, and whom each trial borrowed from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from trialweave.analyses.results import Estimate
from trialweave.report.account import LEVEL, Account, evidence
from trialweave.report.formats import number, p_clause, percent
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.cate.result import Result

_MOST_LENDERS = 3
_LEAST_SHARE = 0.005  # below this a share would print as 0%


class CateAccount(Account):
    result: "Result"
    template = "methods/cate.html"

    @property
    def method(self) -> str:
        return f"{self.result.method} ({self.result.aggregation})"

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
        return [f"There is {evidence(p)} that the effect varies between people ({p_clause(p)})."]

    def spread(self, estimate: Estimate) -> list[str]:
        p = self.result.heterogeneity.between_trials_p if self.result.heterogeneity else None
        if p is None or p >= LEVEL:
            return []
        return [f"The trials differ by more than the covariates explain ({p_clause(p)})."]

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

    def covariates_table(self) -> Table:
        uses = self.result.heterogeneity.terms_per_covariate if self.result.heterogeneity else {}
        ordered = sorted(uses.items(), key=lambda item: -item[1])
        return Table.of(
            ["Covariate", "Expected terms"], [[name, number(count, 2)] for name, count in ordered]
        )

    def unusual_table(self) -> Table:
        chances = [(t.unusual, name) for name, t in self.result.trials.items() if t.unusual]
        return Table.of(
            ["Trial", "Probability"],
            [[name, percent(p)] for p, name in sorted(chances, reverse=True) if p >= 0.5],
        )
