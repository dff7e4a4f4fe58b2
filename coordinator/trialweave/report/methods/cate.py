"""Effects for individuals: whether they vary, and whom each trial borrowed from."""

from typing import TYPE_CHECKING

from trialweave.report.account import Account, evidence, extra
from trialweave.report.formats import p_clause

if TYPE_CHECKING:
    from trialweave.analyses.cate.result import Result  # noqa: F401


class CateAccount(Account["Result"]):
    @property
    def method(self) -> str:
        return f"{self.result.method} ({self.result.aggregation})"

    @property
    def setting(self) -> str:
        return "On average"

    def variation(self) -> list[str]:
        p = extra(extra(self.result, "heterogeneity"), "p")
        if p is None:
            return ["This analysis does not test whether the effect varies between people."]
        return [f"There is {evidence(p)} that the effect varies between people ({p_clause(p)})."]
