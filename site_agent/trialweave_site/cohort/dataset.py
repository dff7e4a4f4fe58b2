"""A site's table under the plans' variable names, and the cohorts that plans draw from it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import InputError, NotCollected
from trialweave_protocol.missing import FEWEST_TO_SAY_NOT_COLLECTED
from trialweave_protocol.outcomes import KINDS
from trialweave_protocol.outcomes.curves import snapped
from trialweave_protocol.variables import Covariate, Outcome, Treatment
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.checks.repeats import repeated_ids, repeated_rows
from trialweave_site.checks.values import missing_code
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.composites import composed, status_of
from trialweave_site.cohort.mapping import read_mapped, undeclared_id
from trialweave_site.cohort.people import require_one_row_each
from trialweave_site.cohort.visits import ByVisit
from trialweave_site.cohort.whole_numbers import time_at_risk, whole_numbers
from trialweave_site.settings import SETTINGS, Settings, Variable
from trialweave_tables import Table, read_table
from trialweave_tables.cells import Value, fold_name, number_of
from trialweave_tables.coding import converted, covariate_matrix, measured, selected

_TOO_MANY_TO_DROP_OUT = 40  # a smaller trial with no outcome may simply have lost everyone
_ODD = 0x9E3779B1  # mixes several columns' hashes
_AS_IT_IS = Variable()
_LIST_THE_ARM = (
    "List it under `treated`, `control`, `arms`, `ignore` or `missing` in the plan's [treatment]."
)


class Dataset:
    """Without `variables`, as for a bare file in a simulation, every column is offered as it is."""

    def __init__(
        self,
        table: Table,
        variables: Mapping[str, Variable] | None = None,
        trials: Mapping[str, Integers] | None = None,
        unjoined: Flags | None = None,
    ) -> None:
        self.table = table
        self.trials = trials or {"": np.arange(len(table))}
        self.ids = undeclared_id(table)
        self._variables = variables
        self._folded = {fold_name(name): variable for name, variable in (variables or {}).items()}
        self._unjoined = np.zeros(len(table), dtype=bool) if unjoined is None else unjoined

    @classmethod
    def read(cls, folder: Path, settings: Settings) -> Self:
        people, unjoined = read_mapped(folder, settings)
        return cls(people.table, settings.variables, people.trials, unjoined)

    @classmethod
    def bare(
        cls, source: Path | pd.DataFrame, read: Collection[CohortDefinition], name: str | None
    ) -> Self:
        """A file or data frame with no site.toml, and only the columns that are read."""
        columns = sorted({column for rows in read for column in rows.columns})
        # The spelling of a code matters: 250.0 and 250.00 can be two diagnoses.
        coded = {fold_name(name) for rows in read for name in {*rows.columns} - rows.numbers.keys()}
        numbers = [column for column in columns if fold_name(column) not in coded]
        numbers += sorted({column for rows in read for column in rows.visits.values()} - {*numbers})
        return cls(read_table(source, columns, name=name, only=True, numbers=numbers))

    def variable(self, name: str) -> Variable:
        name = self._meaning(name)[0]
        return (self._variables or {}).get(name) or self._folded.get(fold_name(name), _AS_IT_IS)

    def _meaning(self, name: str) -> tuple[str, ...]:
        """The variable and, if it is taken from a file with a row per visit, the visit."""
        return (isinstance(self.table, ByVisit) and self.table.meaning(name)) or (name,)

    def _offers(self, column: str) -> bool:
        if self._variables is None:
            return self.table.has(column)
        return fold_name(self._meaning(column)[0]) in self._folded

    def _unscheduled(self, rows: CohortDefinition) -> list[str]:
        """The visits, other than the chosen one, that a site has no column for.

        A file with a row per visit lists its own, so there an unknown one is an error.
        """
        if isinstance(self.table, ByVisit):
            for column in rows.visits.values():
                self.table.require_known_visit(column)
        outcome = rows.outcome
        others = [c for c in outcome.visits.values() if c != outcome.column] if outcome else []
        return [column for column in others if not self._offers(column)]

    def _held(self, rows: CohortDefinition) -> CohortDefinition:
        """Without the covariates and visits that a site has no column for, and can do without.

        In a bare file, a moderator with no column is likelier to be misnamed.
        """
        if rows.outcome and (lacking := self._unscheduled(rows)):
            visits = {
                v: column for v, column in rows.outcome.visits.items() if column not in lacking
            }
            outcome = rows.outcome.model_copy(update={"visits": visits})
            rows = rows.model_copy(update={"outcome": outcome})
        if rows.complete or rows.observational:
            return rows
        vital = rows.moderators if self._variables is None else ()
        held = {
            name: each
            for name, each in rows.covariates.items()
            if self._offers(each.column or name) or name in vital
        }
        return rows.model_copy(update={"covariates": held})

    def require(self, rows: CohortDefinition) -> None:
        """Raise unless every variable is on offer, in the plan's unit."""
        for column in rows.columns:
            if isinstance(self.table, ByVisit):
                self.table.require_known_visit(column)
            if self._variables is not None and not self._offers(column):
                raise NotCollected(column, f"is not under [variables] in {SETTINGS}")
            self.table.require(column)
        sources: list[tuple[str, Covariate | Outcome]]
        sources = [(each.column or name, each) for name, each in rows.covariates.items()]
        if outcome := rows.outcome:
            parts = [each.column for each in outcome.any_of]
            sources += [(name, outcome) for name in parts or [outcome.exposure or outcome.column]]
            sources += [(column, outcome) for column in rows.visits.values()]
        for name, variable in sources:
            if self._variables and variable.unit and self.variable(name).unit != variable.unit:
                raise InputError(
                    f"{self.table.name}: the plan needs {name} in {variable.unit!r}. Confirm it in "
                    f'{SETTINGS} with unit = "{variable.unit}", and `multiply` if yours differs.'
                )

    def cohort(self, rows: CohortDefinition, label: str) -> Cohort:
        """One trial's people who have what `rows` needs, in the file's order and with no lots.

        Clusters and strata are hashes of their labels. There may be nobody.
        """
        held = self._held(rows)
        self.require(held)
        everyone = self._listed(rows, label)
        people = everyone[self._selected(self.table.take(everyone), rows)]
        require_one_row_each(self.table.take(people), held)
        arm = np.zeros(len(people), dtype=np.intp)
        outcome = status = np.zeros(len(people))
        if rows.treatment and rows.outcome:
            arm = self._arms(self.table.take(people), rows.treatment, _LIST_THE_ARM)
            randomised = (arm >= 0) & (arm < rows.arms)
            people, arm = people[randomised], arm[randomised].astype(np.intp)
            outcome, status = self._outcome(self.table.take(people), rows.outcome)
        table = self.table.take(people)
        covariates = covariate_matrix(table, held.covariates, self._factors(rows))
        if absent := [name for name in rows.covariates if name not in held.covariates]:
            places = [list(rows.covariates).index(name) - n for n, name in enumerate(absent)]
            covariates = np.asfortranarray(np.insert(covariates, places, np.nan, axis=1))
        blanks = dict(zip(rows.covariates, np.isnan(covariates).T, strict=True))

        needed = {rows.outcome.column: np.isnan(outcome)} if rows.outcome else {}
        if rows.outcome and rows.outcome.status:
            needed[rows.outcome.status] = np.isnan(status)
        exposure, totalled = None, None
        if rows.outcome and (column := rows.outcome.exposure):
            exposure = time_at_risk(table, rows.outcome, self.variable(column).multiply)
            needed[column] = np.isnan(exposure)
            # A published total is everyone's, or another column's blanks could single people out.
            totalled = np.bincount(arm, np.nan_to_num(outcome) * ~self._unjoined[people], rows.arms)
        of_outcome = set(needed)
        cluster = stratum = np.zeros(len(people), dtype=np.intp)
        # A join may be how a site chooses its people, so an outcome from outside it is not used.
        unplaced = self._unjoined[people] & ~np.isnan(outcome)
        if rows.cluster:
            cluster, needed[rows.cluster] = (
                _hashed(table, rows.cluster),
                table.labels(rows.cluster) == "",
            )
        weight = _sampling_weights(table, rows.weights) if rows.weights else None
        for column in rows.strata:
            stratum = stratum * _ODD + _hashed(table, column)
        lost = np.any([unplaced, *needed.values()], axis=0)
        needed |= blanks if rows.complete else {}
        unusable = np.any([lost, *needed.values()], axis=0)
        uncollected = [
            name
            for name, gaps in (blanks | needed).items()
            if name in absent or self._never_collected(rows, label, name, gaps, name in of_outcome)
        ]
        for name in filter(needed.__contains__, uncollected):
            raise NotCollected(name, "is missing for everyone")
        if horizon := rows.model.horizon:
            outcome = snapped(outcome, [horizon], rows, self._factors(rows))
            status, outcome = status * (outcome <= horizon), np.minimum(outcome, horizon)

        def by_arm(among: Flags) -> Integers:
            return np.bincount(arm[among], minlength=rows.arms)

        # Whoever lacks only the outcome stays, for the operations that weight or impute.
        for name in needed.keys() - of_outcome:
            unplaced |= needed[name]
        outcome, status = np.where(lost, np.nan, outcome), np.where(lost, 0, status)
        blank, summands = np.zeros(len(people)), rows.kind.summand(outcome, status == 1)
        if totalled is None:
            totalled = np.bincount(arm[~lost], summands[~lost], rows.arms)
        cohort = Cohort(
            *(rows, people, arm, outcome, covariates, status == 1, cluster, stratum, blank, blank),
            competing=status == 2,
            exposure=None if exposure is None else np.nan_to_num(exposure, nan=1),
            weight=weight,
            visits=self._visits(table, rows),
            names=self._names(rows),
            uncollected=(*uncollected, *(c for c in self._unscheduled(rows) if rows.visits)),
            lost=tuple(by_arm(lost).tolist()),
            incomplete=tuple(by_arm(unusable & ~lost).tolist()),
            totals=tuple(totalled.tolist()),
        )
        left_out = unusable if rows.missing_outcomes == "ignore" else unplaced
        cohort = (cohort.take(~left_out) if left_out.any() else cohort).split()
        repeats = repeated_rows(cohort, self.table), repeated_ids(cohort, self.table, self.ids)
        return replace(cohort, repeats=repeats, factors=self._factors(rows))

    def _listed(self, rows: CohortDefinition, label: str) -> Integers:
        """The trial's people. With no row in a joined file, someone counts only if randomised."""
        everyone = self.trials[label]
        dropped = self._unjoined[everyone]
        if rows.treatment and dropped.any():
            arms = self._arms(self.table.take(everyone[dropped]), rows.treatment, None)
            dropped[dropped] = arms < 0
        return everyone[~dropped]

    def _never_collected(
        self, rows: CohortDefinition, label: str, name: str, blank: Flags, of_outcome: bool
    ) -> bool:
        """Said only of a whole trial of some size. Of a few people, it would tell of each."""
        everyone = self.trials[label]
        enough = _TOO_MANY_TO_DROP_OUT if of_outcome else FEWEST_TO_SAY_NOT_COLLECTED
        if len(everyone) < enough or not blank.all():
            return False
        if not rows.cohort and len(blank) >= enough:
            return True
        column = (name in rows.covariates and rows.covariates[name].column) or name
        table = self.table.take(everyone)
        return table.has(column) and bool((table.labels(column) == "").all())

    def _selected(self, table: Table, rows: CohortDefinition) -> Flags:
        return selected(table, rows.cohort, self._factors(rows))

    def _factors(self, rows: CohortDefinition) -> dict[str, float]:
        return {name: self.variable(name).multiply for name in rows.columns}

    def _arms(self, table: Table, treatment: Treatment, unlisted: str | None) -> Integers:
        column, groups = treatment.column, [*treatment.codes, treatment.ignore]
        table = converted(table, column, self.variable(column).multiply, treatment.missing)
        return table.classify(column, groups, treatment.missing, unlisted=unlisted)

    def _visits(self, table: Table, rows: CohortDefinition) -> Floats | None:
        if not (rows.outcome and rows.visits):
            return None
        values = np.full((len(table), len(rows.visits)), np.nan)
        for place, name in enumerate(rows.visits.values()):
            if self._offers(name):
                visit = rows.outcome.model_copy(update={"column": name})
                values[:, place] = self._outcome(table, visit)[0]
        return values

    def _names(self, rows: CohortDefinition) -> dict[str, str]:
        """A plan can spell a visit in several ways, which must not each draw their own noise."""
        columns = rows.outcome.columns if rows.outcome else []
        return {name.casefold(): "_".join(self._meaning(name)).casefold() for name in columns}

    def _outcome(self, table: Table, outcome: Outcome) -> tuple[Floats, Floats]:
        """The outcome or time, and the status as `status_of` codes it."""
        status, factor = np.zeros(len(table)), self.variable(outcome.column).multiply
        if KINDS[outcome.type].is_whole:
            values = whole_numbers(table, outcome, factor)
            return values, np.where(values > 0, 1.0, 0.0)
        if outcome.any_of:
            factors = {name: self.variable(name).multiply for name in outcome.columns}
            table, factor = composed(table, outcome, factors), 1
        if outcome.event is not None and outcome.no_event is not None:
            keys = "`event`, `no_event`" + ", `competing`" * bool(outcome.status)
            cure = f"List it under {keys} or `missing` in the plan's outcome."
            column, own = outcome.status or outcome.column, table
            if not outcome.any_of:
                own = converted(table, column, self.variable(column).multiply, outcome.missing)
            status = status_of(own, column, outcome, cure)
        if not KINDS[outcome.type].has_scale:
            return status, status
        missing = _of_times(table, outcome) if outcome.status else outcome.missing
        values = measured(table, outcome.column, missing) * factor
        if outcome.status and (values < 0).any():
            raise InputError(
                f"{table.name}, column {outcome.column!r}: a time is negative. Correct it, or list "
                "it under the outcome's `missing` in the plan."
            )
        return np.clip(values, *outcome.clip) if outcome.clip else values, status


def _hashed(table: Table, column: str) -> Integers:
    return pd.util.hash_array(np.asarray(table.labels(column), dtype=object)).view(np.int64)


def _sampling_weights(table: Table, column: str) -> Floats:
    weights = table.numbers(column)
    if not (weights >= 0).all():
        raise InputError(
            f"{table.name}, column {column!r}: a sampling weight is blank or negative. Correct it, "
            "or write 0 for a person who stands for nobody."
        )
    return weights


def _of_times(table: Table, outcome: Outcome) -> list[Value]:
    """The missing codes that are no time. 9 may be the status's code, and 9 days a time."""
    codes = {code: number_of(code, ".") for code in outcome.missing}
    impossible = [code for code, number in codes.items() if not number >= 0]
    if len(impossible) == len(codes):
        return impossible
    apart, count = missing_code(table.numbers(outcome.column, impossible), 1)
    return impossible + [code for code, number in codes.items() if count and number == apart]
