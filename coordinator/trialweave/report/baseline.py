"""The baseline tables, from the blurred figures that each trial gave by arm."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trialweave.checks.results import SMALL_TRIALS, Checks, Figure, Group
from trialweave.report.formats import (
    Shown,
    about,
    counted,
    decimals_for,
    listed,
    number,
    percent,
    significant,
)
from trialweave.report.parts import LONG, Part
from trialweave.report.tables import Aside, Table
from trialweave.report.words import Words

_MOST_BY_TRIAL = 6  # columns; tables/tidy-baseline.csv has them all
_ABSENT = "–"
BLURRED = (
    "Except under the open policy, each trial's counts carry noise of about one person, and its "
    "means of about one person's part, so a small trial's figures are rough."
)
_RARE = 0.01


class Summary(NamedTuple):
    mean: float
    sd: float  # NaN for a share, or where too few people have a value
    missing: float


class Column:
    """Several groups' people together."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups

    @property
    def size(self) -> str:
        n = number(sum(group.n for group in self.groups))
        return n if all(each.exact for each in self.groups) else about(n)

    def keys(self, outcome: bool = False) -> list[tuple[str, str | None]]:
        """Variables and levels, with a variable's levels together."""
        keys: dict[str, dict[tuple[str | None, bool], Figure]] = {}
        for group in self.groups:
            for name, own in group.by_variable.items():
                keys.setdefault(name, {}).update(own)
        return [(name, level) for name in keys for level, kind in keys[name] if kind == outcome]

    def summary(self, name: str, level: str | None, outcome: bool = False) -> Summary | None:
        found = ((g, g.by_variable.get(name, {}).get((level, outcome))) for g in self.groups)
        figures = [(group, each) for group, each in found if each]
        known = [(_known(group, each), each) for group, each in figures]
        if (total := sum(n for n, _ in known)) <= 0:
            return None
        # Counts are added before they are held at zero, or a rare level would seem commoner.
        mean = sum(n * each.mean if each.count is None else each.count for n, each in known) / total
        spreads = [
            (n, each.sd**2 + (each.mean - mean) ** 2) for n, each in known if each.sd is not None
        ]
        among = sum(n for n, _ in spreads)
        sd = math.sqrt(sum(n * square for n, square in spreads) / among) if among > 0 else math.nan
        if level is not None:
            mean = min(max(mean, 0), 1)
        without = [group.n for group in self.silent_on(name) if name in group.lacking]
        people = sum(group.n for group, _ in figures) + sum(without)
        return Summary(mean, sd, max(1 - total / people, 0))

    def silent_on(self, name: str) -> list[Group]:
        return [group for group in self.groups if name not in group.by_variable]

    def cell(self, name: str, level: str | None, outcome: bool = False) -> str:
        if (summary := self.summary(name, level, outcome)) is None:
            return Shown(_ABSENT)
        if level is not None:
            return _share(summary.mean)
        if math.isnan(summary.sd):
            return Shown(f"{significant(summary.mean)} ({_ABSENT})", summary.mean)
        decimals = decimals_for(summary.sd / 3)
        mean, sd = number(summary.mean, decimals), number(summary.sd, decimals)
        return Shown(f"{mean} ({sd})", summary.mean, sd=summary.sd)

    def missing(self, name: str, level: str | None) -> str:
        summary = self.summary(name, level)
        return _share(summary.missing) if summary else Shown(_ABSENT)


def _known(group: Group, figure: Figure) -> float:
    return group.n - group.lacking.get(figure.variable, group.n * figure.missing)


def _share(share: float) -> Shown:
    """In a large trial, what rounds to 0% or 100% may be many people."""
    return percent(share, 2 if 0 < round(min(share, 1 - share), 4) < _RARE else 0)


def randomised(checks: Checks, arm: str | None = None, trial: str | None = None) -> Column:
    groups = [each for each in checks.baseline if each.role in ("trial", "pool")]
    return Column([g for g in groups if arm in (None, g.arm) and trial in (None, g.trial)])


def spread_of(checks: Checks, name: str) -> Summary | None:
    summary = randomised(checks).summary(name, None)
    return summary if summary and not math.isnan(summary.sd) else None


