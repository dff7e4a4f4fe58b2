"""Each method's own wording. A method that is not named here gets the general account."""

from pkgutil import resolve_name

from trialweave.checks.results import Checks
from trialweave.report.report_section import ReportSection
from trialweave.stored_results import StoredResults

# Each is imported only when a plan uses it.
_ACCOUNTS = {
    "two-stage": "regression:RegressionSection",
    "one-stage": "regression:RegressionSection",
    "aggregate": "regression:RegressionSection",
    "network": "network:NetworkSection",
    "subgroups": "subgroups:SubgroupsSection",
    "cate": "cate:CateSection",
    "rule": "rule:RuleSection",
    "transport": "transport:TransportSection",
    "fusion": "fusion:FusionSection",
}


def account_of(name: str, results: StoredResults) -> ReportSection:
    result, checks = results.succeeded[name], results.checks.get(name, Checks())
    own = _ACCOUNTS.get(result.method)
    section: type[ReportSection] = resolve_name(f"{__name__}.{own}") if own else ReportSection
    return section(name, result, results.plan, checks)
