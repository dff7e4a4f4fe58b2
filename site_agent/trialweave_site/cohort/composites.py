"""An outcome that is the first of several events, as ordinary columns of a table."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.variables import Component, Outcome
from trialweave_protocol.wire import Floats
from trialweave_site.checks.values import missing_code
from trialweave_tables import Table, read_table
from trialweave_tables.cells import number_of
from trialweave_tables.coding import classify, converted, measured


def composed(table: Table, outcome: Outcome, factors: Mapping[str, float]) -> Table:
    """A table of the outcome's `column` and `status`, with 1 for an event and 0 for none.

    A competing event that came first is 2.
    `factors` convert the components' columns to the plan's units.
    """
    events = np.array([_events(table, each, factors) for each in outcome.any_of])
    if outcome.status:
        times = np.array([_times(table, each, factors) for each in outcome.any_of])
        # A time is often left blank where the event did not happen, and another's follow-up holds.
        times[(events == 0) & np.isnan(times)] = np.inf
        time = np.where(np.isnan(events), np.nan, times).min(axis=0, initial=np.inf)
        # Once one component's follow-up ends, a later event of another may not be the first.
        happened = ((events == 1) & (times == time)).any(axis=0)
        competed = ((events == 2) & (times == time)).any(axis=0)
        known, status = np.isfinite(time), np.where(happened, 1.0, 2.0 * competed)
        columns = {outcome.column: np.where(known, time, np.nan), outcome.status: status}
    else:
        columns = {outcome.column: np.where((events == 1).any(axis=0), 1, events.sum(axis=0))}
    if not len(table):
        return Table(
            table.name, [table.view(outcome.columns[0])._replace(name=c) for c in columns], 0
        )
    return read_table(pd.DataFrame(columns), name=table.name)


def _events(table: Table, component: Component, factors: Mapping[str, float]) -> Floats:
    column = component.status or component.column
    keys = "`event`, `no_event`" + ", `competing`" * bool(component.status)
    cure = f"List it under {keys} or `missing` in the plan's `any_of`."
    own = converted(table, column, factors[column], component.missing)
    return status_of(own, column, component, cure)


def status_of(table: Table, column: str, coding: Component | Outcome, cure: str) -> Floats:
    """1 for an event, 0 for none, 2 for a competing event, and NaN where it is missing."""
    selections = [coding.event or (), coding.competing, coding.no_event or ()]
    classes = classify(table, column, selections, coding.missing, cure)
    return np.where(classes < 0, np.nan, np.array([1, 2, 0])[classes.clip(0)])


def _times(table: Table, component: Component, factors: Mapping[str, float]) -> Floats:
    # 9 may be the status's missing code, and 9 days a time.
    impossible = [code for code in component.missing if not number_of(code, ".") >= 0]
    times = measured(table, component.column, impossible)
    apart, count = missing_code(times, 1)
    if count and apart in (number_of(code, ".") for code in component.missing):
        times[times == apart] = np.nan
    if (times < 0).any():
        raise InputError(
            f"{table.name}, column {component.column!r}: a time is negative. Correct it, or list "
            "it under `missing` in the plan's `any_of`."
        )
    return times * factors[component.column]
