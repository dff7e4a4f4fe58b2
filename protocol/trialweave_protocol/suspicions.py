"""What a trial notices in its own rows, in the words that its steward and the analyst both read."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Wire

Check = Literal["scale", "codes", "duplicates", "range", "balance"]


class Suspicions(Wire):
    repeated_rows: bool = False
    repeated_ids: bool = False
    out_of_range: tuple[str, ...] = ()
    missing_codes: dict[str, int] = {}  # by variable, from a fixed list
    imbalanced: tuple[str, ...] = ()
    allocation: bool = False  # the arms' sizes belie the plan's probability


class Suspicion(NamedTuple):
    check: Check
    variable: str | None
    problem: str
    cure: str


def worded(found: Suspicions, rows: Rows) -> Iterator[Suspicion]:
    if found.repeated_ids:
        once = "Keep one row per person, and declare `id` in site.toml"
        yield Suspicion("duplicates", None, "Some ids are duplicates", once)
    elif found.repeated_rows:
        cure = "If they are copies, keep one row per person"
        yield Suspicion("duplicates", None, "More rows are duplicates than chance explains", cure)
    for name, code in found.missing_codes.items():
        problem = f"{name} has the value {code}, which looks like an undeclared missing code"
        yield Suspicion("range", name, problem, "If it is one, list it under `missing`")
    for name in found.out_of_range:
        cure = "Correct them or their unit, list them under `missing`, or widen `range`"
        yield Suspicion("range", name, f"{name} has values outside the plan's range", cure)
    for name in found.imbalanced:
        problem = f"The arms have a baseline imbalance in {name} that chance does not explain"
        cure = "Check that it was measured before randomisation, and whether clusters were assigned"
        yield Suspicion("balance", name, problem, cure)
    if found.allocation and rows.treatment:
        problem = (
            f"The treated share is far from the plan's probability, {rows.treatment.probability}"
        )
        cure = "Check whether the arms' codes are reversed, or remove `probability`"
        yield Suspicion("balance", rows.treatment.column, problem, cure)