def baseline_parts(
    checks: Checks,
    analysis: str,
    words: Words,
    covariates: Sequence[str],
    order: Sequence[str] = (),
) -> Iterator[Part]:
    """`order` has a network's arms."""
    everyone = randomised(checks)
    if not (everyone.groups and (covariates or everyone.keys())):
        return
    arms = [arm for arm in order if any(group.arm == arm for group in everyone.groups)]
    if not arms:
        pair = zip(words.arms, ("treated", "control"), strict=True)
        columns = {heading: randomised(checks, arm) for heading, arm in pair}
    else:
        columns = {words.arm(arm): randomised(checks, arm) for arm in arms}
    columns["All arms" if "All" in columns else "All"] = everyone
    for arm in "treated", "control":
        if groups := [g for g in checks.baseline if (g.role, g.arm) == ("observational", arm)]:
            columns[f"Observational, {arm}"] = Column(groups)
    rows = [["People", *(column.size for column in columns.values())]]
    keys = everyone.keys()
    for index, (name, level) in enumerate(keys):
        rows.append([_label(words, name, level), *(c.cell(name, level) for c in columns.values())])
        last = index + 1 == len(keys) or keys[index + 1][0] != name
        lacking = [each.missing(name, level) for each in columns.values()]
        if last and set(lacking) - {"0%", _ABSENT}:
            rows.append([Aside(f"{words.covariate(name)} missing"), *lacking])
    caption = " ".join(
        [f"The people of the analysis {analysis}.", *_omissions(checks, covariates), BLURRED]
    )
    yield Part("Baseline characteristics", Table(["Variable", *columns], rows), caption)
    yield from _by_trial(checks, keys, analysis, words)


def _omissions(checks: Checks, covariates: Sequence[str]) -> Iterator[str]:
    """Whoever was analysed but is not in the table, or in one of its rows."""
    everyone, flow = randomised(checks), checks.flow
    single = {group.trial for group in everyone.groups if group.role == "trial"}
    rest = [trial for trial in (flow.trials if flow else checks.unchecked) if trial not in single]
    if any(group.role == "pool" for group in everyone.groups):
        rest = [trial for trial in rest if trial in checks.unchecked]
    if rest:
        people = sum(flow.completers) - sum(each.n for each in everyone.groups) if flow else 0
        whose = f", with about {counted(people, 'person', 'people')}," * (people > 0)
        yield f"It leaves out {listed(rest)}{whose} for want of a description that may be shown."
    described = dict(everyone.keys())
    if absent := [name for name in covariates if name not in described]:
        yield (
            f"It lacks {listed(absent)}. Where no trial is large enough to be described alone, a "
            "number needs a `range` in the plan."
        )
    silent: dict[tuple[str, ...], list[str]] = {}
    for name in described:
        if trials := tuple(dict.fromkeys(group.trial for group in everyone.silent_on(name))):
            silent.setdefault(trials, []).append(name)
    for trials, names in silent.items():
        yield f"For {listed(names)}, it lacks the figures of one or both arms of {listed(trials)}."


def _by_trial(
    checks: Checks, keys: list[tuple[str, str | None]], analysis: str, words: Words
) -> Iterator[Part]:
    trials = dict.fromkeys(group.trial for group in randomised(checks).groups)
    if len(trials) < 2 or not keys:
        return
    # A category's first level follows from the others.
    firsts = {name: level for name, level in reversed(keys) if level is not None}
    telling = [(name, level) for name, level in keys if level is None or level != firsts[name]]
    shown, rows = telling[:_MOST_BY_TRIAL], []
    for trial in trials:
        column = randomised(checks, trial=trial)
        rows.append([trial, column.size, *(column.cell(*key) for key in shown)])
    table = Table(["Trial", "People", *(_label(words, *key) for key in shown)], rows)
    rest = " The other variables are in tables/tidy-baseline.csv." * (len(telling) > len(shown))
    small = f" {SMALL_TRIALS} are those too small to be described alone." * (SMALL_TRIALS in trials)
    caption = f"The arms together, in the analysis {analysis}.{small}{rest} {BLURRED}"
    yield Part("Baseline characteristics by trial", table, caption, len(rows) > LONG)


def _label(words: Words, name: str, level: str | None) -> str:
    return f"{words.covariate(name)}, mean (SD)" if level is None else words.group(name, level)
