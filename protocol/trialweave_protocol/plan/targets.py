"""The population that transport carries an effect to."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, PositiveFloat, Tag, model_validator

from trialweave_protocol.plan.base import Names
from trialweave_protocol.sections import Section, suggest
from trialweave_protocol.variables import Covariate, Selection

_ROUNDING = 0.02  # by which published shares may miss a total of 1


class TargetSites(Section):
    """The people at some sites who pass a filter."""

    sites: Names | None = Field(
        default=None, min_length=1, description="The sites that hold the target's people."
    )
    cohort: dict[str, Selection] = Field(default={}, description="Filters that pick them out.")
    outcomes: bool = Field(
        default=False, description="Whether these sites also take part as trials."
    )
    weights: str | None = Field(
        default=None, description="The column of sampling weights, if the target is a survey."
    )


class TargetTable(Section):
    """A published baseline table, in the covariates' own units."""

    means: dict[str, float | dict[str, float]] = Field(
        min_length=1, description="Each number's mean, and each category's shares by level."
    )
    n: int = Field(ge=2, description="The number of people that the table describes.")
    sds: dict[str, PositiveFloat] = Field(
        default={}, description="Standard deviations, where they are published."
    )

    @model_validator(mode="after")
    def _spreads_have_means(self) -> Self:
        for name in self.sds.keys() - self.means.keys():
            raise ValueError(f"sds has {name!r}, which means lacks; {suggest(name, self.means)}")
        return self

    @property
    def covariates(self) -> list[str]:
        return list(dict.fromkeys(key.partition("[")[0] for key in self.means))

    def moments(self, covariates: Mapping[str, Covariate]) -> list[tuple[float, float]]:
        """Each term's mean and standard deviation, which is NaN where the table has none."""
        moments = []
        for name, covariate in covariates.items():
            if name not in self.covariates:
                raise ValueError(f"target.means lacks {name!r}; add it, or drop the covariate")
            if covariate.levels:
                moments += [(p, math.sqrt(p * (1 - p))) for p in self._shares(name, covariate)]
            elif isinstance(mean := self.means.get(name), float):
                spread = self.sds.get(name, math.nan) / covariate.scale
                moments.append(((mean - (covariate.center or 0)) / covariate.scale, spread))
            else:
                raise ValueError(f"{name} is a number, so target.means needs one mean for it")
        return moments

    def _shares(self, name: str, covariate: Covariate) -> list[float]:
        """Of every level but the first. One level may be left out, and then has the rest."""
        levels, given = covariate.level_names, self.means.get(name, {})
        example = f'write shares from 0 to 1 by level, such as {name} = {{ "{levels[1]}" = 0.4 }}'
        if isinstance(given, float) and len(levels) > 2:
            raise ValueError(f"{name} has more than two levels; in target.means, {example}")
        shares = {levels[1]: given} if isinstance(given, float) else dict(given)
        for key, share in self.means.items():
            if key.startswith(f"{name}[") and isinstance(share, float):
                shares[key[len(name) + 1 : -1]] = share
        for level in shares.keys() - set(levels):
            raise ValueError(f"{name} has no level {level!r}; {suggest(level, levels)}")
        unlisted, rest = [each for each in levels if each not in shares], 1 - sum(shares.values())
        if len(unlisted) == 1:
            shares[unlisted[0]] = max(rest, 0)
        total = sum(shares.values())
        if abs(total - 1) > _ROUNDING or min(shares.values()) < 0:
            raise ValueError(f"the shares of {name} in target.means do not add to 1; {example}")
        return [shares.get(level, 0) / total for level in levels[1:]]


def _kind_of_target(given: Any) -> str:
    if isinstance(given, dict):
        return "table" if given.keys() & {"means", "n", "sds"} else "filter"
    if isinstance(given, TargetTable | TargetSites):
        return "table" if isinstance(given, TargetTable) else "filter"
    return "name"


Target = Annotated[
    Annotated[str, Tag("name")]
    | Annotated[TargetSites, Tag("filter")]
    | Annotated[TargetTable, Tag("table")],
    Discriminator(_kind_of_target),
]
