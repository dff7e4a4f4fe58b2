"""The integrity checks as a steward reads them, with nothing passed over."""

from trialweave_protocol.suspicions import worded
from trialweave_site.checks.columns import item_columns
from trialweave_site.checks.suspicions import suspicions
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.dataset import Dataset


def own_findings(cohort: Cohort, dataset: Dataset) -> list[str]:
    if not len(cohort):
        return []
    found = suspicions(cohort, item_columns(cohort), dataset, fewest=1)
    return [f"Warning: {each.problem}. {each.cure}." for each in worded(found, cohort.rows)]
