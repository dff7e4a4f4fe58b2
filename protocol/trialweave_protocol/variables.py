"""The plan's variables: the treatment, the outcome and the covariates."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PositiveFloat,
    Tag,
    model_validator,
)

from trialweave_protocol.bands import band_names
from trialweave_protocol.outcomes import KINDS
from trialweave_protocol.outcomes.repeated import MOST_VISITS
from trialweave_protocol.sections import OneOrMore, Section
from trialweave_protocol.wire import Floats
from trialweave_protocol.wording import Label, Worded, by_name

MOST_COVARIATES = 500
MOST_LEVELS = 100
MOST_ARMS = 100
# The measures that rise as an event becomes rarer.
_EVENT_FREE = ("restricted-mean-difference", "survival-difference")

Value = str | bool | int | float
Values = OneOrMore[Value]
OutcomeType = Literal["continuous", "binary", "survival", "ordinal", "count", "repeated"]


class Range(Section):
    """Numbers from `min` to `max`, both included."""

    min: float | None = Field(default=None, description="The lowest.")
    max: float | None = Field(default=None, description="The highest.")

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a range needs min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max; swap them")
        return self


def _kind_of_selection(given: Any) -> str:
    return "range" if isinstance(given, dict | Range) else "values"


Selection = Annotated[
    Annotated[Values, Tag("values")] | Annotated[Range, Tag("range")],
    Discriminator(_kind_of_selection),
]


def _pair_as_range(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given
    if len(given) != 2:
        raise ValueError("write [low, high], or { min, max }")
    return {"min": given[0], "max": given[1]}


Plausible = Annotated[
    Range | None,
    BeforeValidator(_pair_as_range, json_schema_input_type=Range | tuple[float, float]),
    Field(description="Plausible values, as [low, high] or { min, max }. Others draw a warning."),
]
ScalesDiffer = Annotated[
    bool, Field(description="True where the sites' spreads really differ many times over.")
]
Unit = Annotated[str | None, Field(description="The unit, which each site.toml must confirm.")]
Missing = Annotated[Values, Field(description="Codes that stand for a missing value.")]
Competing = Annotated[
    Values, Field(description="Values of `status` for an event that rules out the one of interest.")
]


def _require_distinct(*groups: Sequence[Value] | Range | None) -> None:
    values = Counter(str(value) for group in groups if isinstance(group, tuple) for value in group)
    for value, times in values.items():
        if times > 1:
            raise ValueError(f"{value!r} is listed twice; keep it in one place")


# Tells an editor what the validator demands.
_TWO_ARMS: dict[str, Any] = {
    "required": ["treated", "control"],
    "properties": {"treated": {"minItems": 1}, "control": {"minItems": 1}},
}


class Treatment(Worded):
    """The arms that are compared. A value listed nowhere is an error."""

    model_config = ConfigDict(json_schema_extra={"anyOf": [_TWO_ARMS, {"required": ["arms"]}]})

    column: str = Field(description="The column that holds each person's arm.")
    treated: Values = Field(default=(), description="The treated arm's value or values.")
    control: Values = Field(default=(), description="The control arm's value or values.")
    ignore: Values = Field(default=(), description="Other arms, whose people are not analysed.")
    missing: Missing = ()
    probability: float | None = Field(
        default=None, gt=0, lt=1, description="The chance of treatment; by default a trial's share."
    )
    strata: OneOrMore[str] = Field(
        default=(), description="Columns within which the chance of each arm was constant."
    )
    arms: dict[str, Values] = Field(
        default={},
        max_length=MOST_ARMS,
        description="In place of treated and control: each arm's values, the control first.",
    )
    labels: dict[str, Label] | None = Field(
        default=None, description="What the report calls each arm, by its name or value."
    )

    @model_validator(mode="after")
    def _arms_differ(self) -> Self:
        if self.arms and (self.treated or self.control):
            raise ValueError("give `arms`, or `treated` and `control`, but not both")
        for name, values in self.named.items():
            if not values:
                raise ValueError(f"the key {name!r} is required, with a value; or list the `arms`")
        if len(self.codes) < 2:
            raise ValueError("arms needs two or more, the control first")
        if self.probability and len(self.codes) > 2:
            raise ValueError(
                "probability is for two arms; without it, each trial's shares are used"
            )
        _require_distinct(*self.codes, self.ignore, self.missing)
        if self.labels:
            self.__dict__["labels"] = by_name(self.labels, self.named, "arm")
        return self

    @property
    def codes(self) -> tuple[tuple[Value, ...], ...]:
        """Each arm's values. An arm is its place here, and the control comes first."""
        return tuple(self.named.values())

    @property
    def named(self) -> dict[str, tuple[Value, ...]]:
        return self.arms or {"control": self.control, "treated": self.treated}

    def between(self, treated: str, control: str) -> "Treatment":
        """Two of the arms. The others' people are ignored."""
        arms, chance = self.named, self.probability
        others = [value for name in arms if name not in (treated, control) for value in arms[name]]
        if chance and control != next(iter(arms)):
            chance = 1 - chance
        pair = {"treated": arms[treated], "control": arms[control], "probability": chance}
        rest: dict[str, Any] = {"arms": {}, "labels": None, "ignore": (*self.ignore, *others)}
        return self.model_copy(update=pair | rest)


