"""The people whom an operation reads."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar, cast

import numpy as np

from trialweave_numerics.interactions import Ridge
from trialweave_numerics.samples import Sample
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.outcomes.continuous import person_part
from trialweave_protocol.wire import Flags, Floats, Integers

Result = TypeVar("Result")
_CHOICES = "choices"
_PER_PERSON = (
    "people",
    "arm",
    "outcome",
    "event",
    "competing",
    "cluster",
    "stratum",
    "lot",
    "chance",
)


class Bulky:
    """Something remembered that is as large as the covariates, and quick to make again."""


@dataclass(frozen=True)
class Cohort:
    """A row is one person. An operation gets them in the order of their lots, not of the file."""

    rows: CohortDefinition
    people: Integers  # positions in the site's file
    arm: Integers  # 0 for the control; in a target population 0 throughout, as is the outcome
    outcome: Floats  # of a survival outcome, the time
    covariates: Floats
    event: Flags  # of a binary or survival outcome; of a count or a level, whether it is above 0
    cluster: Integers  # each person is their own where the rows name no cluster
    stratum: Integers
    # Uniform from 0 to 1, by a keyed hash of the person's own row, or of their cluster. For folds.
    lot: Floats
    chance: Floats  # of arm 1, from the plan or from released counts, and so safe in a steered sum
    competing: Flags  # whose time is that of a competing event. Their `event` is false
    exposure: Floats | None = None  # the time at risk, where a count has one
    weight: Floats | None = None  # where the rows name sampling weights
    # Of a repeated outcome, people × `rows.visits`, with NaN where one was missed. `outcome` is one
    # of its columns.
    visits: Floats | None = None
    # Noise that the gate adds to the outcomes of people who stand for many, once they are weighted
    # or others are imputed from them. Only a fixed request has it.
    shift: Floats | None = None
    # By arm, the people who were randomised but lack the outcome, and those who lack a covariate.
    lost: tuple[int, ...] = ()
    incomplete: tuple[int, ...] = ()
    totals: tuple[float, ...] = ()  # of the outcome by arm, the incomplete people included
    uncollected: tuple[str, ...] = ()  # the covariates and visits that the whole trial is without
    repeats: tuple[int, int] = (0, 0)  # in the site's file: of rows beyond chance, and of ids
    factors: Mapping[str, float] = field(default_factory=dict)  # by which the site converts units
    names: Mapping[str, str] = field(default_factory=dict)  # the site's one for each visit's column
    shown: tuple[int, ...] = ()  # as its overview has them
    trial: str = ""  # its name among the plan's trials, which is not known in an opening answer
    room: int = 0  # for figures about the outcome in this answer, beyond the overall row
    # Those who were randomised but lack the outcome, which is NaN for them. None if there are none,
    # or if the plan ignores them. Their clusters and strata are numbered as the cohort's are.
    unobserved: "Cohort | None" = None
    # These two follow from its overview: the arms whose `unobserved` get a pseudo-outcome, and how
    # many people each one with an outcome then stands for.
    restored: tuple[int, ...] = ()
    weighting: float = 1.0
    recorded: "Cohort | None" = (
        None  # where `outcome` holds pseudo-outcomes, the people before that
    )
    memory: dict[Hashable, Any] = field(default_factory=dict, compare=False)
    _of_covariates: dict[Hashable, Any] = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        return len(self.people)

    @property
    def _per_person(self) -> list[str]:
        optional = "exposure", "weight", "visits", "shift"
        return [*_PER_PERSON, *(name for name in optional if getattr(self, name) is not None)]

    @property
    def earlier(self) -> Floats:
        """People × the visits before the chosen one. Most outcomes have none."""
        if self.visits is None or self.rows.outcome is None:
            return np.empty((len(self), 0))
        return self.visits[:, : list(self.rows.visits).index(self.rows.outcome.at or "")]

    def take(self, kept: Flags | Integers | slice) -> Self:
        each: dict[str, Any] = {name: getattr(self, name)[kept] for name in self._per_person}
        if isinstance(kept, slice):
            covariates = self.covariates[kept]
        else:
            # Column by column, so that each one's values stay together.
            places = np.flatnonzero(kept) if kept.dtype == bool else kept
            covariates = self.covariates.T.take(places, axis=1).T
        each |= {"memory": {}, "_of_covariates": {}}
        return replace(self, covariates=covariates, unobserved=None, recorded=None, **each)

    def randomised(self) -> "Cohort":
        """These people, and after them the `unobserved`."""
        if not (others := self.unobserved):
            return self
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(others, name)])
            for name in (*self._per_person, "covariates")
        }
        return replace(self, unobserved=None, memory={}, _of_covariates={}, **joined)

    def everyone(self) -> "Cohort":
        """With the `unobserved` of the `restored` arms, all in the order of their lots."""
        if not self.unobserved:
            return self
        return replace(self.remember(_everyone), trial=self.trial, room=self.room)

    def places_in_everyone(self) -> Integers:
        """Of those people, among the `randomised`."""
        whole = self.randomised()
        order = np.argsort(whole.lot, kind="stable")
        return order[(whole.observed | np.isin(whole.arm, self.restored))[order]]

    @property
    def observed(self) -> Flags:
        """Who has the outcome."""
        return ~np.isnan(self.outcome)

    def split(self) -> Self:
        """The reverse of `randomised`."""
        if (observed := self.observed).all():
            return self
        return replace(self.take(observed), unobserved=self.take(~observed))

    def remember(self, compute: Callable[..., Result], *arguments: Hashable) -> Result:
        """`compute(self, *arguments)`, worked out once for these people. A restart forgets it."""
        key = compute, arguments
        if key not in self.memory:
            self.memory[key] = compute(self, *arguments)
        return self.memory[key]

    @property
    def choices(self) -> dict[Hashable, Any]:
        """The part of the memory that stands when the gate tries another outcome for one person.

        It is for what owes nothing to the outcomes, and for terms found on shifted ones.
        """
        return cast(dict[Hashable, Any], self.memory.setdefault(_CHOICES, {}))

    def with_outcomes(self, **changed: Any) -> Self:
        return replace(self, memory={_CHOICES: dict(self.choices)}, **changed)

    def with_covariates(self, covariates: Floats) -> Self:
        return replace(self, covariates=covariates, memory={}, _of_covariates={})

    @property
    def of_covariates(self) -> dict[Hashable, Any]:
        """A memory for what follows from the covariates and arms, whatever the outcomes become.

        Analyses of the same people share it.
        """
        # The arrays are kept with it, so that no others can come to have their identities.
        arrays = self.covariates, self.arm
        kept = self._of_covariates.setdefault(tuple(map(id, arrays)), (arrays, {}))
        return cast(dict[Hashable, Any], kept[1])

    def ridge_on(self, *columns: Hashable) -> Ridge:
        ridge: Ridge = self.of_covariates.setdefault((Ridge, columns), Ridge())
        self._shed_ridges(but=ridge)
        return ridge

    def _shed_ridges(self, but: Ridge | None = None) -> None:
        for each in self.of_covariates.values():
            if isinstance(each, Ridge) and each is not but:
                each.columns = None

    def shed(self) -> None:
        """Forget what is `Bulky`, unless it took the filling of gaps, which is slow."""
        self._shed_ridges()
        for memory in self.memory, self.of_covariates:
            for key, value in list(memory.items()):
                if isinstance(value, Bulky) and not (self.rows.completes or self.has_gaps):
                    del memory[key]
                elif key == (_everyone, ()):
                    value.shed()

    @cached_property
    def treated(self) -> Flags:
        return self.arm == 1

    @cached_property
    def treatment(self) -> Floats:
        return self.treated.astype(np.float64)

    @property
    def sizes(self) -> Integers:
        return np.bincount(self.arm, minlength=self.rows.arms)

    @property
    def has_gaps(self) -> bool:
        if "gaps" not in (kept := self.of_covariates):
            kept["gaps"] = np.isnan(self.covariates.sum())
        return bool(kept["gaps"])

    def cells(self, place: int) -> Integers:
        """Each person's level × arms + arm, of the category at that place. Blanks come last."""
        level = np.fmin(self.covariates[:, place], self.rows.levels[place]).astype(np.intp)
        return level * self.rows.arms + self.arm

    def level_table(self, place: int) -> Integers:
        """People by level and arm, with a last row for the blanks."""
        shape = self.rows.levels[place] + 1, self.rows.arms
        if (key := ("table", place, shape)) not in (kept := self.of_covariates):
            kept[key] = np.bincount(self.cells(place), minlength=math.prod(shape)).reshape(shape)
        return np.array(kept[key])

    def level_counts(self, place: int) -> Integers:
        return self.level_table(place)[:-1].sum(axis=1)

    @property
    def summands(self) -> Floats:
        """What each person adds to their arm's total of the outcome."""
        return self.rows.kind.summand(self.outcome, self.event)

    def shifted(self, values: Floats) -> Floats:
        return values if self.shift is None else values + self.shift

    def part_in(self, values: Floats) -> float:
        """How far one person moves a sum of these pseudo-outcomes, or of their residuals."""
        if part := self.rows.scale.part:
            return part * self.weighting
        if not self.rows.kind.is_whole:
            return person_part(values)
        times = np.ones(0) if self.exposure is None else self.exposure[self.observed]
        time = float(times.mean()) if len(times) else 1.0
        return self.rows.kind.person_part(values * time) / time

    @property
    def seed(self) -> int:
        """For a learner's random choices. It follows from everyone's rows, so not for steering."""
        return int(self.lot.sum() % 1 * 2**31)

    def follow_up(self) -> Integers:
        """By arm, the people followed to the horizon, and then those censored before it."""
        followed = self.outcome >= (self.rows.model.horizon or 0)
        groups = followed, ~followed & ~self.event & ~self.competing
        return np.concatenate([np.bincount(self.arm[g], minlength=self.rows.arms) for g in groups])

    def folds(self, count: int) -> Integers:
        return (self.lot * count).astype(np.intp)

    def columns(self, out: Floats | None = None) -> Floats:
        """A column per term of the rows."""
        return self.rows.expand(self.covariates, out)

    def sample(self) -> Sample:
        return Sample(self.covariates, self.rows.levels, self.treatment, self.outcome, self.chance)


def _everyone(cohort: Cohort) -> Cohort:
    people = cohort.randomised().take(cohort.places_in_everyone())
    starts = np.diff(people.cluster, prepend=people.cluster[:1]) != 0
    return replace(people, cluster=np.cumsum(starts))


@dataclass(frozen=True)
class SiteCohort(Cohort):
    """The people of several trials at one site, one trial after another."""

    trials: dict[str, Cohort] = field(default_factory=dict)

    @classmethod
    def of(cls, trials: dict[str, Cohort], **fields: Any) -> Self:
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(each, name) for each in trials.values()])
            for name in (*next(iter(trials.values()))._per_person, "covariates")
            if name != "shift"  # which each trial adds to its own pseudo-outcomes
        }
        return cls(rows=next(iter(trials.values())).rows, trials=trials, **joined, **fields)

    def places(self, trial: str) -> slice:
        start = sum(map(len, list(self.trials.values())[: list(self.trials).index(trial)]))
        return slice(start, start + len(self.trials[trial]))
