"""From a table's cells to the plan's variables."""

from collections.abc import Mapping, Sequence

import numpy as np

from trialweave_protocol.variables import Covariate, Range, Selection, Value
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_tables.table import Table


def covariate_matrix(table: Table, covariates: Mapping[str, Covariate]) -> Floats:
    """A column per covariate: numbers as measured, levels by index, NaN where missing."""
    matrix = np.empty((len(table), len(covariates)), order="F")
    for position, (name, covariate) in enumerate(covariates.items()):
        if covariate.type == "number":
            matrix[:, position] = table.numbers(name, covariate.missing)
        else:
            cure = f"Add it to the `levels` or `missing` of {name} in the plan."
            levels = table.classify(name, covariate.levels, covariate.missing, unlisted=cure)
            matrix[:, position] = np.where(levels < 0, np.nan, levels)
    return matrix


def selected(table: Table, filters: Mapping[str, Selection]) -> Flags:
    """The rows that pass every filter. A missing value passes none."""
    passed = np.ones(len(table), dtype=bool)
    for column, selection in filters.items():
        passed &= classify(table, column, [selection]) == 0
    return passed


def classify(
    table: Table,
    column: str,
    selections: Sequence[Selection],
    missing: Sequence[Value] = (),
    unlisted: str | None = None,
) -> Integers:
    """`Table.classify`, where a group may be a range. A number goes to the first that holds it."""
    groups = [() if isinstance(selection, Range) else selection for selection in selections]
    classes = table.classify(column, groups, missing)
    for index, selection in enumerate(selections):
        if isinstance(selection, Range):
            rows = np.flatnonzero(classes == -2)
            numbers = table.take(rows).numbers(column)
            low = -np.inf if selection.min is None else selection.min
            high = np.inf if selection.max is None else selection.max
            classes[rows[(numbers >= low) & (numbers <= high)]] = index
    if unlisted and (classes == -2).any():
        table.take(classes == -2).classify(column, groups, missing, unlisted=unlisted)
    return classes