class Component(Section):
    """One of the events of a composite outcome."""

    column: str = Field(description="The event's column; for survival, its time.")
    status: str | None = Field(default=None, description="For survival, the column of events.")
    event: Selection = Field(description="Values, or a range, of an event.")
    no_event: Selection = Field(description="Values, or a range, of none.")
    competing: Competing = ()
    missing: Missing = ()

    @model_validator(mode="after")
    def _values_differ(self) -> Self:
        if self.competing and not self.status:
            raise ValueError("competing goes with `status`, in a survival outcome")
        _require_distinct(self.event, self.no_event, self.competing, self.missing)
        return self


# A visit is often a number, and TOML's keys are text.
_Visit = Annotated[
    str,
    BeforeValidator(
        lambda given: str(given) if type(given) in (int, float) else given,
        json_schema_input_type=str | float,
    ),
]


class Outcome(Worded):
    """What the treatment is meant to change."""

    column: str = Field(default="", description="The outcome's column; for survival, the time.")
    type: OutcomeType = Field(description="The kind of outcome.")
    status: str | None = Field(default=None, description="For survival, the column of events.")
    event: Selection | None = Field(default=None, description="Values, or a range, of an event.")
    no_event: Selection | None = Field(default=None, description="Values, or a range, of none.")
    competing: Competing = ()
    levels: tuple[Values, ...] = Field(
        default=(),
        max_length=MOST_LEVELS,
        description="An ordinal outcome's values, in rising order. An inner list merges codes.",
    )
    labels: dict[str, Label] | None = Field(
        default=None, description="By level, what the report calls it."
    )
    exposure: str | None = Field(
        default=None, description="For a count, the column of time at risk, which `unit` is of."
    )
    per: PositiveFloat | None = Field(
        default=None, description="Rates are per this much exposure, such as 365.25 days."
    )
    missing: Missing = ()
    unit: Unit = None
    clip: tuple[float, float] | None = Field(
        default=None, description="[low, high], to which a measurement or count is held."
    )
    range: Plausible = None
    scales_differ: ScalesDiffer = False
    any_of: tuple[Component, ...] = Field(
        default=(), max_length=20, description="A composite's events. `column` is then its name."
    )
    visits: dict[_Visit, str] = Field(
        default={},
        max_length=MOST_VISITS,
        validation_alias=AliasChoices("columns", "visits"),
        description="In place of `column`, if it is repeated: each visit's, in order of time.",
    )
    at: _Visit | None = Field(
        default=None, description="The visit at which effects are given; by default the last."
    )
    label: Label | None = Field(
        default=None, description="What the report calls the outcome, or its event if it has one."
    )
    better: Literal["lower", "higher"] | None = Field(
        default=None, description="Which is better for a patient. Of an event, lower means rarer."
    )

    def counts_both_events(self, measure: str) -> bool:
        """Whether the measure is of being free of the event and of competing ones."""
        return bool(self.competing) and measure in _EVENT_FREE

    def mixes_good_and_bad(self, measure: str) -> bool:
        """To be free of both discharge and death, say, is neither good nor bad."""
        return self.better == "higher" and self.counts_both_events(measure)

    def gain(self, measure: str) -> int:
        """1 where an effect above zero is good, -1 where it is bad, and 0 if that is not known."""
        if self.mixes_good_and_bad(measure):
            return 0
        sign = {"higher": 1, "lower": -1, None: 0}[self.better]
        return -sign if measure in _EVENT_FREE else sign

    @model_validator(mode="after")
    def _composite_is_coded_0_and_1(self) -> Self:
        if self.any_of:
            timed = KINDS[self.type].has_follow_up
            if not KINDS[self.type].has_events or any(bool(c.status) != timed for c in self.any_of):
                raise ValueError('any_of needs type = "binary", or "survival" and each `status`')
            coding = {"event": (1,), "no_event": (0,), "missing": ()}
            coding |= {"status": f"{self.column} event"} if timed else {}  # type: ignore[dict-item]
            coding |= {"competing": (2,) * any(each.competing for each in self.any_of)}
            if any(getattr(self, key) not in (None, (), value) for key, value in coding.items()):
                raise ValueError(
                    "status, event, no_event, competing and missing belong inside any_of"
                )
            self.__dict__.update(coding)
        return self

    @property
    def columns(self) -> list[str]:
        """Those that it is read from."""
        if self.visits:
            return list(self.visits.values())
        parts: Sequence[Component | Outcome] = self.any_of or [self]
        names = [name for part in parts for name in (part.column, part.status)]
        return [name for name in (*names, self.exposure) if name]

    @property
    def level_names(self) -> list[str]:
        return ["+".join(map(str, level)) for level in self.levels]

    @property
    def sources(self) -> list[str]:
        """What it tells of. A composite's own name is the analyst's to choose."""
        parts: Sequence[Component | Outcome] = self.any_of or [self]
        return sorted({part.column.casefold() for part in parts})

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        self.__dict__.update(KINDS[self.type].implied(self))
        for name, kind in KINDS.items():
            for key in kind.keys:
                if getattr(self, key) and key not in KINDS[self.type].keys:
                    raise ValueError(f'{key} needs type = "{name}"')
        KINDS[self.type].validate(self)
        if self.clip and self.clip[0] >= self.clip[1]:
            raise ValueError("clip must be [low, high], with low below high")
        _require_distinct(self.event, self.no_event, self.competing, *self.levels, self.missing)
        return self


