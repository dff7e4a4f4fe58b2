"""Time every method, learner and reader at several sizes, and print docs/benchmarks.md's tables.

    python benchmarks/scale.py WORK [--budget MINUTES] [--only PATTERN ...]

WORK keeps the inputs, and the figures of each cell as it ends, so a second call carries on. The
exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

from scaling.bench import Bench
from scaling.cells import ordered_cells
from scaling.markdown import render, summary
from scaling.targets import checks


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("work", type=Path, help="a folder for inputs and figures")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'cate* 10x500x5 *'")
    add("--list", action="store_true", help="name the cells, in order, and time none")
    add("--again", action="store_true", help="time cells that already have figures")
    add("--budget", type=float, default=float("inf"), help="minutes, after which no cell starts")
    add("--limit", type=float, default=300, help="seconds, after which a cell is stopped")
    add("--memory", type=float, default=12, help="gigabytes, beyond which a cell is stopped")
    add("--ist", type=Path, help="a folder with IST's file for each country")
    add("--rscript", default="Rscript", help="one that has grf, dbarts, metafor and lme4")
    add("--econml", default=sys.executable, metavar="PYTHON", help="one that has EconML")
    add("--earlier", type=Path, metavar="FOLDER", help="a checkout of 0.1.0 with its .venv")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    cells = [c for c in ordered_cells() if any(fnmatch(str(c), each) for each in options.only)]
    if options.list:
        print(*cells, sep="\n")
        return 0
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    peers = options.rscript, options.econml, options.earlier and options.earlier.resolve()
    bench = Bench(work, options.limit, options.memory * 1e9, options.ist, *peers)
    record, end = work / "figures.jsonl", time.monotonic() + 60 * options.budget
    record.touch()
    known = {each["cell"]: each for each in map(json.loads, record.read_text().splitlines())}
    for cell in cells:
        name = str(cell)
        wanted = options.again or name not in known or known[name]["status"] == "absent"
        if wanted and time.monotonic() < end:
            known[name] = figures = {"cell": name, **bench.time(cell)}
            with record.open("a") as lines:
                print(json.dumps(figures), file=lines)
            print(f"{name}: {summary(figures)} {figures.get('error', '')}", file=sys.stderr)
    timed = {cell: known[str(cell)] for cell in cells if str(cell) in known}
    verdicts = checks({cell: each for cell, each in timed.items() if each["status"] != "absent"})
    print(render(cells, timed, verdicts))
    return int(any(check.met is False for check in verdicts))


if __name__ == "__main__":
    sys.exit(main())
