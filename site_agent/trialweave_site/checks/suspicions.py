"""All that a trial finds in its own rows."""

from collections.abc import Mapping

from trialweave_protocol.operations.characterise import Item
from trialweave_protocol.suspicions import Suspicions
from trialweave_protocol.wire import Floats
from trialweave_site.checks.repeats import repeated_ids, repeated_rows
from trialweave_site.checks.values import imbalanced, misallocated, missing_code, out_of_range
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.dataset import Dataset


def suspicions(
    cohort: Cohort, columns: Mapping[Item, Floats], dataset: Dataset, fewest: int
) -> Suspicions:
    """What concerns under `fewest` people is passed over: it would tell that they exist."""
    numbers = {item.variable: values for item, values in columns.items() if item.level is None}
    variables = cohort.rows.numbers
    codes = {
        name: missing_code(values, dataset.variable(name).multiply)
        for name, values in numbers.items()
    }
    return Suspicions(
        repeated_rows=repeated_rows(cohort, dataset) >= fewest,
        repeated_ids=repeated_ids(cohort, dataset) >= fewest,
        out_of_range=tuple(
            name
            for name, values in numbers.items()
            if out_of_range(values, variables[name].range) >= fewest
        ),
        missing_codes={name: code for name, (code, count) in codes.items() if count >= fewest},
        imbalanced=tuple(imbalanced(cohort, dict(columns))),
        allocation=misallocated(cohort),
    )
