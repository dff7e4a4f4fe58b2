"""Asking each trial, and the small ones together, for a description of their people."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Failure, Steps
from trialweave.checks.flow import analysed_by_arm
from trialweave.checks.results import SMALL_TRIALS, Role
from trialweave_numerics.derivations import derive
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.characterise import (
    Characterise,
    CharacteriseSmall,
    Characteristics,
    Figure,
    items_of,
)
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.permits import Permit

_FEWEST_SUMMED = 5  # people in all the small trials, of whom fewer would show nothing but noise
_FEWEST_FOR_AN_SD = 20  # in that sum, whose noise would be most of a smaller one
_FEWEST_KNOWN = 3  # people with a value, for a share of them


class Moments(NamedTuple):
    mean: float  # a blurred share may be under 0 or over 1
    sd: float | None = None  # a share has none


class Spread(NamedTuple):
    """The typical distance from the median, leaving out people at it or in a heap."""

    logarithm: float
    variance: float


@dataclass(frozen=True)
class ArmSummary:
    n: int
    moments: dict[str, Moments] = field(default_factory=dict)  # by item's key
    lacking: Mapping[str, int] = field(default_factory=dict)  # by covariate
    units: int | None = None  # clusters, where those were randomised

    def known(self, variable: str) -> int:
        return self.n - self.lacking.get(variable, 0)

    def count_levels(self, rows: CohortDefinition, name: str, counts: Sequence[float]) -> None:
        """From those of all levels but the first."""
        if (known := self.known(name)) >= min(_FEWEST_KNOWN, max(self.n, 1)):
            levels, every = rows.covariates[name].level_names, [known - sum(counts), *counts]
            for level, count in zip(levels, every, strict=True):
                self.moments[f"{name}[{level}]"] = Moments(count / known)


@dataclass(frozen=True, eq=False)
class Description:
    """Dictionaries are by variable."""

    name: str
    role: Role
    trials: Sequence[str]
    rows: CohortDefinition
    arms: Sequence[ArmSummary]
    blur: float = 0  # the standard deviation of the noise on a count
    overview: Overview | None = None  # of a single trial
    spreads: Mapping[str, Spread] = field(default_factory=dict)
    times: Moments | None = None  # of a survival outcome, in both arms
    # With the outcome, each with its variance.
    correlations: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    repeats: Sequence[float] = (0, 0)
    implausible: Mapping[str, float] = field(default_factory=dict)
    coded: Mapping[str, float] = field(default_factory=dict)
    codes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # Of the small trials: by number and kind, the people whose values are unlike other trials'.
    strays: Mapping[tuple[str, str], float] = field(default_factory=dict)
    exact: bool = False  # whether the arms' sizes are, but for exclusions too few to be seen

    def moments(self, key: str) -> Moments | None:
        """Of the arms that gave them, together, and with the standard deviation within arms."""
        if self.rows.outcome and self.rows.kind.has_follow_up and key == self.rows.outcome.column:
            return self.times
        return _together(self.arms, key)

    @property
    def randomised(self) -> bool:
        """A target or an observational cohort is not, and is expected to differ from the trials."""
        return self.role in ("trial", "pool")

    @property
    def n(self) -> int:
        return sum(arm.n for arm in self.arms)


def _together(arms: Sequence[ArmSummary], key: str) -> Moments | None:
    given = [(arm.n, arm.moments[key]) for arm in arms if key in arm.moments and arm.n > 0]
    if not given:
        return None
    people = sum(n for n, _ in given)
    squares = sum(n * (each.sd or 0) * (each.sd or 0) for n, each in given)
    return Moments(sum(n * each.mean for n, each in given) / people, math.sqrt(squares / people))


def describe(federation: Federation) -> Steps[tuple[list[Description], dict[str, str]]]:
    """And why each other trial is not described. Only the small trials' sum takes a round."""
    roster, described = federation.roster, []
    unchecked: dict[str, str] = {}
    for permit in federation.permits:
        if permit.kind is Characterise:
            answers = yield from federation.ask(Characterise, permit)
            overviews = roster.overviews(permit.rows, permit.sites)
            unchecked |= dict.fromkeys(overviews, Code.TOO_SMALL.meaning) | answers.reasons
            for name, told in answers.given.items():
                # Analyses of the same people have the same answer.
                if (key := (Description, permit.key, name)) not in roster.memory:
                    blur = float(roster.standings[name].policy != "open")
                    roster.memory[key] = _of_trial(name, permit.rows, overviews[name], told, blur)
                described.append(roster.memory[key])
    for permit in federation.permits:
        if permit.kind is CharacteriseSmall:
            with suppress(Failure):
                described += yield from _small_trials(federation, permit)
    checked = {trial for each in described for trial in each.trials}
    return described, {
        trial: why for trial, why in sorted(unchecked.items()) if trial not in checked
    }