class Covariate(Worded):
    """A variable measured before randomisation."""

    type: Literal["number", "category"] = Field(description="The kind of variable.")
    center: float | None = Field(
        default=None, description="Where the treatment's effect is given; by default the mean."
    )
    scale: PositiveFloat = Field(default=1.0, description="Effects are per this many units.")
    unit: Unit = None
    levels: tuple[Values, ...] = Field(
        default=(),
        max_length=MOST_LEVELS,
        description="A category's values, the reference first. An inner list merges codes.",
    )
    missing: Missing = ()
    range: Plausible = None
    scales_differ: ScalesDiffer = False
    cuts: OneOrMore[float] = Field(
        default=(),
        max_length=MOST_LEVELS - 1,
        description="Makes a category of a number: each band but the first starts at one of these.",
    )
    column: str | None = Field(
        default=None, description="The number that `cuts` divide, if it has another name."
    )
    label: Label | None = Field(default=None, description="What the report calls it.")
    labels: dict[str, Label] | None = Field(
        default=None, description="What the report calls each level, by its value."
    )

    @model_validator(mode="after")
    def _bands_are_its_levels(self) -> Self:
        if self.cuts:
            bands = tuple((name,) for name in band_names(self.cuts))
            if self.type != "category" or self.levels not in ((), bands):
                raise ValueError('cuts need type = "category", and no levels')
            self.__dict__["levels"] = bands
        elif self.column:
            raise ValueError("column goes with cuts; a site renames a column in its site.toml")
        return self

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        if self.type == "number":
            if self.levels:
                raise ValueError('levels need type = "category"')
        elif len(self.levels) < 2 or not all(self.levels):
            raise ValueError("a category needs two or more levels; the first is the reference")
        elif self.center is not None or self.scale != 1:
            raise ValueError('center and scale need type = "number"')
        elif self.range or self.scales_differ:
            raise ValueError('range and scales_differ need type = "number"')
        _require_distinct(*self.levels, self.missing)
        if self.labels:
            codes = dict(zip(self.level_names, self.levels, strict=True))
            self.__dict__["labels"] = by_name(self.labels, codes, "level")
        return self

    @property
    def level_names(self) -> list[str]:
        return ["+".join(map(str, level)) for level in self.levels]

    def cells(self, name: str) -> list[str]:
        """The names of its levels' counts. Equal names are given equal noise."""
        return [f"{name}[{level}]" for level in self.level_names]

    def terms(self, name: str) -> list[str]:
        """The names of this covariate's columns in a regression."""
        return self.cells(name)[1:] or [name]

    def expand(self, values: Floats, out: Floats | None = None) -> Floats:
        """Those columns, NaN where the value is missing."""
        columns = np.empty((max(len(self.levels) - 1, 1), len(values))) if out is None else out.T
        if self.type == "number":
            np.subtract(values, self.center or 0, out=columns[0])
            if self.scale != 1:
                columns /= self.scale
        else:
            columns[:] = values == np.arange(1, len(self.levels))[:, None]
            columns[:, np.flatnonzero(np.isnan(values))] = np.nan
        return columns.T
