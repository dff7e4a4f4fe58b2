"""Reading sample files, as --local finds them, and summing up each column for a draft."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Floats
from trialweave_site.checks.values import missing_code
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.settings import Settings
from trialweave_site.simulated import find_sites
from trialweave_tables import Table, read_table
from trialweave_tables.cells import Value, readings
from trialweave_tables.dates import looks_like_a_date
from trialweave_tables.summaries import MOST_LEVELS, Summary

_MOST_STRAY_WORDS = 5


def read_samples(paths: Sequence[Path]) -> Iterator[tuple[str, dict[str, Summary]]]:
    """Each site's name and columns. One file at a time is in memory."""
    seen: dict[str, Path] = {}
    for name, source in (site for path in paths for site in find_sites(path).items()):
        if seen.setdefault(name, source) is not source:
            raise InputError(f"{seen[name]} and {source} are both the site {name!r}. Keep one.")
        if source.is_dir():
            settings = Settings.read(source)
            dataset = Dataset.read(source, settings)
            yield (
                name,
                {
                    column: _summary(dataset.table, column, variable.multiply)
                    for column, variable in settings.variables.items()
                },
            )
        else:
            table = read_table(source)
            once = [column for column, times in Counter(table.columns).items() if times == 1]
            yield name, {column: _summary(table, column, 1) for column in once}


def _summary(table: Table, column: str, factor: float) -> Summary:
    try:
        numbers = table.numbers(column)
        if len(pd.unique(numbers)) > MOST_LEVELS + 1:
            return _of_numbers(numbers, factor, ())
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
    code, times = missing_code(numbers, 1)
    codes = (int(code),) if times else ()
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
