"""A site's table under the plans' variable names, and the cohorts that plans draw from it."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd

from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.variables import Covariate, Outcome, Rows, Treatment
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.checks.values import missing_code
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.composites import composed
from trialweave_site.cohort.mapping import Mapped, read_mapped, undeclared_id
from trialweave_site.cohort.people import require_one_row_each
from trialweave_site.settings import SETTINGS, Settings, Variable
from trialweave_tables import Table, read_table
from trialweave_tables.cells import Value, fold_name, number_of
from trialweave_tables.coding import classify, converted, covariate_matrix, measured, selected

# In a smaller trial, that nobody passes a filter would tell of each person. This is the largest k.
_ENOUGH_TO_SAY_NOBODY = 11
_AS_IT_IS = Variable()
_LIST_THE_ARM = (
    "List it under `treated`, `control`, `ignore` or `missing` in the plan's [treatment]."
)


class Dataset:
    """Without `variables`, as for a bare file in a simulation, every column is offered as it is."""

    def __init__(
        self,
        table: Table,
        variables: Mapping[str, Variable] | None = None,
        trials: Mapping[str, Integers] | None = None,
        unjoined: Mapped | None = None,
    ) -> None:
        self.table = table
        self.trials = trials or {"": np.arange(len(table))}
        self.ids = undeclared_id(table)
        self._variables = variables
        self._folded = {fold_name(name): variable for name, variable in (variables or {}).items()}
        self._unjoined = unjoined
        # Analyses of the same people and variables share their arrays.
        self._drawn: WeakValueDictionary[tuple[object, ...], Cohort] = WeakValueDictionary()
        self._matrices: WeakValueDictionary[tuple[bytes, str], Floats] = WeakValueDictionary()

    @classmethod
    def read(cls, folder: Path, settings: Settings) -> Self:
        people, unjoined = read_mapped(folder, settings)
        return cls(people.table, settings.variables, people.trials, unjoined)

    @classmethod
    def bare(cls, source: Path | pd.DataFrame, read: Collection[Rows], name: str | None) -> Self:
        """A file or data frame with no site.toml, and only the columns that are read."""
        columns = sorted({column for rows in read for column in rows.columns})
        # The spelling of a code matters: 250.0 and 250.00 can be two diagnoses.
        coded = {fold_name(name) for rows in read for name in {*rows.columns} - rows.numbers.keys()}
        numbers = [column for column in columns if fold_name(column) not in coded]
        return cls(read_table(source, columns, name=name, only=True, numbers=numbers))

    def variable(self, name: str) -> Variable:
        return (self._variables or {}).get(name) or self._folded.get(fold_name(name), _AS_IT_IS)

    def require(self, rows: Rows) -> None:
        """Raise unless every variable is on offer, in the plan's unit."""
        for column in rows.columns:
            if self._variables is not None and fold_name(column) not in self._folded:
                raise Refusal(
                    Code.NOT_COLLECTED, f"{column} is not under [variables] in {SETTINGS}"
                )
            self.table.require(column)
        sources: list[tuple[str, Covariate | Outcome]]
        sources = [(each.column or name, each) for name, each in rows.covariates.items()]
        if outcome := rows.outcome:
            sources += [(each.column, outcome) for each in outcome.any_of or [outcome]]
        for name, variable in sources:
            if self._variables and variable.unit and self.variable(name).unit != variable.unit:
                raise InputError(
                    f"{self.table.name}: the plan needs {name} in {variable.unit!r}. Confirm it in "
                    f'{SETTINGS} with unit = "{variable.unit}", and `multiply` if yours differs.'
                )

    def cohort(self, rows: Rows, label: str) -> Cohort:
        """One trial's people who have what `rows` needs. Raises `Refusal` if there are none."""
        self.require(rows)
        read = rows.model_dump_json(exclude={"moderators", "model", "sites"})
        key = label, read, rows.model.horizon
        if (cohort := self._drawn.get(key)) is not None:
            return replace(cohort, rows=rows)
        cohort = self._drawn[key] = self._draw(rows, label)
        return cohort

    def _draw(self, rows: Rows, label: str) -> Cohort:
        people = self.trials[label]
        people = people[self._selected(self.table.take(people), rows)]
        if not len(people) and len(self.trials[label]) >= _ENOUGH_TO_SAY_NOBODY:
            raise Refusal(Code.NOBODY, f"nobody passes the filters on {', '.join(rows.cohort)}")
        require_one_row_each(self.table.take(people), rows)
        treatment = outcome = status = np.zeros(len(people))
        if rows.treatment and rows.outcome:
            arms = self._arms(self.table.take(people), rows.treatment, _LIST_THE_ARM)
            randomised = (arms == 0) | (arms == 1)
            people, treatment = people[randomised], arms[randomised].astype(np.float64)
            outcome, status = self._outcome(self.table.take(people), rows.outcome)
            if horizon := rows.model.horizon:
                # The cell rules must count only the events that a result rests on.
                status, outcome = status * (outcome < horizon), np.minimum(outcome, horizon)
        covariates = self._covariates(people, rows)

        needed = {rows.outcome.column: outcome} if rows.outcome else {}
        if rows.outcome and rows.outcome.status:
            needed[rows.outcome.status] = status
        cluster = people
        if rows.cluster:
            labels = self.table.take(people).labels(rows.cluster)
            cluster = pd.factorize(labels)[0]
            needed[rows.cluster] = np.where(labels == "", np.nan, 0)
        if rows.complete:
            needed |= dict(zip(rows.covariates, covariates.T, strict=True))
        usable = np.ones(len(people), dtype=bool)
        for name, values in needed.items():
            if len(people) and np.isnan(values).all():
                raise Refusal(Code.NOT_COLLECTED, f"{name} is missing for everyone")
            usable &= ~np.isnan(values)
        everyone = Cohort(rows, people, treatment, outcome, covariates, status == 1, cluster)
        control, treated = np.bincount(treatment.astype(int), minlength=2) + self._lost(rows, label)
        return replace(everyone.take(usable), randomised=(int(control), int(treated)))

    def _covariates(self, people: Integers, rows: Rows) -> Floats:
        key = (
            hashlib.sha256(people.tobytes()).digest(),
            rows.model_dump_json(include={"covariates"}),
        )
        if (matrix := self._matrices.get(key)) is None:
            matrix = covariate_matrix(self.table.take(people), rows.covariates, self._factors(rows))
            self._matrices[key] = matrix
        return matrix

    def _selected(self, table: Table, rows: Rows) -> Flags:
        return selected(table, rows.cohort, self._factors(rows))

    def _factors(self, rows: Rows) -> dict[str, float]:
        return {name: self.variable(name).multiply for name in rows.columns}

    def _arms(self, table: Table, treatment: Treatment, unlisted: str | None) -> Integers:
        column, groups = treatment.column, [treatment.control, treatment.treated, treatment.ignore]
        table = converted(table, column, self.variable(column).multiply, treatment.missing)
        return table.classify(column, groups, treatment.missing, unlisted=unlisted)

    def _lost(self, rows: Rows, label: str) -> Integers:
        """By arm, the people who were randomised but have no row in the joined file."""
        table, trials = self._unjoined or (self.table, {})
        treatment = rows.treatment
        if not (
            treatment and label in trials and all(map(table.has, [treatment.column, *rows.cohort]))
        ):
            return np.zeros(2, dtype=np.intp)
        table = table.take(trials[label])
        table = table.take(self._selected(table, rows))
        arms = self._arms(table, treatment, None)
        return np.bincount(arms[arms >= 0], minlength=2)[:2]

    def _outcome(self, table: Table, outcome: Outcome) -> tuple[Floats, Floats]:
        """The outcome or time, and whether the event happened."""
        status, factor = np.zeros(len(table)), self.variable(outcome.column).multiply
        if outcome.any_of:
            factors = {name: self.variable(name).multiply for name in outcome.columns}
            table, factor = composed(table, outcome, factors), 1
        if outcome.event is not None and outcome.no_event is not None:
            cure = "List it under `event`, `no_event` or `missing` in the plan's outcome."
            column, selections = outcome.status or outcome.column, [outcome.event, outcome.no_event]
            own = table
            if not outcome.any_of:
                own = converted(table, column, self.variable(column).multiply, outcome.missing)
            classes = classify(own, column, selections, outcome.missing, cure)
            status = np.where(classes < 0, np.nan, classes == 0)
        if outcome.type == "binary":
            return status, status
        missing = _of_times(table, outcome) if outcome.status else outcome.missing
        values = measured(table, outcome.column, missing) * factor
        if outcome.status and (values < 0).any():
            raise InputError(
                f"{table.name}, column {outcome.column!r}: a time is negative. Correct it, or list "
                "it under the outcome's `missing` in the plan."
            )
        return np.clip(values, *outcome.clip) if outcome.clip else values, status


def _of_times(table: Table, outcome: Outcome) -> list[Value]:
    """The missing codes that are no time. 9 may be the status's code, and 9 days a time."""
    codes = {code: number_of(code, ".") for code in outcome.missing}
    impossible = [code for code, number in codes.items() if not number >= 0]
    if len(impossible) == len(codes):
        return impossible
    apart, count = missing_code(table.numbers(outcome.column, impossible), 1)
    return impossible + [code for code, number in codes.items() if count and number == apart]
