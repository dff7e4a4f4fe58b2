"""Asking each trial, or the pool, for its rough description."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.seating import POOL, name_of_sum
from trialweave.analyses.pools import Pool, masked_sum, regression_pool, too_few_named
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave.checks.results import Role
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.characterise import (
    ArmFigures,
    Characterise,
    CharacterisePool,
    Characteristics,
    Moments,
    Spread,
    items_of,
)
from trialweave_protocol.permits import Permit
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

_POOL_BLUR = 8  # people, as under the strictest policy


@dataclass(frozen=True)
class Description:
    name: str
    role: Role
    trials: Sequence[str]
    rows: Rows
    told: Characteristics
    # Of a pool, by number: Cochran's Q of its members' log spreads.
    discord: dict[str, float] = field(default_factory=dict)

    def moments(self, key: str) -> Moments | None:
        """Of the arms that gave them, together."""
        given = [(arm.n, arm.moments[key]) for arm in self.told.arms if key in arm.moments]
        if not given:
            return None
        sizes, means, sds = np.array([(n, each.mean, each.sd or 0) for n, each in given]).T
        mean = np.average(means, weights=sizes)
        return Moments(mean=mean, sd=math.sqrt(np.average(sds**2, weights=sizes)))

    @property
    def randomised(self) -> bool:
        """A target or an observational cohort is not, and is expected to differ from the trials."""
        return self.role in ("trial", "pool")

    @property
    def n(self) -> int:
        return sum(arm.n for arm in self.told.arms)


Described = tuple[list[Description], dict[str, str]]  # and why each of the other trials is not


def describe(
    permits: Sequence[Permit], federation: Federation, regression: bool
) -> Steps[Described]:
    """In one round. `permits` are one analysis's."""
    pooling = any(permit.masked for permit in permits)
    pool = regression_pool(federation) if regression else None
    parts = yield from together(
        *(_population(each, pool, pooling, federation) for each in permits if not each.masked)
    )
    unchecked = {trial: reason for _, reasons in parts for trial, reason in reasons.items()}
    return [each for described, _ in parts for each in described], unchecked


def _population(
    permit: Permit, pool: Pool | None, pooling: bool, federation: Federation
) -> Steps[Described]:
    rows = permit.rows
    present, _ = federation.taking_part(rows, permit.sites)
    members = [name for name in present if pool and name in pool.members]
    pooling = pooling and not (pool and too_few_named(pool, permit.sites, federation))
    if pool and not pooling:
        # Beside an analysis that takes no sum, the anchor answers alone.
        members = [name for name in members if name != pool.anchor]
    alone = [name for name in present if name not in members]
    answers, pooled = yield from together(
        ask(dict.fromkeys(alone, Characterise(rows=rows))),
        _pool(rows, pool if pooling else None, members, federation),
    )
    role: Role = "observational" if rows.observational else "trial" if rows.treatment else "target"
    described = [
        Description(name, role, [name], rows, told) for name, told in answers.given.items()
    ]
    unchecked = {} if pooled else dict.fromkeys(members, Code.TOO_SMALL.meaning)
    return described + pooled, answers.reasons | unchecked


def _pool(
    rows: Rows, pool: Pool | None, members: list[str], federation: Federation
) -> Steps[list[Description]]:
    anchors = federation.standings[pool.anchor].anchors if pool else {}
    if pool and members and rows.digest() in anchors:
        with suppress(Failure):
            sums = yield from masked_sum(CharacterisePool, pool, federation, rows=rows)
            return [_unpacked(sums, rows, members, anchors[rows.digest()].main)]
    return []


def _unpacked(sums: Floats, rows: Rows, members: list[str], withheld: Sequence[str]) -> Description:
    items = items_of(rows)
    by_arm, by_number = np.split(sums, [2 * (1 + 2 * len(items))])
    arms = []
    for n, *totals in by_arm.reshape(2, -1):
        moments = {}
        for item, (mean, square) in zip(
            items, np.reshape(totals, (-1, 2)) / max(n, 1), strict=True
        ):
            if item.level is not None:
                moments[item.key] = Moments(mean=round(min(max(mean, 0), 1), 2))
            elif item.key not in withheld:
                sd = math.sqrt(max(square - mean**2, 0))
                digits = 2 - math.floor(math.log10(sd)) if sd else 6
                moments[item.key] = Moments(mean=round(mean, digits), sd=round(sd, digits))
        arms.append(ArmFigures(n=round(n), moments=moments if n else {}))
    spreads, discord = {}, {}
    numbers = [item.key for item in items if item.level is None]
    for key, (weight, first, second) in zip(numbers, by_number.reshape(-1, 3), strict=True):
        if weight > 0:
            # Each member's weight is under half of its people.
            spreads[key] = Spread(distance=math.exp(first / weight), people=math.ceil(2 * weight))
            discord[key] = second - first**2 / weight
    told = Characteristics(arms=tuple(arms), spreads=spreads, blur=_POOL_BLUR)
    if (name := name_of_sum(members)) != POOL:
        return Description(name, "trial", members, rows, told)
    return Description(POOL, "pool", members, rows, told, discord)
