"""A file with a row for each visit, as a table with a row for each person.

A variable that is the same on all of a person's rows keeps its name. At one visit, any variable
goes by its name and then the visit's, as in CHANGE_4.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Flags, Integers
from trialweave_site.settings import SETTINGS
from trialweave_tables.cells import Value, fold_name, number_of, text_of
from trialweave_tables.column import Column
from trialweave_tables.table import Table, View

MOST_VISITS_IN_A_FILE = 200


def with_blank_row(table: Table) -> Table:
    """At the end, where it stands for every visit that was missed."""
    rows = {id(view.rows): view for view in table.views}
    ends = {key: np.append(view.rows, len(view.column.cells)) for key, view in rows.items()}
    views = [View(name, _longer(column), ends[id(own)]) for name, column, own in table.views]
    return Table(table.name, views, len(table) + 1, table.titles)


def _longer(column: Column) -> Column:
    cells = column.cells.reset_index(drop=True)
    # Ids past 2**53 would not survive becoming floats.
    cells = cells.astype(object) if cells.dtype.kind in "iu" else cells
    return replace(
        column,
        cells=cells.reindex(range(len(cells) + 1)),
        origin=replace(column.origin, positions=np.append(column.origin.positions, 0)),
    )


def _values(view: View) -> Integers:
    """From 0, equal for equal values however they are spelt, and -1 where there is none."""
    codes, cells = view.distinct()
    keys = [view.column.key(cell) if view.column.text(cell) else None for cell in cells]
    return np.asarray(pd.factorize(np.array(keys, dtype=object))[0])[codes]


@dataclass(frozen=True)
class Schedule:
    """Which row is whose, and at which visit."""

    codes: dict[str, str]  # of the visits, which differ from their names if the file labels them
    person: Integers  # by row, numbered in the order of the file
    rows: dict[str, Integers]  # by visit and person; -1 for a visit that was missed

    @classmethod
    def of(cls, table: Table, id_: str, trial: str | None, column: str) -> "Schedule":
        for name, what in (id_, "person"), (column, "visit"):
            if (blank := table.labels(name) == "").any():
                cure = f"Fill it in, or leave such rows out with `keep` in {SETTINGS}."
                raise table.view(name).error(blank, f"names no {what}. {cure}")
        visit, ids = _values(table.view(column)), table.labels(id_)
        firsts = np.unique(visit, return_index=True)[1]
        names = table.take(firsts).labels(column)
        trials = [table.labels(trial)] if trial and table.has(trial) else []
        # As in a join, spelling counts only where it tells two people apart.
        for spelt in _values(table.view(id_)), ids:
            person = pd.MultiIndex.from_arrays([*trials, spelt]).factorize()[0]
            if not (again := pd.Index(person * len(names) + visit).duplicated()).any():
                break
        if len(names) > MOST_VISITS_IN_A_FILE:
            raise InputError(
                f"{table.name}, column {column!r} has {len(names):,} different visits, and the "
                f"limit is {MOST_VISITS_IN_A_FILE}. In {SETTINGS}, `visit` is the column of the "
                "scheduled visit, and not of its date or day."
            )
        if again.any():
            raise table.view(column).error(
                again,
                f"is there twice for {id_} {ids[again.argmax()]!r}. Keep one row for each "
                f"person and visit, with `keep` in {SETTINGS} if the file has several measures.",
            )
        rows = np.full((len(names), person.max() + 1), -1)
        rows[visit, person] = np.arange(len(table))
        _, source, places = table.view(column)
        codes = map(source.text, source.at(places[firsts]))
        return cls(
            dict(zip(names, codes, strict=True)), person, dict(zip(names, rows, strict=True))
        )

    @cached_property
    def first(self) -> Integers:
        """Each person's first row."""
        return np.unique(self.person, return_index=True)[1]


