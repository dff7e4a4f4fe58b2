"""Each method's own wording. A method that is not named here gets the general account."""

from trialweave.checks.results import Checks
from trialweave.report.methods.cate import CateSection
from trialweave.report.methods.fusion import FusionSection
from trialweave.report.methods.network import NetworkSection
from trialweave.report.methods.regression import RegressionSection
from trialweave.report.methods.rule import RuleSection
from trialweave.report.methods.subgroups import SubgroupsSection
from trialweave.report.methods.transport import TransportSection
from trialweave.report.report_section import ReportSection
from trialweave.stored_results import StoredResults

_ACCOUNTS: dict[str, type[ReportSection]] = {
    "two-stage": RegressionSection,
    "one-stage": RegressionSection,
    "aggregate": RegressionSection,
    "network": NetworkSection,
    "subgroups": SubgroupsSection,
    "cate": CateSection,
    "rule": RuleSection,
    "transport": TransportSection,
    "fusion": FusionSection,
}


def account_of(name: str, results: StoredResults) -> ReportSection:
    result, checks = results.succeeded[name], results.checks.get(name, Checks())
    return _ACCOUNTS.get(result.method, ReportSection)(name, result, results.plan, checks)
