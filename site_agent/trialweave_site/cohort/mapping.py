"""From a site's own files to a table under the plans' names and codes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Integers
from trialweave_site.cohort.durations import days_between
from trialweave_site.cohort.joins import pairs
from trialweave_site.settings import SETTINGS, Data, Settings, Source, Variable
from trialweave_tables import Table, read_table
from trialweave_tables.cells import fold, fold_name, number_of
from trialweave_tables.coding import selected
from trialweave_tables.layout import names_an_id
from trialweave_tables.table import View


class Mapped(NamedTuple):
    table: Table
    trials: dict[str, Integers]


def read_mapped(folder: Path, settings: Settings) -> tuple[Mapped, Mapped | None]:
    """The site's people, and those of its first file who have no row in the joined one."""
    data, variables = settings.data, settings.variables
    first = _read(folder, data, settings)
    if not (data.id and data.join):
        if data.id:
            _require_one_row_each(first, data.id, data.trial)
        return _mapped(first, data, variables), None

    second = _read(folder, data.join, settings)
    own, others = pairs(first, second, on=data.id)
    left, right = first.take(own), second.take(others)
    for name, variable in variables.items():
        if variable.joined is None:
            _require_agreement(left, right, name, variable.column or name, data.id)
    people = _mapped(left.beside(right), data, variables, right)
    rest = first.take(np.setdiff1d(np.arange(len(first)), own))
    if not len(rest) or (data.trial and not rest.has(data.trial)):
        return people, None
    known = {
        name: variable
        for name, variable in variables.items()
        if not (variable.joined or variable.since)
        and all(map(rest.has, _columns_of(name, variable)))
    }
    return people, _mapped(rest, data, known)


def undeclared_id(table: Table) -> str | None:
    return next(filter(names_an_id, table.columns), None)


def _columns_of(name: str, variable: Variable) -> list[str]:
    return [variable.column or name, *filter(None, [variable.since]), *variable.asked]


def _read(folder: Path, source: Source, settings: Settings) -> Table:
    data, numbers, undecided = settings.data, list[str](), list[str]()
    spelt = [*filter(None, [data.id, data.trial]), *source.keep]
    for name, variable in settings.variables.items():
        own, *others = _columns_of(name, variable)
        spelt += others
        if variable.since or variable.recode or (variable.asked and not variable.unit):
            spelt.append(own)
        else:
            (numbers if variable.unit else undecided).append(own)
    table = read_table(
        folder / source.file,
        [*spelt, *numbers, *undecided],
        sheet=source.sheet,
        encoding=source.encoding or data.encoding,
        only=True,
        numbers=numbers,
        undecided=set(map(fold_name, undecided)) - set(map(fold_name, spelt)),
    )
    table = table.take(selected(table, source.keep))
    if not len(table):
        raise InputError(f"{table.name}: no row passes `keep`. Check its values in {SETTINGS}.")
    return table


def _mapped(
    table: Table, data: Data, variables: dict[str, Variable], joined: Table | None = None
) -> Mapped:
    views = [
        _variable(table, joined if variable.joined and joined else table, name, variable, data)
        for name, variable in variables.items()
    ]
    if not data.id:
        # No plan can read these, but they show whether people have several rows.
        listed = set(map(fold_name, variables))
        extras = dict.fromkeys([table.columns[0], *filter(names_an_id, table.columns)])
        own = [c for c in extras if fold_name(c) not in listed and table.columns.count(c) == 1]
        views[:0] = map(table.view, own)
    trials = _trials(table, data.trial) if data.trial else {"": np.arange(len(table))}
    return Mapped(Table(table.name, views, len(table)), trials)


def _variable(table: Table, home: Table, name: str, variable: Variable, data: Data) -> View:
    """`home` has the variable's own column, and `table` any others."""
    _, column, rows = home.view(variable.column or name)
    if variable.asked:
        column = column.blank(rows[~selected(home.beside(table), variable.asked)])
    blanks = dict.fromkeys(map(str, variable.missing), "")
    if variable.recode or blanks:
        column = column.recode(variable.recode | blanks)
    view = View(name, column, rows)
    if variable.since:
        start = table.recode(variable.since, blanks).view(variable.since)
        days = days_between(start, view, data.date_format)
        return read_table(pd.DataFrame({name: days}), name=table.name).view(name)
    return view


def _require_agreement(left: Table, right: Table, name: str, column: str, id_column: str) -> None:
    """A score at baseline must not pass for the outcome because both files call it the same."""
    if left.has(column) and right.has(column) and fold_name(column) != fold_name(id_column):
        both = set(zip(left.labels(column), right.labels(column), strict=True))
        if any(theirs and not _alike(ours, theirs) for ours, theirs in both):
            raise InputError(
                f"{left.name}, column {column!r}: the joined rows have it too, with other values. "
                f"In {SETTINGS}, give {name} joined = true for theirs, or joined = false."
            )


def _alike(first: str, second: str) -> bool:
    return fold(first) == fold(second) or number_of(first, ".") == number_of(second, ".")


def _require_one_row_each(table: Table, column: str, trial: str | None) -> None:
    ids = pd.DataFrame({name: table.labels(name) for name in (column, trial) if name})
    repeats = ids[column][ids.duplicated()]
    if len(repeats):
        raise InputError(
            f"{table.name}, column {column!r}: the id {repeats.iloc[0]!r} is a duplicate. Keep one "
            f"row per person, with `keep` under [data] in {SETTINGS} if the file has several."
        )


def _trials(table: Table, column: str) -> dict[str, Integers]:
    labels = table.labels(column)
    if (labels == "").any():
        raise InputError(f"{table.name}, column {column!r}: some rows name no trial. Fill them in.")
    trials = dict(sorted(pd.Series(labels).groupby(labels).indices.items()))
    spellings: dict[str, str] = {}
    for label in trials:
        if (other := spellings.setdefault(fold(label), label)) != label:
            raise InputError(
                f"{table.name}, column {column!r}: {other!r} and {label!r} look like one trial. "
                "Spell them alike, or tell them apart by more than letter case."
            )
    return trials
