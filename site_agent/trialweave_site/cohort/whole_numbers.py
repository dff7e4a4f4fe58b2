"""Reading an ordinal outcome's levels, and counts with their time at risk."""

import numpy as np

from trialweave_protocol.errors import InputError
from trialweave_protocol.outcomes.count import MOST_EVENTS
from trialweave_protocol.variables import Outcome
from trialweave_protocol.wire import Floats
from trialweave_tables import Table
from trialweave_tables.cells import number_of
from trialweave_tables.coding import converted, measured

_OR_MISSING = "Correct it, or list it under the outcome's `missing` in the plan."


def whole_numbers(table: Table, outcome: Outcome, factor: float) -> Floats:
    """Each person's count, or their level's place. NaN where it is missing."""
    column = outcome.column
    table = converted(table, column, factor, outcome.missing)
    if outcome.levels:
        cure = "List it under `levels` or `missing` in the plan's outcome."
        places = table.classify(column, outcome.levels, outcome.missing, unlisted=cure)
        return np.where(places < 0, np.nan, places)
    counts = measured(table, column, outcome.missing)
    faults = {
        "is negative": counts < 0,
        "is not a whole number": np.abs(counts - counts.round()) > 1e-9,
        f"is over {MOST_EVENTS:,}": counts > MOST_EVENTS,
    }
    for fault, found in faults.items():
        if found.any():
            raise InputError(f"{table.name}, column {column!r}: a count {fault}. {_OR_MISSING}")
    return np.clip(counts.round(), *(outcome.clip or (0, None))) + 0.0


def time_at_risk(table: Table, outcome: Outcome, factor: float) -> Floats:
    """In units of the outcome's `per`. NaN where it is missing."""
    assert outcome.exposure
    # 99 may be the count's missing code, and 99 days a time.
    impossible = [code for code in outcome.missing if not number_of(code, ".") > 0]
    times = measured(table, outcome.exposure, impossible) * factor
    if (times <= 0).any():
        raise InputError(
            f"{table.name}, column {outcome.exposure!r}: a time at risk is zero or negative. "
            "Correct it, or leave it blank for a person who was never followed."
        )
    return times / (outcome.per or 1)
