"""What may be wrong with a trial's rows, in words that its steward and the analyst both read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from trialweave_protocol.cohorts import CohortDefinition

Check = Literal["scale", "codes", "duplicates", "range", "balance", "missing"]

_REPDIGITS = [88, 99, 777, 888, 999, 7777, 8888, 9999, 99999, 999999, 9999999]
# Each reason for a blank may have a code of its own, as in −1 to −5 or 996 to 999.
_RUNS = [top - step for top in (99, 999, 9999) for step in (1, 2, 3, 4)]
_LARGE = [*_REPDIGITS, *_RUNS]
MISSING_CODES = (*range(-9, 0), -77, 9, *_LARGE, *(-code for code in _LARGE))


class Suspicions(NamedTuple):
    repeated_rows: bool
    repeated_ids: bool
    out_of_range: Sequence[str]
    missing_codes: Mapping[str, int | None]  # by variable; None where noise hides which code
    imbalanced: Sequence[str]
    allocation: bool  # the arms' sizes belie the plan's probability


class Suspicion(NamedTuple):
    check: Check
    variable: str | None
    problem: str
    cure: str


def worded(found: Suspicions, rows: CohortDefinition) -> Iterator[Suspicion]:
    visits = {column: f"{column}, at this or another visit," for column in rows.visits.values()}
    if found.repeated_ids:
        once = "Keep one row per person, and declare `id` in site.toml"
        yield Suspicion("duplicates", None, "Some ids are duplicates", once)
    elif found.repeated_rows:
        cure = "If they are copies, keep one row per person"
        yield Suspicion("duplicates", None, "More rows are duplicates than chance explains", cure)
    for name, code in found.missing_codes.items():
        value = "a value such as 999 or -9" if code is None else f"the value {code}"
        problem = (
            f"{visits.get(name, name)} has {value}, which looks like an undeclared missing code"
        )
        yield Suspicion("range", name, problem, "If it is one, list it under `missing`")
    for name in found.out_of_range:
        cure = "Correct them or their unit, list them under `missing`, or widen `range`"
        problem = f"{visits.get(name, name)} has values outside the plan's range"
        yield Suspicion("range", name, problem, cure)
    for name in found.imbalanced:
        problem = f"The arms have a baseline imbalance in {name} that chance does not explain"
        cure = (
            "Check that it was measured before randomisation, and declare any `cluster` or `strata`"
        )
        yield Suspicion("balance", name, problem, cure)
    if found.allocation and rows.treatment:
        problem = (
            f"The treated share is far from the plan's probability, {rows.treatment.probability}"
        )
        cure = "Check whether the arms' codes are reversed, or remove `probability`"
        yield Suspicion("balance", rows.treatment.column, problem, cure)
