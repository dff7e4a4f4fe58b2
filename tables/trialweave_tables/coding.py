"""From a table's cells to the plan's variables."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from trialweave_protocol.variables import Covariate, Range, Selection, Value
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_tables.reading import read_table
from trialweave_tables.table import Table


def covariate_matrix(
    table: Table, covariates: Mapping[str, Covariate], factors: Mapping[str, float] | None = None
) -> Floats:
    """A column per covariate: numbers as measured, levels by index, NaN where missing.

    `factors` convert columns to the plan's units.
    """
    matrix = np.empty((len(table), len(covariates)), order="F")
    for position, (name, covariate) in enumerate(covariates.items()):
        factor = (factors or {}).get(name, 1)
        if covariate.cuts:
            matrix[:, position] = _bands(table, name, covariate, factors or {})
        elif covariate.type == "number":
            matrix[:, position] = measured(table, name, covariate.missing) * factor
        else:
            cure = f"Add it to the `levels` or `missing` of {name} in the plan."
            own = converted(table, name, factor, covariate.missing)
            levels = own.classify(name, covariate.levels, covariate.missing, unlisted=cure)
            matrix[:, position] = np.where(levels < 0, np.nan, levels)
    return matrix


def _bands(table: Table, name: str, covariate: Covariate, factors: Mapping[str, float]) -> Floats:
    """A profile may name the band in place of a number."""
    column = covariate.column or name
    if not table.has(column) and table.has(name):
        column = name
    own = converted(table, column, factors.get(column, 1), covariate.missing)
    numbers = measured(own, column, [*covariate.missing, *covariate.level_names])
    bands = np.searchsorted(covariate.cuts, numbers, side="right").astype(float)
    named = own.take(blank := np.isnan(numbers)).classify(column, covariate.levels)
    bands[blank] = np.where(named < 0, np.nan, named)
    return bands


def measured(table: Table, column: str, missing: Sequence[Value] = ()) -> Floats:
    """A column's numbers as they were typed. In 32 bits, 7.1 is stored as 7.0999999046."""
    numbers = table.numbers(column, missing)
    with np.errstate(over="ignore", invalid="ignore"):
        single = numbers.astype(np.float32)
        # An export may have rounded them again, to 15 digits.
        rows = np.flatnonzero(abs(numbers - single) < 1e-14 * abs(numbers))
        rows = rows[numbers[rows] % 1 != 0]
        scale = 10 ** (6 - np.floor(np.log10(abs(numbers[rows]))))
        typed = np.round(numbers[rows] * scale) / scale
    numbers[rows] = np.where(typed.astype(np.float32) == single[rows], typed, numbers[rows])
    return numbers


def selected(
    table: Table, filters: Mapping[str, Selection], factors: Mapping[str, float] | None = None
) -> Flags:
    """The rows that pass every filter. A missing value passes none.

    `factors` convert columns to the unit of their filters.
    """
    passed = np.ones(len(table), dtype=bool)
    for column, selection in filters.items():
        own = converted(table, column, (factors or {}).get(column, 1))
        passed &= classify(own, column, [selection], filtering=True) == 0
    return passed


def converted(table: Table, column: str, factor: float, missing: Sequence[Value] = ()) -> Table:
    """A table with the column in the plan's unit, to be compared with the plan's values."""
    if factor == 1 or not len(table):
        return table
    # 3 × 0.1 must not fall outside a range that ends at 0.3.
    numbers = (measured(table, column, missing) * factor).round(10)
    return read_table(pd.DataFrame({column: numbers}), name=table.name)


def _within(numbers: Floats, limits: Range) -> Flags:
    low = -np.inf if limits.min is None else limits.min
    high = np.inf if limits.max is None else limits.max
    return (numbers >= low) & (numbers <= high)


def classify(
    table: Table,
    column: str,
    selections: Sequence[Selection],
    missing: Sequence[Value] = (),
    unlisted: str | None = None,
    filtering: bool = False,
) -> Integers:
    """`Table.classify`, where a group may be a range. A number goes to the first that holds it."""
    groups = [() if isinstance(selection, Range) else selection for selection in selections]
    if any(groups):
        classes = table.classify(column, groups, missing, filtering=filtering)
    else:
        # A measurement has too many distinct values to look each one up.
        classes = np.where(np.isnan(table.numbers(column, missing)), -1, -2)
    for index, selection in enumerate(selections):
        if isinstance(selection, Range):
            rows = np.flatnonzero(classes == -2)
            classes[rows[_within(measured(table.take(rows), column), selection)]] = index
    if unlisted and (classes == -2).any():
        table.take(classes == -2).classify(column, groups, missing, unlisted=unlisted)
    return classes
