"""Time and memory of reading a synthetic CSV into numbers and levels, beside `pandas.read_csv`.

    python benchmarks/readers.py [--rows 200000] [--columns 100]

Each reading has a fresh process, and the quickest of three is shown. Time is CPU time, and memory
is the peak above that of the imports.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from trialweave_tables import read_table

LEVELS = ["low", "middle", "high"]
# Decimal places, the share of NA, the separator, the decimal mark, and Arrow's way of quoting.
STYLES = {
    "plain": (4, 0, ",", ".", "none"),
    "as R saves it": (13, 0.05, ",", ".", "needed"),
    "decimal commas": (4, 0, ";", ",", "none"),
}


def write(path, n_rows, n_columns, style):
    places, missing, separator, mark, quoting = STYLES[style]
    random, columns = np.random.default_rng(0), {}
    for index in range(n_columns):
        values = random.normal(50, 10, n_rows).round(places) if index % 5 else None
        values = random.choice(LEVELS, n_rows) if values is None else values
        columns[f"x{index}"] = pa.array(values, mask=random.random(n_rows) < missing)
    options = csv.WriteOptions(delimiter=separator, quoting_style=quoting, null_string="NA")
    csv.write_csv(pa.table(columns), path, options)
    path.write_bytes(path.read_bytes().replace(b".", mark.encode()))


def ours(path, names, style, mapped=False):
    known = {"undecided": names} if mapped else {"numbers": set(names) - set(names[::5])}
    table = read_table(path, names, only=True, **known)
    for index, name in enumerate(names):
        table.numbers(name) if index % 5 else table.classify(name, [[each] for each in LEVELS])


def without_units(path, names, style):
    """As for variables that a site.toml gives no `unit`, whose spelling a plan may yet need."""
    ours(path, names, style, mapped=True)


def pandas(path, names, style):
    _, _, separator, mark, _ = STYLES[style]
    frame = pd.read_csv(path, usecols=names, sep=separator, decimal=mark)
    for name in names[::5]:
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
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print(
        "| File | Columns used | pandas | trialweave | With no `unit` |" + "\n" + "| --- " * 5 + "|"
    )
    with TemporaryDirectory() as folder:
        path = Path(folder, "site.csv")
        for style in STYLES:
            apart(write, path, given.rows, given.columns, style)
            for used in dict.fromkeys([given.columns, 5]):
                arguments = path, [f"x{index}" for index in range(used)], style
                readers = pandas, ours, without_units
                turns = [
                    [apart(measure, r, *arguments) for r in readers] for _ in range(given.repeats)
                ]
                costs = [min(each) for each in zip(*turns, strict=True)]
                cells = " | ".join(
                    f"{seconds:.2f} s ({seconds / costs[0][0]:.2f}×), {size:.0f} MB"
                    for seconds, size in costs
                )
                print(f"| {style}, {path.stat().st_size / 1e6:.0f} MB | {used} | {cells} |")


if __name__ == "__main__":
    main()
