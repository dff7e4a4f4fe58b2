"""From a site's own files to a table under the plans' names and codes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Flags, Integers
from trialweave_site.cohort.durations import days_between
from trialweave_site.cohort.joins import pairs
from trialweave_site.cohort.visits import ByVisit, Schedule, Visits, with_blank_row
from trialweave_site.settings import SETTINGS, Data, Settings, Source, Variable
from trialweave_tables import Table, read_table
from trialweave_tables.cells import fold, fold_name, number_of
from trialweave_tables.coding import selected
from trialweave_tables.layout import names_an_id
from trialweave_tables.table import View


class Mapped(NamedTuple):
    table: Table
    trials: dict[str, Integers]

    def holding(self, name: str) -> Table:
        """The people or, for a variable that changes from visit to visit, the visits."""
        if isinstance(self.table, ByVisit) and fold_name(name) in self.table.changing:
            return self.table.visits.long.take(np.arange(len(self.table.visits.long) - 1))
        return self.table


def read_mapped(folder: Path, settings: Settings) -> tuple[Mapped, Flags | None]:
    """The site's people, and which of them have no row in a joined file."""
    data, variables = settings.data, settings.variables
    first = _read(folder, data, settings)
    if data.visit:
        second = _read(folder, data.join, settings) if data.join else None
        return _by_person(first, second, data, variables), None
    if not (data.id and data.join):
        if data.id:
            _require_one_row_each(first, data.id, data.trial)
        return _mapped(first, data, variables), None

    second = _read(folder, data.join, settings)
    own, others = pairs(first, second, on=data.id)
    match = np.full(len(first), -1)
    match[own] = others
    placed = (match >= 0) | (not data.trial or first.has(data.trial))
    left, right = first.take(placed), with_blank_row(second).take(match[placed])
    for name, variable in variables.items():
        if variable.joined is None:
            _require_agreement(left, right, name, variable.column or name, data.id)
    return _mapped(left.beside(right), data, variables, right), match[placed] < 0


def _by_person(
    first: Table, second: Table | None, data: Data, variables: dict[str, Variable]
) -> Mapped:
    """Of two files, either may be the one with a row per visit. The first lists the people."""
    assert data.id
    assert data.visit
    later = second and second.has(data.visit) and second.codes(data.id).max() + 1 < len(second)
    long = second if second and (later or not first.has(data.visit)) else first
    schedule = Schedule.of(long, data.id, data.trial, data.visit)
    person, rows, left, right = schedule.person, schedule.rows, with_blank_row(first), None
    if second and long is first:
        own, others = pairs(first.take(schedule.first), second, on=data.id)
        match = np.full(len(schedule.first), -1)
        match[own] = others
        right = with_blank_row(second).take(np.append(match[person], -1))
    elif second:
        own, others = pairs(first, second.take(schedule.first), on=data.id)
        listed, visitor = np.full(len(schedule.first), -1), np.full(len(first), -1)
        listed[others], visitor[own] = own, others
        kept, absent = np.flatnonzero(listed[person] >= 0), np.flatnonzero(visitor < 0)
        place = np.full(len(second) + 1, -1)
        place[kept] = np.arange(len(kept))
        rows = {visit: place[np.append(each, -1)[visitor]] for visit, each in rows.items()}
        person = np.append(listed[person[kept]], absent)
        left = left.take(np.append(person, -1))
        right = with_blank_row(second).take(np.r_[kept, np.full(len(absent) + 1, -1)])
    table = left.beside(right) if right else left
    for name, variable in variables.items():
        if right and variable.joined is None:
            _require_agreement(left, right, name, variable.column or name, data.id)
    mapped = _mapped(table, data.model_copy(update={"trial": None}), variables, right).table
    pinned = {name: each.visit for name, each in variables.items() if each.visit is not None}
    people = Visits(mapped, person, rows, data.visit, schedule.codes).by_person(pinned)
    if not data.trial:
        return Mapped(people, {"": np.arange(len(people))})
    return Mapped(people, _trials(table.take(np.unique(person, return_index=True)[1]), data.trial))


def undeclared_id(table: Table) -> str | None:
    return next(filter(names_an_id, table.columns), None)


def _columns_of(name: str, variable: Variable) -> list[str]:
    return [variable.column or name, *filter(None, [variable.since]), *variable.asked]


def _read(folder: Path, source: Source, settings: Settings) -> Table:
    data, numbers, undecided = settings.data, list[str](), list[str]()
    spelt = [*filter(None, [data.id, data.trial, data.visit]), *source.keep]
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
            f"row per person, with `keep` under [data] in {SETTINGS} if the file has several. If "
            "it has a row per visit, name the visits' column there as `visit`."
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
