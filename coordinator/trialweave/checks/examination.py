"""An analysis's integrity checks and baseline table."""

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import AnalysisResult, Failed
from trialweave.analyses.steps import Steps
from trialweave.checks.results import Checks
from trialweave_protocol.plan import Plan


def examine(name: str, plan: Plan, federation: Federation) -> Steps[Checks]:
    yield from ()  # OLD: a placeholder
    return Checks()


def fatal_error(checks: Checks) -> str:
    return " ".join(finding.message for finding in checks.findings if finding.fatal)


def with_findings(outcome: AnalysisResult | Failed, checks: Checks) -> AnalysisResult | Failed:
    """They come first, since they may explain everything else."""
    warnings = [finding.message for finding in checks.findings if not finding.fatal]
    return outcome.model_copy(update={"warnings": warnings + outcome.warnings})