def _of_trial(
    name: str, rows: CohortDefinition, overview: Overview, told: Characteristics, blur: float
) -> Description:
    arms, sizes = [], overview.analysed(bool(blur))
    outcome = items_of(rows)[-1] if rows.outcome else None
    for index, (n, figures) in enumerate(zip(sizes, told.arms, strict=True)):
        if rows.networked and index not in overview.shown:
            arms.append(ArmSummary(0))
            continue
        units = overview.clusters[index] if overview.clusters else None
        arm = ArmSummary(n, lacking=_firsts(figures.missing), units=units)
        for variable, counts in figures.levels.items():
            arm.count_levels(rows, variable, counts)
        for variable, own in figures.numbers.items():
            if own.means[0] is not None:
                arm.moments[variable] = Moments(own.means[0], own.sds[0])
        if outcome and n and overview.events:
            among = overview.people[index] if overview.published else n
            arm.moments[outcome.key] = Moments(overview.events[index] / among)
        elif outcome and n:
            arm.moments[outcome.key] = Moments(overview.means[index], overview.sds[index])
        arms.append(arm)
    spreads, times, correlations = {}, None, {}
    for variable, own in told.spreads.items():
        if own.means[0] is not None:
            # People who share a value, as a teacher's pupils do, tell no more than one of them.
            spreads[variable] = Spread(own.means[0], 2 / max(told.distinct[variable][0], 1))
        if len(own.means) > 1 and own.means[1] is not None:
            times = Moments(own.means[1], own.sds[1])
    if outcome and (whole := _together(arms, outcome.key)):
        variance = whole.mean * (1 - whole.mean) if outcome.level else (whole.sd or 0) ** 2
        for variable, link in told.links.items() if variance > 0 else ():
            people = max(sum(arm.known(variable) for arm in arms), 1)
            error = 1 / people + link.covariance[0, 0] / variance
            correlations[variable] = link.values[0] / math.sqrt(variance), error
    role: Role = "observational" if rows.observational else "trial" if rows.treatment else "target"
    return Description(
        *(name, role, [name], rows, arms, blur, overview, spreads, times, correlations),
        *(told.repeats, _firsts(told.implausible), _firsts(told.coded), told.codes),
        exact=overview.exact and sizes == overview.people,
    )


def _firsts(counts: Mapping[str, tuple[int]]) -> dict[str, int]:
    return {name: count for name, (count,) in counts.items()}


def _small_trials(federation: Federation, permit: Permit) -> Steps[list[Description]]:
    rows, roster = permit.rows, federation.roster
    small = {name: each for name, each in roster.answering(permit).items() if not each.large}
    if roster.people(rows, small) < _FEWEST_SUMMED:
        return []
    summed = yield from federation.add_up(CharacteriseSmall, permit)
    request: CharacteriseSmall = derive(federation, permit)
    sums = dict(zip(request.figures(), summed.values.tolist(), strict=True))
    sizes = analysed_by_arm([*small.values()], roster.people(rows, small))
    strays = {
        (figure.variable, figure.what): count
        for figure, count in sums.items()
        if figure.what in ("far", "vast", "minute")
    }
    return [
        Description(
            *(SMALL_TRIALS, "pool", list(small), rows),
            arms=[_summed_arm(request, sums, arm, n) for arm, n in enumerate(sizes)],
            blur=float(summed.noise[0]),
            repeats=summed.values[:2].tolist(),
            implausible={f.variable: count for f, count in sums.items() if f.what == "implausible"},
            strays=strays,
            exact=all(o.exact for o in small.values())
            and sum(sizes) == sum(sum(o.people) for o in small.values()),
        )
    ]


def _summed_arm(
    request: CharacteriseSmall, sums: Mapping[Figure, float], index: int, n: int
) -> ArmSummary:
    rows = request.rows
    names = () if rows.complete else rows.covariates
    arm = ArmSummary(
        n, lacking={name: round(sums[Figure("missing", name, index)]) for name in names}
    )
    for name, covariate in rows.covariates.items():
        if covariate.levels:
            levels = range(1, len(covariate.levels))
            arm.count_levels(
                rows, name, [round(sums[Figure("level", name, index, i)]) for i in levels]
            )
        elif (usual := request.yardsticks.get(name)) and arm.known(name) >= _FEWEST_KNOWN:
            mean, square = (
                sums[Figure(w, name, index)] / arm.known(name) for w in ("sum", "squares")
            )
            sd = usual.sd * math.sqrt(max(square - mean**2, 0))
            telling = arm.known(name) >= _FEWEST_FOR_AN_SD
            arm.moments[name] = Moments(usual.mean + usual.sd * mean, sd if telling else None)
    return arm
