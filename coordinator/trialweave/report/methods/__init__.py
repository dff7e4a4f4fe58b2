"""Each method's own wording. A method that is not named here gets the general account."""

from trialweave.analyses.results import AnalysisResult
from trialweave.report.account import Account
from trialweave.report.methods.cate import CateAccount
from trialweave.report.methods.fusion import FusionAccount
from trialweave.report.methods.regression import RegressionAccount
from trialweave.report.methods.transport import TransportAccount
from trialweave_protocol.plan import Plan

_ACCOUNTS: dict[str, type[Account]] = {
    "two-stage": RegressionAccount,
    "one-stage": RegressionAccount,
    "aggregate": RegressionAccount,
    "cate": CateAccount,
    "transport": TransportAccount,
    "fusion": FusionAccount,
}


def account_of(name: str, result: AnalysisResult, plan: Plan) -> Account:
    return _ACCOUNTS.get(result.method, Account)(name, result, plan)
