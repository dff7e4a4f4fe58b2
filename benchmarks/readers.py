"""Time and memory of reading a synthetic CSV into numbers and levels, beside `pandas.read_csv`.

    python benchmarks/readers.py [--cells 20000000]

Each reading has a fresh process, and the quickest of three in a row is shown, since a virtual
machine is slow to hand over memory at first. Time is CPU time, and memory is the peak above that
of the imports.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from trialweave_tables import read_table

LEVELS = ["low", "middle", "high"]
REMARKS = ["seen at home", "nausea, then a headache", 'said "much better"', "moved to Málaga", ""]


class Style(NamedTuple):
    width: int = 100
    kinds: tuple[str, ...] = ("level", "number", "number", "number", "number")  # in turn
    used: int | None = None  # of the columns, if not all
    places: int = 4
    missing: float = 0
    separator: str = ","
    quoting: str = "none"
    footer: str = ""

    @property
    def mark(self):
        return "," if self.separator == ";" else "."

    def names(self, n_columns):
        return [f"{self.kinds[index % len(self.kinds)]}{index}" for index in range(n_columns)]


STYLES = {
    "100 columns": Style(),
    "Long, 5 columns": Style(width=5),
    "Wide, 1,000 columns": Style(width=1000),
    "As R saves it, with 5% `NA`": Style(places=13, missing=0.05, quoting="needed"),
    "Decimal commas": Style(separator=";"),
    "Ids, text and dates, 20 columns": Style(
        20, ("id", "level", "date", "number", "text", "number"), places=1, quoting="needed"
    ),
    "5 of 100 columns used": Style(used=5),
    "5 of R's 100 columns used": Style(used=5, places=13, missing=0.05, quoting="needed"),
    "Not clean: 100 columns and a footnote": Style(footer="Source: the trial office\n"),
}


def write(path, n_rows, style):
    random = np.random.default_rng(0)
    makers = {
        "number": lambda: random.normal(50, 10, n_rows).round(style.places),
        "level": lambda: random.choice(LEVELS, n_rows),
        "text": lambda: random.choice(REMARKS, n_rows),
        "date": lambda: np.datetime64("2020-01-01") + random.integers(1500, size=n_rows),
        "id": lambda: np.char.add("P", random.permutation(n_rows).astype(str)),
    }
    columns = {
        name: pa.array(makers[kind_of(name)](), mask=random.random(n_rows) < style.missing)
        for name in style.names(style.width)
    }
    options = {"delimiter": style.separator, "quoting_style": style.quoting, "null_string": "NA"}
    csv.write_csv(pa.table(columns), path, csv.WriteOptions(**options))
    path.write_bytes(path.read_bytes().replace(b".", style.mark.encode()) + style.footer.encode())


def kind_of(name):
    return name.rstrip("0123456789")


def ours(path, names, style, told="numbers"):
    numbers = [name for name in names if kind_of(name) == "number"]
    table = read_table(path, names, only=True, **{told: numbers})
    for name in names:
        if kind_of(name) == "number":
            table.numbers(name)
        elif kind_of(name) == "level":
            table.classify(name, [[each] for each in LEVELS])
        else:
            table.view(name).column.cells.factorize()


def without_units(path, names, style):
    """As for variables that a site.toml gives no `unit`, whose spelling a plan may yet need."""
    ours(path, names, style, told="undecided")


def pandas(path, names, style):
    frame = pd.read_csv(path, usecols=names, sep=style.separator, decimal=style.mark)
    for name in names:
        if kind_of(name) != "number":
            frame[name].factorize()


def measure(reader, *arguments):
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    reader(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, (peak - before) / 1000


def apart(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=20_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print("| File | MB | pandas | trialweave | With no `unit` |\n" + "| --- " * 5 + "|")
    with TemporaryDirectory() as folder:
        path = Path(folder, "site.csv")
        for title, style in STYLES.items():
            apart(write, path, given.cells // style.width, style)
            arguments = path, style.names(style.used or style.width), style
            (base, memory), *costs = (
                min(apart(measure, reader, *arguments) for _ in range(given.repeats))
                for reader in (pandas, ours, without_units)
            )
            cells = [f"{path.stat().st_size / 1e6:.0f}", f"{base:.2f} s, {memory:.0f} MB"]
            cells += [f"{seconds / base:.2f} times, {size:.0f} MB" for seconds, size in costs]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
