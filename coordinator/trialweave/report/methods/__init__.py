"""Each method's own wording. A method that is not named here gets the general account."""

from typing import TYPE_CHECKING

from trialweave.checks.results import Checks
from trialweave.report.account import Account
from trialweave.report.methods.cate import CateAccount
from trialweave.report.methods.fusion import FusionAccount
from trialweave.report.methods.network import NetworkAccount
from trialweave.report.methods.regression import RegressionAccount
from trialweave.report.methods.transport import TransportAccount

if TYPE_CHECKING:
    from trialweave.results import Results

_ACCOUNTS: dict[str, type[Account]] = {
    "two-stage": RegressionAccount,
    "one-stage": RegressionAccount,
    "aggregate": RegressionAccount,
    "network": NetworkAccount,
    "cate": CateAccount,
    "transport": TransportAccount,
    "fusion": FusionAccount,
}


def account_of(name: str, results: "Results") -> Account:
    result, checks = results.succeeded[name], results.checks.get(name, Checks())
    return _ACCOUNTS.get(result.method, Account)(name, result, results.plan, checks)
