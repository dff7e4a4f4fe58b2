"""A baseline table and the integrity checks of one analysis."""

from functools import cached_property
from typing import Literal

from trialweave.analyses.results import Estimate
from trialweave_protocol.suspicions import Check
from trialweave_protocol.wire import Wire

Role = Literal["trial", "pool", "target", "observational"]
SMALL_TRIALS = "Small trials"  # the name of those that are described only together

CHECKS: dict[Check, str] = {
    "scale": "Each number is on the same scale at every site",
    "codes": "No site has reversed the codes of treatment, outcome or a category",
    "duplicates": "No site repeats rows or ids, and no two hold the same people",
    "range": "Numbers lie in the plan's range, and none looks like an undeclared missing code",
    "missing": "Every site has each variable; few people lack the outcome, as many in each arm",
    "balance": "The arms are alike at baseline, and of the planned sizes",
}


class Figure(Wire):
    """Blurred, and in the variable's own unit."""

    variable: str
    level: str | None = None  # of a category, or "event"; `mean` is then a share
    outcome: bool = False
    mean: float
    sd: float | None = None
    missing: float = 0  # the share of the people analysed who lack the variable
    count: int | None = None  # at the level. It may be negative, so that sums of them are fair


class Group(Wire):
    """A column of the baseline table."""

    trial: str
    role: Role
    arm: str  # control, treated or all; in a network, its name
    n: int
    exact: bool  # whether n is
    figures: list[Figure]  # without those that rest on too few people
    lacking: dict[str, int] = {}  # by covariate, for those that some trial's people clearly lack

    @cached_property
    def by_variable(self) -> dict[str, dict[tuple[str | None, bool], Figure]]:
        """And then by level, and whether it is the outcome."""
        figures: dict[str, dict[tuple[str | None, bool], Figure]] = {}
        for figure in self.figures:
            figures.setdefault(figure.variable, {})[figure.level, figure.outcome] = figure
        return figures


class Flow(Wire):
    """By arm, the control first, over the trials analysed and those that lost a whole arm."""

    trials: list[str]
    randomised: tuple[int, ...]
    with_outcome: tuple[int, ...]  # exact, unless they are a subgroup's
    analysed: tuple[int, ...]
    subgroup: bool  # if so, `with_outcome` is without those who lack a needed covariate
    noise: float  # the standard deviation of a count that is blurred
    uncompared: tuple[int, ...] = ()  # who have the outcome, in an arm that could not be compared
    allowed_for: bool = False  # whether the people with no outcome count all the same
    dropouts: tuple[int, ...] = ()  # of the `analysed`, who lack a repeated outcome's chosen visit

    @property
    def completers(self) -> tuple[int, ...]:
        """The people analysed who have the outcome."""
        dropouts = self.dropouts or (0,) * len(self.analysed)
        return tuple(n - m for n, m in zip(self.analysed, dropouts, strict=True))


class CompetingEvents(Wire):
    """The shares of two arms that were seen to have one, compared within the large trials."""

    arms: tuple[str, str]  # treated and control; in a network, their names
    risks: tuple[float, float]
    difference: Estimate  # the first less the second
    either: tuple[float, float]  # the shares that had an event of either kind


class Gaps(Wire):
    """How many of a trial's people lack each variable."""

    trial: str
    randomised: int
    outcome: int
    covariates: dict[str, int] = {}  # of those who have the outcome
    uncollected: list[str] = []


class Finding(Wire):
    check: Check
    trials: list[str]
    variable: str | None = None
    fatal: bool = False  # whether it failed the analysis
    message: str


class Checks(Wire):
    baseline: list[Group] = []
    flow: Flow | None = None
    competing: list[CompetingEvents] = []
    missing: list[Gaps] = []  # empty if nothing evidently is
    findings: list[Finding] = []
    checked: list[str] = []
    unchecked: dict[str, str] = {}  # the reason, by trial
