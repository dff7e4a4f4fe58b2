"""A description of a trial's people, for the baseline table and the integrity checks."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat

from trialweave_protocol.captions import Caption, level_names
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.base import (
    MOST_TRIALS,
    BlurredEstimates,
    BlurredMeans,
    FixedRequest,
    TotalRequest,
)
from trialweave_protocol.permits import Permit
from trialweave_protocol.suspicions import MISSING_CODES
from trialweave_protocol.wire import Floats, Wire

EVENT = "event"
MOST_LINKS = 6


class Item(NamedTuple):
    """A line of a baseline table: a number, a level of a category, or the outcome's event."""

    variable: str
    level: str | None = None
    outcome: bool = False

    @property
    def key(self) -> str:
        return self.variable if self.level is None else f"{self.variable}[{self.level}]"


def items_of(rows: CohortDefinition) -> list[Item]:
    items = []
    for name, covariate in rows.covariates.items():
        items += [Item(name, level) for level in covariate.level_names] or [Item(name)]
    if rows.outcome and (rows.kind.has_scale or not rows.kind.has_events):
        items.append(Item(rows.outcome.column, outcome=True))
    if rows.outcome and rows.kind.has_events:
        items.append(Item(rows.outcome.status or rows.outcome.column, EVENT, outcome=True))
    return items


def spread_figures(rows: CohortDefinition) -> int:
    """What the outcome's spread takes: a count, and a mean and SD of distances and of any times."""
    return 3 + 2 * rows.kind.has_follow_up if rows.outcome and rows.kind.has_scale else 0


class ArmFigures(Wire):
    """By covariate."""

    # Without the first level, which follows from the arm's size and would be a second look.
    levels: Annotated[
        dict[str, tuple[int, ...]], Caption("", lambda rows, key: level_names(rows, key)[1:])
    ] = {}
    numbers: Annotated[dict[str, BlurredMeans], Caption("")] = {}
    missing: Annotated[dict[str, tuple[int]], Caption("People who lack")] = {}


class Characteristics(Wire):
    """The arms' sizes and outcomes are in the standing. Dictionaries are by variable."""

    arms: tuple[ArmFigures, ...]
    distinct: Annotated[dict[str, tuple[int]], Caption("Different values")] = {}
    # Of the logarithm of the distance from the median, and after that of a survival time itself.
    spreads: Annotated[
        dict[str, BlurredMeans],
        Caption("Spread", ["log distance from the median", "log time"], leading=True),
    ] = {}
    links: Annotated[
        dict[str, BlurredEstimates], Caption("The outcome's covariance with standardised")
    ] = {}
    implausible: Annotated[dict[str, tuple[int]], Caption("People outside the plan's range")] = {}
    coded: Annotated[dict[str, tuple[int]], Caption("People with a code such as 999")] = {}
    # Where they are many, by each of `MISSING_CODES`.
    codes: Annotated[
        dict[str, tuple[int, ...]],
        Caption("People with the code", [str(code) for code in MISSING_CODES]),
    ] = {}
    repeats: Annotated[tuple[int, int], Caption("Repeated", ["rows, beyond chance", "ids"])]


class Characterise(FixedRequest[Characteristics]):
    operation = "characterise"
    briefly = "A baseline table by arm, and checks of the data"
    answer = Characteristics
    portion = 0.25
    discloses = (
        "For the baseline table and the integrity checks, all blurred: each covariate's mean and "
        "standard deviation, or its levels' counts, by arm; each number's typical spread; how "
        "many values are missing, out of range or a code such as 999; how many rows and ids "
        "repeat. For every 40 people, one more figure about the outcome: its spread, and how it "
        f"goes with up to {MOST_LINKS} covariates."
    )

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        by_arm = sum(max(levels, 3) for levels in rows.levels)
        return rows.arms * by_arm + len(rows.numbers) * (len(MISSING_CODES) + 5) + 2

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        if rows.outcome is None:
            return 0
        spread = spread_figures(rows) * (spread_figures(rows) <= room)
        links = min(room - spread, len(rows.covariates), MOST_LINKS)
        return spread + links + bool(rows.outcome.range)


class Yardstick(Wire):
    """A number's usual mean and standard deviation, which set the noise on its sums."""

    mean: float
    sd: PositiveFloat
    spread: PositiveFloat  # the typical distance from the median


class Figure(NamedTuple):
    """One of the small trials' sums."""

    what: str
    variable: str = ""
    arm: int | None = None
    level: int = 0


FURTHEST = 4.0  # standard deviations, to which a value is held in those sums
_PARTS = {"sum": 2.0, "squares": 6.0}


class CharacteriseSmall(TotalRequest):
    operation = "characterise-small"
    briefly = "The baseline table of the small trials"
    derived = ("trials", "yardsticks")
    follows = (Characterise.operation,)
    discloses = (
        "Nothing that can be read by itself. The blurred total describes the trials that are too "
        "small to answer alone, all together: each covariate's mean and standard deviation, or "
        "its levels' counts, by arm; how many values are missing, out of range or far from the "
        "other trials'; how many rows and ids repeat."
    )

    trials: tuple[str, ...] = Field(max_length=MOST_TRIALS)  # the others add zeros
    yardsticks: dict[str, Yardstick]  # a number that has none is not summed

    def figures(self) -> list[Figure]:
        rows, figures = self.rows, [Figure("repeated rows"), Figure("repeated ids")]
        for arm in range(rows.arms):
            for name, covariate in rows.covariates.items():
                figures += [Figure("level", name, arm, i) for i in range(1, len(covariate.levels))]
                figures += [Figure(what, name, arm) for what in _PARTS if name in self.yardsticks]
                figures += [Figure("missing", name, arm)] * (not rows.complete)
        for name, number in rows.numbers.items():
            figures += [Figure("implausible", name)] * bool(number.range)
            if name in self.yardsticks:
                figures += [Figure(what, name) for what in ("far", "vast", "minute")]
        return figures

    def parts(self) -> Floats:
        return np.array([_PARTS.get(figure.what, 1.0) for figure in self.figures()])

    def about_outcome(self) -> int:
        outcome = self.rows.outcome
        return sum(figure.variable == outcome.column for figure in self.figures()) if outcome else 0


def checks_of(permits: Sequence[Permit]) -> list[Permit]:
    """A description of each population that one analysis reads: its trials, and any others."""
    populations: dict[tuple[bool, bool], CohortDefinition] = {}
    for permit in permits:
        populations.setdefault((not permit.rows.treatment, permit.rows.observational), permit.rows)
    checks = []
    for outside, rows in populations.items():
        first, *others = own = [permit for permit in permits if permit.rows == rows]
        sites = first.sites
        for permit in others:
            sites |= permit.sites
        shared = {"analysis": first.analysis, "rows": rows, "sites": sites}
        checks.append(Permit.of(Characterise, masked=False, settings=None, **shared))
        if not any(outside) and any(permit.masked and permit.small_trials for permit in own):
            checks.append(Permit.of(CharacteriseSmall, masked=True, settings=None, **shared))
    return checks
