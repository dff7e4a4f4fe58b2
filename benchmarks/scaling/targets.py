"""The speed targets, checked against the cells that have been timed."""

import math
from typing import NamedTuple

from scaling.cells import EARLIER, LARGE, LONG, MANY, TENFOLD, USUAL, Cell
from trialweave_numerics.cores import usable_cores


class Check(NamedTuple):
    target: str
    figure: str
    met: bool | None  # None where no cell has measured it


def checks(timed):
    """`timed` has the figures of each cell that was tried."""
    cores, million = usable_cores(), Cell("defaults", LONG)
    predictions = [cell for cell in timed if cell.job.startswith("predict")]

    def figures(cells, key, unit=1):
        return {cell: _figure(timed[cell], key) / unit for cell in cells if cell in timed}

    def ratios(pairs, key):
        return {
            cell: _figure(timed[cell], key) / timed[other][key]
            for cell, other in pairs
            if cell in timed and timed.get(other, {}).get("status") == "ok"
        }

    def growth(what, key):
        ours = [cell for cell in timed if cell.route in EARLIER]
        tenths = {whole: tenth for tenth, whole in TENFOLD[what]}
        return ratios(
            ((c, c._replace(shape=tenths[c.shape])) for c in ours if c.shape in tenths), key
        )

    def beside_earlier(cells):
        return ratios(((cell, cell._replace(route=EARLIER[cell.route])) for cell in cells), "wall")

    large = [Cell("defaults", shape, route) for shape in LARGE for route in EARLIER]
    small = [Cell("demo"), Cell("ist"), *(Cell("cate", USUAL, route) for route in EARLIER)]
    held = {c: peak / (8 * math.prod(c.shape)) for c, peak in figures(large, "memory").items()}

    def idle(cell):
        return max(0, 100 - 100 * timed[cell].get("cpu", 0) / _figure(timed[cell], "wall") / cores)

    busy = {cell: idle(cell) for cell in (million, Cell("defaults", MANY)) if cell in timed}
    return [
        _at_most("`--help`", 0.3, " s", figures([Cell("help")], "wall")),
        _at_most("IST's three analyses", 20, " s", figures([Cell("ist")], "wall")),
        _at_most("IST's three analyses", 6, " rounds", figures([Cell("ist")], "rounds")),
        _at_most("A million rows, three analyses", 60, " s", figures([million], "wall")),
        _at_most("A million rows, three analyses", 2, " GB", figures([million], "memory", 1e9)),
        _at_most("`predict`, a million profiles", 10, " s", figures(predictions, "wall")),
        *(
            _at_most(f"Ten times the {what}: {cost}", 12, " times", growth(what, key))
            for what in TENFOLD
            for cost, key in (("time", "wall"), ("memory", "memory"))
        ),
        _at_most("100 covariates: time over 0.1.0's", 0.333, " times", beside_earlier(large)),
        _at_most("100 covariates: memory over the data's", 2.5, " times", held),
        _at_most("Small runs: time over 0.1.0's", 1, " times", beside_earlier(small)),
        _at_most(f"Idle share of {cores} cores, three analyses", 30, "%", busy),
    ]


def _figure(figures, key):
    """A cell that failed or was stopped meets no target."""
    return figures[key] if figures["status"] == "ok" else float("inf")


def _at_most(subject, limit, unit, values):
    target = f"{subject}: at most {limit:g}{unit}"
    if not values:
        return Check(target, "not timed", None)

    def text(cell):
        figure = "unfinished" if values[cell] == float("inf") else f"{values[cell]:.3g}{unit}"
        return figure if len(values) == 1 else f"{figure} (`{cell}`)"

    missed = [cell for cell, value in values.items() if value > limit]
    shown = ", ".join(map(text, missed or [max(values, key=values.get)]))
    if len(values) > 1:
        shown = f"{len(missed) or 'worst'} of {len(values)}: {shown}"
    return Check(target, shown, not missed)
