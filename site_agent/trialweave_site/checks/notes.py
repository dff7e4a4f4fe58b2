"""The integrity checks as a steward reads them. They stay at the site, so they are exact."""

from trialweave_protocol.suspicions import Suspicions, worded
from trialweave_site.checks.columns import known, number_columns, suspect_columns
from trialweave_site.checks.values import imbalanced, misallocated, missing_code, out_of_range
from trialweave_site.cohort.cohort import Cohort


def own_findings(cohort: Cohort) -> list[str]:
    if not len(cohort):
        return []
    numbers, variables = suspect_columns(cohort), cohort.rows.numbers
    codes = {name: missing_code(v, cohort.factors.get(name, 1)) for name, v in numbers.items()}
    found = Suspicions(
        repeated_rows=cohort.repeats[0] > 0,
        repeated_ids=cohort.repeats[1] > 0,
        out_of_range=[
            name for name, v in numbers.items() if out_of_range(v, variables[name].range)
        ],
        missing_codes={name: code for name, (code, count) in codes.items() if count},
        imbalanced=imbalanced(cohort.randomised()),
        allocation=misallocated(cohort.randomised()),
    )
    notes = [f"Warning: {each.problem}. {each.cure}." for each in worded(found, cohort.rows)]
    measured = {name: known(values) for name, values in number_columns(cohort).items()}
    scales = [f"{name} {v.mean():.4g} ({v.std():.3g})" for name, v in measured.items() if len(v)]
    return notes + [f"Check the units, by mean (SD): {', '.join(scales)}."] * bool(scales)
