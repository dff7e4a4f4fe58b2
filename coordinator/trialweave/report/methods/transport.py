"""Transport: the effect in the target, and how unlike the trials the target is."""

from typing import TYPE_CHECKING

from trialweave.report.account import Account

if TYPE_CHECKING:
    from trialweave.analyses.transport.result import Result  # noqa: F401


class TransportAccount(Account["Result"]):
    @property
    def headline(self) -> str | None:
        return "doubly_robust" if "doubly_robust" in self.result.estimates else super().headline

    @property
    def setting(self) -> str:
        return f"Carried to {self.result.target}"
