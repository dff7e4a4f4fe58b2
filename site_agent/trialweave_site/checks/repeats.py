"""People who are in a file twice, told apart from people who happen to be alike."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trialweave_protocol.wire import Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_tables import Table

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_LOOKS = 10, 40
_LEAST_SHARE = 0.02
# By chance, this many patterns all have an even number of people once in a million times.
_EVEN_PATTERNS = 20
_CHANGES = 30  # of outcome from row to row, which chance does not repeat in the same places
_MOST_FREED, _TOO_ALIKE = 8, 0.7  # covariates, and the share of pairs of people who agree in one
_HEAP = 10  # times as many people as the usual value has
_MOST_COPIES = 20  # of a person on average. A row that is commoner is a kind of person


def patterns(*columns: NDArray[Any]) -> Integers:
    """A number from 0 for each person, the same for those who are alike in every column."""
    mixed = np.zeros(len(columns[0]), dtype=np.uint64)
    for count, column in enumerate(columns):
        # Once everyone differs, later columns can change nothing.
        if count in _LOOKS and len(pd.unique(mixed)) == len(mixed):
            return np.arange(len(mixed))
        mixed += np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)
        mixed = (mixed ^ (mixed >> np.uint64(31))) * _MIXER
    return np.asarray(pd.factorize(mixed)[0])


def repeated_ids(cohort: Cohort, table: Table, column: str | None) -> int:
    """Where site.toml declares the id, a repeat is refused instead."""
    if column is None:
        return 0
    ids = table.codes(column)[cohort.people]
    counts = np.bincount(patterns(ids))
    # Blanks, or a column that numbers something larger than a person, repeat many times over.
    return int((counts[counts <= 4] - 1).sum()) if counts.size > len(cohort) / 4 else 0


def repeated_rows(cohort: Cohort, table: Table) -> int:
    """The rows that repeat another, less as many as chance could explain. In the file's order.

    Where people are alike by chance, others differ from them in one column only, about as often as
    that column's own frequencies suggest. A copy never differs.
    """
    if not cohort.rows.outcome or len(cohort) < 2:
        return 0
    n, arm = len(cohort), cohort.treated.astype(np.intp)
    outcome = patterns(cohort.outcome, cohort.event)
    # With a row for each of so many visits, every baseline occurs a multiple of that many times.
    baselines = np.bincount(patterns(arm, *cohort.covariates.T))
    if len(baselines) >= _EVEN_PATTERNS and 1 < np.gcd.reduce(baselines) <= _MOST_COPIES:
        return n - n // int(np.gcd.reduce(baselines))
    if n - outcome.max(initial=0) - 1 < max(_LEAST_SHARE * n, 1):
        return 0
    planned = patterns(arm, outcome, *cohort.covariates.T)
    if n - planned.max() - 1 < max(_LEAST_SHARE * n, 1):
        return 0
    read = {name.casefold() for name in (cohort.rows.outcome.column, *cohort.rows.covariates)}
    others = (table.codes(c)[cohort.people] for c in table.columns if c.casefold() not in read)
    # A column that only restates the arm would make every chance match share its arm.
    rest = patterns(np.zeros(n), *(each for each in others if patterns(each, arm).max() > 1))
    whole = patterns(planned, rest)
    if appended := _appended(whole, outcome):
        return appended
    counts = np.bincount(whole)
    if len(counts) >= _EVEN_PATTERNS and not (counts % 2).any():
        return n // 2
    covariates = sorted(map(patterns, cohort.covariates.T), key=_alike)
    rest = patterns(rest, *covariates[_MOST_FREED:])
    columns = np.array([rest, arm, outcome, *covariates[:_MOST_FREED]])
    # Chance matches gather at a floor or a ceiling, where they would drown the copies elsewhere.
    finest = max(columns[2:], key=np.max)
    sharing = np.bincount(finest)
    unheaped = sharing[finest] <= _HEAP * np.median(sharing)
    return max(
        map(_beyond_chance, [columns] if unheaped.all() else [columns, columns[:, unheaped]])
    )


def _beyond_chance(columns: Integers) -> int:
    """After the first column, which always counts, come arm and outcome.

    It rises from 0 by degrees, so that noise of one person hides whether a limit was passed.
    """
    counts = np.bincount(patterns(*columns))
    repeats, pairs, by_chance = int((counts - 1).sum()), _pairs(counts), 0.0
    least = max(_LEAST_SHARE * columns.shape[1], 1)
    if repeats < least or 2 * pairs > _MOST_COPIES * columns.shape[1]:
        return 0
    # Under a large effect the outcome follows from the arm, so the two are also freed as one.
    # Outside a trial, both may follow from the rest, so covariates are freed too.
    for freed in [[1, 2], *([index] for index in range(1, len(columns)))]:
        # A covariate that nearly everyone shares would only add noise.
        if (alike := _alike(patterns(*columns[freed]))) < (1 if freed[0] < 3 else _TOO_ALIKE):
            differing = _pairs(np.bincount(patterns(*np.delete(columns, freed, axis=0)))) - pairs
            by_chance = max(by_chance, (differing + 1) * alike / (1 - alike))
    unexplained = pairs - (2 * by_chance + 6 * math.sqrt(by_chance) + 2)
    return max(math.ceil(min(unexplained, repeats - least)), 0)


def _alike(column: Integers) -> float:
    """The chance that two people share a value."""
    return _pairs(np.bincount(column)) / _pairs(np.array([len(column)]))


def _appended(whole: Integers, outcome: Integers) -> int:
    """The length of a closing stretch that also occurs earlier, as when a file is pasted twice."""
    changes = np.flatnonzero(np.diff(outcome))
    if len(changes) < 2 * _CHANGES:
        return 0
    start = changes[-_CHANGES]
    return int(len(whole) - start) * (whole[start:].tobytes() in whole[:start].tobytes())


def _pairs(counts: Integers) -> float:
    return float(counts @ (counts - 1) / 2)
