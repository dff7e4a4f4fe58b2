"""The integrity checks as a steward reads them, with nothing passed over."""

from trialweave_protocol.suspicions import worded
from trialweave_site.checks.columns import item_columns, known
from trialweave_site.checks.suspicions import suspicions
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.dataset import Dataset


def own_findings(cohort: Cohort, dataset: Dataset) -> list[str]:
    if not len(cohort):
        return []
    columns = item_columns(cohort)
    found = suspicions(cohort, columns, dataset, fewest=1)
    notes = [f"Warning: {each.problem}. {each.cure}." for each in worded(found, cohort.rows)]
    numbers = {item.variable: known(columns[item]) for item in columns if item.level is None}
    scales = [f"{name} {v.mean():.4g} ({v.std():.3g})" for name, v in numbers.items() if len(v)]
    return notes + [f"Check the units, by mean (SD): {', '.join(scales)}."] * bool(scales)
