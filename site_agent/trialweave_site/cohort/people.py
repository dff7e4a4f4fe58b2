"""Whether each row is a person, or people have a row for each visit, event or form."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Flags, Integers
from trialweave_tables import Table
from trialweave_tables.cells import fold_name
from trialweave_tables.layout import names_an_id

_FEWEST_PEOPLE = 15
_MOST_VISITS = 12  # of a person whom nothing but the arm tells from a cluster
# Of the pairs of rows in a group, the share that agree in a person's trait, and at most by chance.
_AGREEING, _BY_CHANCE = 0.95, 0.7


def require_one_row_each(table: Table, rows: CohortDefinition) -> None:
    """Rows that share an id and also the arm or a covariate are one person's.

    Ids that start again at each centre share neither, and exact copies are left to the checks.
    """
    for column, groups in _groupings(table, rows):
        sizes = np.bincount(groups[groups >= 0])
        if np.count_nonzero(sizes > 1) < _FEWEST_PEOPLE or 2 * sizes[sizes > 1].sum() < len(table):
            continue
        named = names_an_id(column)
        if named and rows.treatment:
            _require_one_row_for_all_variables(table, column, groups, rows)
        if not rows.cluster and _are_people(table, groups, rows, named):
            raise InputError(
                f"{table.name} has several rows for each person, as its duplicates of {column!r} "
                "show. Keep one row per person, such as one visit's, with [cohort] in the plan or "
                "`keep` in site.toml. If the rows are a cluster's members, name it as `cluster`. "
                "To analyse all the visits, name their column as `visit` under [data] in site.toml."
            )


def _groupings(table: Table, rows: CohortDefinition) -> Iterator[tuple[str, Integers]]:
    """Each column that may name people, and then the covariates together. A blank is −1."""
    read = set(map(fold_name, rows.columns))
    for column in dict.fromkeys([*table.columns[:1], *filter(names_an_id, table.columns)]):
        unread = fold_name(column) not in read and table.columns.count(column) == 1
        if unread and _repeats(codes := table.codes(column)):
            yield column, np.where(_filled(table, column), codes, -1)
    if rows.treatment and (covariates := _covariates(rows)):
        groups = np.zeros(len(table), dtype=np.intp)
        for column in covariates:
            if not _repeats(groups := pd.factorize(groups * len(table) + table.codes(column))[0]):
                return
        yield ", ".join(covariates), groups


def _covariates(rows: CohortDefinition) -> list[str]:
    return [each.column or name for name, each in rows.covariates.items()]


def _repeats(codes: Integers) -> bool:
    return bool(codes.max(initial=0) + 1 <= 0.75 * len(codes))


def _filled(table: Table, column: str) -> Flags:
    return table.labels(column) != ""


def _require_one_row_for_all_variables(
    table: Table, id_: str, groups: Integers, rows: CohortDefinition
) -> None:
    """A REDCap export has the arm on the baseline row, and the outcome on a later one."""
    assert rows.treatment
    arm = _filled(table, rows.treatment.column)
    elsewhere = ~arm & (groups >= 0) & np.isin(groups, groups[arm])
    for column in rows.columns:
        if np.count_nonzero(elsewhere & _filled(table, column)) >= _FEWEST_PEOPLE:
            raise InputError(
                f"{table.name} has several rows for each {id_!r}, and {rows.treatment.column!r} "
                f"and {column!r} are on different rows, as in a REDCap export. Join the file to "
                "itself in site.toml, with `keep` for each event and `join` under [data]."
            )


def _are_people(table: Table, groups: Integers, rows: CohortDefinition, named: bool) -> bool:
    order = np.argsort(groups, kind="stable")
    together = (np.diff(groups[order]) == 0) & (groups[order][1:] >= 0)
    earlier, later = order[:-1][together], order[1:][together]

    def is_trait(column: str) -> bool:
        codes, filled = table.codes(column), _filled(table, column)
        both = filled[earlier] & filled[later]
        shares = np.bincount(codes[filled]) / max(filled.sum(), 1)
        agreeing = np.count_nonzero((codes[earlier] == codes[later]) & both)
        return bool(agreeing >= max(_AGREEING * both.sum(), 20) and shares @ shares < _BY_CHANCE)

    traits = list(map(is_trait, _covariates(rows)))
    if not (rows.treatment and rows.outcome):
        return named and any(traits)
    outcomes = [table.codes(column) for column in rows.outcome.columns]
    if named:
        return any(traits) or is_trait(rows.treatment.column)
    if rows.observational or all((own[earlier] == own[later]).all() for own in outcomes):
        return False
    # A dose is also the same within an arm, but it has one value in the control arm.
    arms = table.codes(rows.treatment.column)[np.unique(groups, return_index=True)[1]]
    if np.count_nonzero(np.bincount(arms) >= 5) < 2 or not is_trait(rows.treatment.column):
        return False
    # Clusters come in all sizes, whereas most people have every visit.
    sizes = np.bincount(np.bincount(groups[groups >= 0]))
    regular = sizes[2 : _MOST_VISITS + 1].max() > sizes.sum() / 2
    return bool(regular and (any(traits) or not traits))
