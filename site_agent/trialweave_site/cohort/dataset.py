"""A site's table under the plans' variable names, and the cohorts that plans draw from it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.variables import Covariate, Outcome, Rows, Treatment
from trialweave_protocol.wire import Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.settings import SETTINGS, Settings, Source, Variable
from trialweave_tables import Table, read_table
from trialweave_tables.coding import classify, covariate_matrix, selected

# In a smaller trial, that nobody passes a filter would tell of each person. This is the largest k.
_ENOUGH_TO_SAY_NOBODY = 11


class Dataset:
    """Without `variables`, as for a bare file in a simulation, every column is offered as it is."""

    def __init__(
        self,
        table: Table,
        variables: Mapping[str, Variable] | None = None,
        trials: Mapping[str, Integers] | None = None,
    ) -> None:
        self.table = table
        self.trials = trials or {"": np.arange(len(table))}
        self._variables = variables

    @classmethod
    def read(cls, folder: Path, settings: Settings) -> Self:
        data, variables = settings.data, settings.variables
        columns = {name: variable.column or name for name, variable in variables.items()}
        expected = [*columns.values(), *filter(None, [data.id, data.trial])]
        table = _read(folder, data, expected)
        if data.id and data.join:
            table = table.join(_read(folder, data.join, expected), on=data.id)
        elif data.id:
            _require_one_row_each(table, data.id, data.trial)
        trials = _trials(table, data.trial) if data.trial else None
        table = table.select(columns)
        for name, variable in variables.items():
            if variable.recode or variable.missing:
                blanks = dict.fromkeys(map(str, variable.missing), "")
                table = table.recode(name, variable.recode | blanks)
        return cls(table, variables, trials)

    def require(self, rows: Rows) -> None:
        """Raise unless every variable is on offer, in the plan's unit."""
        for column in rows.columns:
            if self._variables is not None and not self.table.has(column):
                raise Refusal(
                    Code.NOT_COLLECTED, f"{column} is not under [variables] in {SETTINGS}"
                )
            self.table.require(column)
        measured: dict[str, Covariate | Outcome] = dict(rows.covariates)
        if rows.outcome:
            measured[rows.outcome.column] = rows.outcome
        for name, variable in measured.items():
            if self._variables and variable.unit and self._variable(name).unit != variable.unit:
                raise InputError(
                    f"{self.table.name}: the plan needs {name} in {variable.unit!r}. Confirm it in "
                    f'{SETTINGS} with unit = "{variable.unit}", and `multiply` if yours differs.'
                )

    def cohort(self, rows: Rows, label: str) -> Cohort:
        """One trial's people who have what `rows` needs. Raises `Refusal` if there are none."""
        self.require(rows)
        people = self.trials[label]
        people = people[selected(self.table.take(people), rows.cohort)]
        if not len(people) and len(self.trials[label]) >= _ENOUGH_TO_SAY_NOBODY:
            raise Refusal(Code.NOBODY, f"nobody passes the filters on {', '.join(rows.cohort)}")
        treatment = outcome = status = np.zeros(len(people))
        if rows.treatment and rows.outcome:
            arms = _arms(self.table.take(people), rows.treatment)
            randomised = (arms == 0) | (arms == 1)
            people, treatment = people[randomised], arms[randomised].astype(np.float64)
            outcome, status = self._outcome(self.table.take(people), rows.outcome)
            if horizon := rows.model.horizon:
                # The cell rules must count only the events that a result rests on.
                status, outcome = status * (outcome < horizon), np.minimum(outcome, horizon)
        covariates = covariate_matrix(self.table.take(people), rows.covariates)
        for position, (name, covariate) in enumerate(rows.covariates.items()):
            if covariate.type == "number":
                covariates[:, position] *= self._variable(name).multiply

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
        treated = int(treatment.sum())
        return replace(everyone.take(usable), randomised=(len(people) - treated, treated))

    def _variable(self, name: str) -> Variable:
        variables = self._variables or {}
        folded = {key.strip().casefold(): variable for key, variable in variables.items()}
        return variables.get(name) or folded.get(name.strip().casefold(), Variable())

    def _outcome(self, table: Table, outcome: Outcome) -> tuple[Floats, Floats]:
        """The outcome or time, and whether the event happened."""
        status = np.zeros(len(table))
        if outcome.event is not None and outcome.no_event is not None:
            cure = "List it under `event`, `no_event` or `missing` in the plan's outcome."
            column, selections = outcome.status or outcome.column, [outcome.event, outcome.no_event]
            classes = classify(table, column, selections, outcome.missing, cure)
            status = np.where(classes < 0, np.nan, classes == 0)
        if outcome.type == "binary":
            return status, status
        # A survival outcome's missing codes are its status's: 9 days is a time like any other.
        values = table.numbers(outcome.column, () if outcome.status else outcome.missing)
        values = values * self._variable(outcome.column).multiply
        if outcome.status and (values < 0).any():
            raise InputError(
                f"{table.name}, column {outcome.column!r}: a time is negative. Correct it, or list "
                f"it under the variable's `missing` in {SETTINGS}."
            )
        return np.clip(values, *outcome.clip) if outcome.clip else values, status


def _arms(table: Table, treatment: Treatment) -> Integers:
    cure = "List it under `treated`, `control`, `ignore` or `missing` in the plan's [treatment]."
    groups = [treatment.control, treatment.treated, treatment.ignore]
    return table.classify(treatment.column, groups, treatment.missing, unlisted=cure)


def _read(folder: Path, source: Source, expected: Collection[str]) -> Table:
    table = read_table(folder / source.file, [*expected, *source.keep], sheet=source.sheet)
    return table.take(selected(table, source.keep))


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
    return dict(sorted(pd.Series(labels).groupby(labels).indices.items()))
