"""What a site tells of its site.toml."""

from collections.abc import Iterable

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.harmonisation import Harmonisation
from trialweave_site.cohort.dataset import Dataset


def harmonised(dataset: Dataset, read: Iterable[CohortDefinition]) -> dict[str, Harmonisation]:
    """Of the variables that a plan reads and that are not taken as they stand."""
    units: dict[str, set[str | None]] = {}
    for rows in read:
        for name in rows.columns:
            number = rows.numbers.get(name)
            units.setdefault(name, set()).add(number.unit if number else None)
    told = {}
    for name, planned in units.items():
        variable = dataset.variable(name)
        told[name] = Harmonisation(
            renamed=variable.column not in (None, name),
            derived=bool(variable.since or variable.asked),
            recoded=len(variable.recode),
            missing_codes=len(variable.missing),
            multiply=variable.multiply,
            unit=variable.unit if variable.unit in planned else None,
        )
    return {name: each for name, each in told.items() if each != Harmonisation()}