@dataclass(frozen=True)
class Visits:
    """A site's variables at every visit."""

    long: Table  # the visits' rows, one for each person who has none, and last a blank one
    person: Integers  # by row, but for the blank one
    rows: Mapping[str, Integers]  # by visit and person
    column: str
    codes: Mapping[str, str]

    def by_person(self, pinned: Mapping[str, Value]) -> "ByVisit":
        """`pinned` are the variables that site.toml takes from one visit."""
        views, changing = [], {}
        people, everyone = self.person.max() + 1, np.arange(len(self.person))
        for view in self.long.views:
            if view.name in pinned:
                rows = self.rows[self._visit(view.name, pinned[view.name])]
            else:
                # A baseline value is often on the first row alone.
                values = _values(view)[:-1]
                filled, rows = everyone[values >= 0][::-1], np.full(people, -1)
                rows[self.person[filled]] = filled
                if (differs := (values >= 0) & (values != values[rows[self.person]])).any():
                    changing[fold_name(view.name)] = self._changes(view, differs)
                    continue
            views.append(view._replace(rows=view.rows[rows]))
        return ByVisit(Table(self.long.name, views, people), self, np.arange(people), changing)

    def _changes(self, view: View, differs: Flags) -> InputError:
        return view.error(
            differs,
            f"differs from this person's earlier row, so {view.name} is no baseline variable. "
            f"Correct it, or name the visit that counts, as in {view.name}_{next(iter(self.rows))} "
            f"in the plan or with `visit` beside {view.name} in {SETTINGS}.",
        )

    def _visit(self, name: str, given: Value) -> str:
        if (visit := self.visit_named(text_of(given))) is None:
            raise InputError(f"{SETTINGS}: variables.{name}: {self.lacks(text_of(given))}")
        return visit

    def lacks(self, visit: str) -> str:
        known = ", ".join(map(repr, self.rows))
        return f"{self.long.name} has no visit {visit!r} in {self.column!r}. It has {known}."

    def visit_named(self, text: str) -> str | None:
        """By its value, with or without "visit" or the column's name in front."""
        for prefix in "", "visit", self.column:
            wanted = _squeezed(text)
            found = [
                visit
                for visit, code in self.codes.items()
                if wanted in (_squeezed(prefix + visit), _squeezed(prefix + code))
            ]
            if len(found) == 1:
                return found[0]
        return None


def _squeezed(name: str) -> str:
    """Without separators, but for one between digits: visit 1.5 is not visit 15."""
    words = fold_name(name).split()
    return "".join(
        word + "." * (word[-1].isdigit() and after[:1].isdigit())
        for word, after in zip(words, [*words[1:], ""], strict=False)
    )


class ByVisit(Table):
    """A row for each person, with a column for each variable at each visit that is asked for."""

    def __init__(
        self, plain: Table, visits: Visits, people: Integers, changing: Mapping[str, InputError]
    ) -> None:
        super().__init__(plain.name, plain.views, len(plain), visits.long.columns)
        self.visits, self._people, self.changing = visits, people, changing

    def take(self, rows: Flags | Integers) -> "ByVisit":
        return ByVisit(super().take(rows), self.visits, self._people[rows], self.changing)

    def has(self, column: str) -> bool:
        return self.visits.long.has(column) or self.meaning(column) is not None

    def view(self, column: str) -> View:
        if fold_name(column) in self.changing:
            raise self.changing[fold_name(column)]
        if (meaning := self.meaning(column)) is None:
            return super().view(column)
        view, rows = self.visits.long.view(meaning[0]), self.visits.rows[meaning[1]]
        return View(column, view.column, view.rows[rows[self._people]])

    def meaning(self, column: str) -> tuple[str, str] | None:
        """The variable and the visit. Where one variable changes, the visit alone names it."""
        if self.visits.long.has(column):
            return None
        for name, rest in self._beginnings(column):
            if visit := self.visits.visit_named(rest):
                return name, visit
        changing = [name for name in self.visits.long.columns if fold_name(name) in self.changing]
        visit = self.visits.visit_named(column)
        return (changing[0], visit) if visit and len(changing) == 1 else None

    def columns_of(self, variable: str) -> list[str]:
        """Itself or, if it changes, itself at each visit in the order of their codes."""
        if fold_name(variable) not in self.changing:
            return [variable]
        numbers = {visit: number_of(code, ".") for visit, code in self.visits.codes.items()}
        known = not np.isnan(list(numbers.values())).any()
        order = sorted(numbers, key=numbers.__getitem__) if known else numbers
        return [f"{variable}_{visit}" for visit in order]

    def require_known_visit(self, column: str) -> None:
        """A plan's slip in a visit's name must not pass for a variable that was not collected."""
        for name, rest in () if self.has(column) else self._beginnings(column):
            if fold_name(name) in self.changing:
                raise InputError(
                    f"The plan reads {column}, but {self.visits.lacks(rest.strip())} Name one of "
                    "those, or give the file a row of that visit with the outcome left blank."
                )

    def _beginnings(self, column: str) -> list[tuple[str, str]]:
        """Each variable that the name starts with, the longest first, and the rest of the name."""
        folded, names = fold_name(column), sorted(self.visits.long.columns, key=len, reverse=True)
        return [(n, folded[len(fold_name(n)) :]) for n in names if folded.startswith(fold_name(n))]
