"""People who are in a file twice, told apart from people who happen to be alike."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trialweave_protocol.wire import Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.dataset import Dataset

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_LEAST_SHARE = 0.02
# By chance, this many patterns all have an even number of people once in a million times.
_EVEN_PATTERNS = 20
_CHANGES = 30  # of outcome from row to row, which chance does not repeat in the same places


def patterns(*columns: NDArray[Any]) -> Integers:
    """A number from 0 for each person, the same for those who are alike in every column."""
    mixed = np.zeros(len(columns[0]), dtype=np.uint64)
    for column in columns:
        mixed += np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)
        mixed = (mixed ^ (mixed >> np.uint64(31))) * _MIXER
    return np.asarray(pd.factorize(mixed)[0])


def repeated_ids(cohort: Cohort, dataset: Dataset) -> int:
    """Where site.toml declares the id, a repeat is refused instead."""
    if dataset.ids is None:
        return 0
    ids = dataset.table.codes(dataset.ids)[cohort.people]
    counts = np.bincount(patterns(ids))
    # Blanks, or a column that numbers something larger than a person, repeat many times over.
    return int((counts[counts <= 4] - 1).sum()) if counts.size > len(cohort) / 4 else 0


def repeated_rows(cohort: Cohort, dataset: Dataset) -> int:
    """The rows that repeat another, if chance cannot explain so many.

    People who are alike by chance are as often in different arms, or have different outcomes, as
    those columns' own frequencies suggest. A copy never does.
    """
    if not cohort.rows.outcome:
        return 0
    n, arm = len(cohort), cohort.treated.astype(np.intp)
    outcome = patterns(cohort.outcome, cohort.event)
    if n - outcome.max(initial=0) - 1 < max(_LEAST_SHARE * n, 1):
        return 0
    table, rest = dataset.table, patterns(np.zeros(n), *cohort.covariates.T)
    if n - patterns(arm, outcome, rest).max() - 1 < max(_LEAST_SHARE * n, 1):
        return 0
    read = {name.casefold() for name in (cohort.rows.outcome.column, *cohort.rows.covariates)}
    others = (table.codes(c)[cohort.people] for c in table.columns if c.casefold() not in read)
    # A column that only restates the arm would make every chance match share its arm.
    rest = patterns(rest, *(each for each in others if patterns(each, arm).max() > 1))
    whole = patterns(arm, outcome, rest)
    if appended := _appended(whole, outcome):
        return appended
    counts = np.bincount(whole)
    repeats, pairs = n - len(counts), _pairs(counts)
    if len(counts) >= _EVEN_PATTERNS and not (counts % 2).any():
        return n // 2
    by_chance = 0.0
    for freed, held in (arm, outcome), (outcome, arm):
        alike = _pairs(np.bincount(freed)) / _pairs(np.array([n]))
        differing = _pairs(np.bincount(patterns(held, rest))) - pairs
        by_chance = max(by_chance, (differing + 1) * alike / (1 - alike) if alike < 1 else 0)
    beyond_chance = pairs > 2 * by_chance + 6 * np.sqrt(by_chance) + 2
    return repeats if beyond_chance and repeats >= _LEAST_SHARE * n else 0


def _appended(whole: Integers, outcome: Integers) -> int:
    """The length of a closing stretch that also occurs earlier, as when a file is pasted twice."""
    changes = np.flatnonzero(np.diff(outcome))
    if len(changes) < 2 * _CHANGES:
        return 0
    start = changes[-_CHANGES]
    return int(len(whole) - start) * (whole[start:].tobytes() in whole[:start].tobytes())


def _pairs(counts: Integers) -> float:
    return float(counts @ (counts - 1) / 2)
