"""The baseline tables, from the coarsened figures that each trial gave by arm."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trialweave.checks.results import Checks, Figure, Group
from trialweave.report.formats import Shown, decimals_for, number, percent
from trialweave.report.parts import LONG, Part
from trialweave.report.tables import Aside, Table

_MOST_BY_TRIAL = 6  # columns; tables/tidy-baseline.csv has them all
_ABSENT = "–"
COARSE = (
    "Except under the open policy, sites round these figures, add noise of a few people and draw "
    "in a few far values, so 0% means none or few. A dash was not released."
)
_RARE = 0.01


class Summary(NamedTuple):
    mean: float
    sd: float  # NaN for a share
    missing: float


class Column:
    """Several groups' people together."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self._figures: dict[tuple[str, str | None, bool], list[tuple[int, Figure]]] = {}
        for group in groups:
            for figure in group.figures:
                key = figure.variable, figure.level, figure.outcome
                self._figures.setdefault(key, []).append((group.n, figure))

    @property
    def size(self) -> str:
        n = number(sum(group.n for group in self.groups))
        return n if all(each.exact for each in self.groups) else Shown(f"≈{n}", n.numbers[""])

    def keys(self, outcome: bool = False) -> list[tuple[str, str | None]]:
        """Variables and levels, with a variable's levels together."""
        keys = [(name, level) for name, level, kind in self._figures if kind == outcome]
        order = list(dict.fromkeys(name for name, _ in keys))
        return sorted(keys, key=lambda key: order.index(key[0]))

    def summary(self, name: str, level: str | None, outcome: bool = False) -> Summary | None:
        figures = self._figures.get((name, level, outcome), [])
        known = [(n * (1 - each.missing), each) for n, each in figures]
        if not (total := sum(n for n, _ in known)):
            return None
        mean = sum(n * each.mean for n, each in known) / total
        squares = sum(n * ((each.sd or 0) ** 2 + (each.mean - mean) ** 2) for n, each in known)
        sd = math.sqrt(squares / total) if level is None else math.nan
        return Summary(mean, sd, 1 - total / sum(n for n, _ in figures))

    def cell(self, name: str, level: str | None, outcome: bool = False) -> str:
        if (summary := self.summary(name, level, outcome)) is None:
            return Shown(_ABSENT)
        if level is not None:
            return _share(summary.mean)
        decimals = decimals_for(summary.sd / 3)
        mean, sd = number(summary.mean, decimals), number(summary.sd, decimals)
        return Shown(f"{mean} ({sd})", summary.mean, sd=summary.sd)

    def missing(self, name: str, level: str | None) -> str:
        summary = self.summary(name, level)
        return _share(summary.missing) if summary else Shown(_ABSENT)


def _share(share: float) -> Shown:
    """In a large trial, what rounds to 0% or 100% may be many people."""
    return percent(share, 2 if 0 < round(min(share, 1 - share), 4) < _RARE else 0)


def randomised(checks: Checks, arm: str | None = None, trial: str | None = None) -> Column:
    groups = [each for each in checks.baseline if each.role in ("trial", "pool")]
    return Column([g for g in groups if arm in (None, g.arm) and trial in (None, g.trial)])


def spread_of(checks: Checks, name: str) -> Summary | None:
    return randomised(checks).summary(name, None)


def baseline_parts(checks: Checks, analysis: str, analysed: int) -> Iterator[Part]:
    everyone = randomised(checks)
    if not everyone.keys():
        return
    columns = {arm.title(): randomised(checks, arm) for arm in ("treated", "control")}
    columns["All"] = everyone
    for arm in "treated", "control":
        if groups := [g for g in checks.baseline if (g.role, g.arm) == ("observational", arm)]:
            columns[f"Observational, {arm}"] = Column(groups)
    rows = [["People", *(column.size for column in columns.values())]]
    keys = everyone.keys()
    for index, (name, level) in enumerate(keys):
        rows.append([_label(name, level), *(each.cell(name, level) for each in columns.values())])
        last = index + 1 == len(keys) or keys[index + 1][0] != name
        lacking = [each.missing(name, level) for each in columns.values()]
        if last and set(lacking) - {"0%", _ABSENT}:
            rows.append([Aside(f"{name} missing"), *lacking])
    described = sum(group.n for group in checks.baseline if group.role != "target")
    rest = f", as trials described them ({analysed:,} were analysed)" * (described != analysed)
    caption = f"The people of the analysis {analysis}{rest}. {COARSE}"
    yield Part("Baseline characteristics", Table(["Variable", *columns], rows), caption)
    yield from _by_trial(checks, keys, analysis)


def _by_trial(checks: Checks, keys: list[tuple[str, str | None]], analysis: str) -> Iterator[Part]:
    trials = dict.fromkeys(group.trial for group in randomised(checks).groups)
    if len(trials) < 2:
        return
    # A category's first level follows from the others.
    firsts = {name: level for name, level in reversed(keys) if level is not None}
    telling = [(name, level) for name, level in keys if level is None or level != firsts[name]]
    shown, rows = telling[:_MOST_BY_TRIAL], []
    for trial in trials:
        column = randomised(checks, trial=trial)
        rows.append([trial, column.size, *(column.cell(*key) for key in shown)])
    table = Table(["Trial", "People", *(_label(*key) for key in shown)], rows)
    rest = " The other variables are in tables/tidy-baseline.csv." * (len(telling) > len(shown))
    caption = f"Both arms together, in the analysis {analysis}.{rest}"
    yield Part("Baseline characteristics by trial", table, caption, len(rows) > LONG)


def _label(name: str, level: str | None) -> str:
    return f"{name}, mean (SD)" if level is None else f"{name}: {level}"
