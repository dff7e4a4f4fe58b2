"""Reading sample files, as --local finds them, and summing up each column for a draft."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Floats
from trialweave_site.checks.values import missing_code
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.cohort.durations import looks_like_a_date
from trialweave_site.cohort.visits import ByVisit
from trialweave_site.settings import Settings
from trialweave_site.simulated import find_sites
from trialweave_tables import Table, read_table
from trialweave_tables.cells import Value, fold_name, readings
from trialweave_tables.summaries import MOST_LEVELS, Summary

_MOST_STRAY_WORDS = 5
_BY_CHANCE = 1e-5


def read_samples(paths: Sequence[Path]) -> Iterator[tuple[str, dict[str, Summary]]]:
    """Each site's name and columns. One file at a time is in memory."""
    for name, table, factors in _tables(paths):
        yield name, {column: _summary(table, column, factor) for column, factor in factors.items()}


def differing_by_arm(paths: Sequence[Path], treatment: str) -> set[str]:
    """The columns, by folded name, on which the arms differ as randomised arms never would."""
    evidence: dict[str, list[float]] = {}
    for _, table, factors in _tables(paths):
        if not table.has(treatment):
            continue
        arms = pd.Series(table.labels(treatment)).replace("", None)
        for column in factors:
            try:
                values = pd.Series(table.numbers(column)).rank()
            except InputError:
                labels = pd.Series(table.labels(column)).replace("", None)
                values = labels.isin(labels.mode()[:1]).astype(float).where(labels.notna())
            values = values[arms.notna()].dropna()
            if values.nunique() > 1:
                # Kruskal and Wallis's statistic, which adds up over the files.
                between = values.groupby(arms).transform("mean").var() / values.var()
                own = evidence.setdefault(fold_name(column), [0, 0])
                own[0] += between * (len(values) - 1)
                own[1] += arms[values.index].nunique() - 1
    return {name for name, (sum_, df) in evidence.items() if df and chdtrc(df, sum_) < _BY_CHANCE}


def _tables(paths: Sequence[Path]) -> Iterator[tuple[str, Table, dict[str, float]]]:
    """Each site's name and table, and the factor that converts each column."""
    seen: dict[str, Path] = {}
    for name, source in (site for path in paths for site in find_sites(path).items()):
        if seen.setdefault(name, source) is not source:
            raise InputError(f"{seen[name]} and {source} are both the site {name!r}. Keep one.")
        if source.is_dir():
            settings = Settings.read(source)
            factors = {column: each.multiply for column, each in settings.variables.items()}
            table = Dataset.read(source, settings).table
            if isinstance(table, ByVisit):
                factors = {at: factors[each] for each in factors for at in table.columns_of(each)}
            yield name, table, factors
        else:
            table = read_table(source)
            yield name, table, {c: 1 for c, times in Counter(table.columns).items() if times == 1}


def _summary(table: Table, column: str, factor: float) -> Summary:
    try:
        numbers = table.numbers(column)
        if len(pd.unique(numbers)) > MOST_LEVELS + 1:
            # The ids 1.1 and 1.10 are one number, but two people.
            summary, spelt = _of_numbers(numbers, factor, ()), table.codes(column)
            kept = ~np.isnan(numbers) & ~np.isin(numbers, summary.missing)
            return replace(summary, n_distinct=len(np.unique(spelt[kept])))
    except InputError:
        numbers = None
    counts = Counter(table.labels(column).tolist())
    del counts[""]
    n, few = counts.total(), counts if len(counts) <= MOST_LEVELS else Counter[str]()
    words = [label for label in counts if not readings(label)]
    if not counts:
        return Summary("blank", 0, 0)
    if any(map(looks_like_a_date, words[:MOST_LEVELS])):
        return Summary("date", n, len(counts))
    # Where the words are a file's labels of its codes, the column is a category.
    if len(words) > _MOST_STRAY_WORDS or len(counts) - len(words) <= (MOST_LEVELS if words else 0):
        return Summary("text", n, len(counts), few)
    try:
        return _of_numbers(table.numbers(column, words), factor, tuple(words), few)
    except InputError:
        return Summary("unclear", n, len(counts))


def _of_numbers(
    numbers: Floats, factor: float, words: tuple[Value, ...], counts: Counter[str] | None = None
) -> Summary:
    codes: tuple[int, ...] = ()
    while (found := missing_code(numbers[~np.isin(numbers, codes)], 1))[1]:
        codes += (found[0],)
    present = numbers[~np.isnan(numbers) & ~np.isin(numbers, codes)] * factor
    return Summary(
        "number",
        len(present),
        len(np.unique(present)),
        counts or Counter(),
        words + codes,
        float(present.std()),
        float(present.min()),
        float(present.max()),
    )
