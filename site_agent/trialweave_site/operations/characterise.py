"""A trial's rough description, alone or as a share of its pool's."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self, cast

import numpy as np

from trialweave_protocol.operations.characterise import (
    ArmFigures,
    Characterise,
    CharacterisePool,
    Characteristics,
    Correlation,
    Item,
    Moments,
    Spread,
)
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.checks.columns import item_columns, known
from trialweave_site.checks.suspicions import suspicions
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.operations.context import Context, Summands
from trialweave_site.release.coarsening import hiding_noise
from trialweave_site.release.figures import Roughener, Scale, rough_spread
from trialweave_site.release.row_sets import row_hashes

_UNGUESSABLE = 30  # distinct rows, or changes of outcome down the file
_MARK_DIGITS = 6
_USELESS = 0.3  # a standard error of a correlation
_PUBLIC_KEY = bytes(32)


@dataclass(frozen=True)
class _Table:
    context: Context
    columns: dict[Item, Floats]
    scales: dict[Item, Scale]  # of the numbers
    parts: dict[Item, float]  # about what one person adds to a number's sum

    @classmethod
    def of(cls, context: Context, columns: dict[Item, Floats]) -> Self:
        scales = {item: Scale.of(known(v)) for item, v in columns.items() if item.level is None}
        tamed = {i: s.without_extremes(columns[i], context.policy) for i, s in scales.items()}
        parts = {
            item: max(scale.distance, float(known(tamed[item]).std())) if scale.people else 0
            for item, scale in scales.items()
        }
        return cls(context, columns | tamed, scales, parts)

    def arms(self) -> list[Flags]:
        treated = self.context.cohort.treated
        return [~treated, treated] if self.context.cohort.rows.treatment else [~treated]

    def roughener(self, *purpose: str) -> Roughener:
        return Roughener(self.context.policy, partial(self.random, *purpose))

    def random(self, *purpose: str) -> np.random.Generator:
        return cast(Callable[..., np.random.Generator], self.context.lasting_random)(*purpose)

    def spread(self, item: Item, fewest: int) -> Spread | None:
        return rough_spread(known(self.columns[item]), self.scales[item], fewest)

    def figures(self, arm: Flags, rough: Roughener, fewest: int) -> ArmFigures:
        n, moments, missing = int(arm.sum()), {}, {}
        members = np.flatnonzero(arm)  # far quicker to index by than flags
        for item, column in self.columns.items():
            values = known(column[members])
            # The gate has filled in 1 to k−1 missing values, so "none" stands for those too.
            if n and np.isnan(column).any():
                name = item.variable
                missing[name] = rough.share(n - len(values), n, f"missing {name}")
            if len(values) < fewest:
                continue
            if item in self.parts:
                moments[item.key] = rough.moments(values, self.parts[item], item.key)
            elif not np.ptp(known(column)):
                # Nor does a level of 1 to k−1 people reach here: it is counted as the commonest.
                moments[item.key] = Moments(mean=values[0])
            else:
                moments[item.key] = Moments(mean=rough.share(values.sum(), len(values), item.key))
        missing = {name: share for name, share in missing.items() if share}
        return ArmFigures(n=rough.size(n), moments=moments, missing=missing)


def characterise(request: Characterise, context: Context) -> Characteristics:
    cohort, policy, columns = context.cohort, context.policy, item_columns(context.cohort)
    table, fewest = _Table.of(context, columns), 2 * policy.smallest_cell
    return Characteristics(
        arms=tuple(
            table.figures(arm, table.roughener("arm", str(index)), fewest)
            for index, arm in enumerate(table.arms())
        ),
        spreads={i.key: own for i in table.scales if (own := table.spread(i, fewest))},
        correlations=_correlations(table, fewest),
        suspicions=suspicions(
            cohort, columns, cast(Dataset, context.dataset), policy.smallest_cell
        ),
        blur=table.roughener().blur,
        mark=_mark(cohort),
    )


def _correlations(table: _Table, fewest: int) -> dict[str, Correlation]:
    """With the outcome, or for survival with the event."""
    *_, last = table.columns
    if not last.outcome:
        return {}
    outcome, rough, correlations = table.columns[last], table.roughener(last.key), {}
    # A reversal changes the sign of a category's last level's, so the others are not needed.
    for item in {each.variable: each for each in table.columns if not each.outcome}.values():
        present = ~np.isnan(table.columns[item])
        if (n := int(present.sum())) < 2 * fewest:
            continue
        first, second = (v[present] - v[present].mean() for v in (table.columns[item], outcome))
        if product := math.sqrt((first @ first) * (second @ second)):
            person = n * table.parts.get(item, 1) * table.parts.get(last, 1) / product
            own = rough.correlation(first @ second / product, person, n, item.key)
            if own.se < _USELESS:
                correlations[item.key] = own
    return correlations


def _mark(cohort: Cohort) -> str | None:
    """A short hash, given only of rows that are far too varied to be found by trying."""
    hashes = row_hashes(cohort, _PUBLIC_KEY)
    ordered = np.sort(hashes)
    for candidate, varying in (ordered, ordered), (hashes, cohort.outcome):
        if np.count_nonzero(varying[1:] != varying[:-1]) >= _UNGUESSABLE:
            return hashlib.sha256(candidate.astype("<u8").tobytes()).hexdigest()[:_MARK_DIGITS]
    return None


def characterise_pool(request: CharacterisePool, context: Context) -> Summands:
    """The anchor's rough figures hide the others' exact counts. The tiniest members add zeros."""
    table = _Table.of(context, item_columns(context.cohort))
    share = _anchor_sums if context.anchoring else _member_sums
    sums = np.array([share(table, index, arm) for index, arm in enumerate(table.arms())])
    by_item = sums[:, 1:].reshape(len(sums), -1, 2).copy()
    for position, item in enumerate(table.columns):
        if item.level is not None:
            # A member's count would be in both sums, and their difference would be the anchor's.
            by_item[:, position, 1] = 0
        elif item.key in context.anchor.main:
            # The anchor has too few people who differ in it to hide a member's one.
            by_item[:, position] = 0
    spreads = [_spread_sums(table, item) for item in table.scales]
    enough = len(context.cohort) >= context.policy.smallest_cell
    sums[:, 1:] = by_item.reshape(len(sums), -1)
    return Summands(enough * np.concatenate([sums.ravel(), *spreads]), columns=1)


def _anchor_sums(table: _Table, index: int, arm: Flags) -> Floats:
    """The arm's size, and for each item the sums of its values and of their squares."""
    rough = table.roughener("anchor", str(index))
    figures, sums = table.figures(arm, rough, fewest=1), [1.0]
    for item in table.columns:
        moments, part = figures.moments[item.key], table.parts.get(item, 1)
        mean = rough.unrounded(moments.mean, part / figures.n, f"mean {item.key}")
        variance = rough.unrounded((moments.sd or 0) ** 2, part**2 / figures.n, f"sd {item.key}")
        sums += mean, mean**2 + variance
    return max(rough.unrounded(figures.n, 1, "size"), figures.n / 2) * np.array(sums)


def _member_sums(table: _Table, index: int, arm: Flags) -> Floats:
    sums = np.zeros((len(table.columns), 2))
    random = table.context.random(f"characterise {index}")
    for row, (item, column) in zip(sums, table.columns.items(), strict=True):
        row[:] = column[arm].sum(), np.square(column[arm]).sum()
        if part := table.parts.get(item):
            # The anchor's noise would not hide a member whose unit is far larger than its own.
            shift = hiding_noise(part, random)
            row += shift, 2 * table.scales[item].median * shift + hiding_noise(part**2, random)
    return np.append(arm.sum(), sums)


def _spread_sums(table: _Table, item: Item) -> Floats:
    spread = table.spread(item, table.context.policy.smallest_cell)
    if spread is None:
        return np.zeros(3)
    members = [(spread.weight, math.log(spread.distance))]
    if table.context.anchoring:
        # A made-up member keeps secret whether any real one had people enough to add its spread.
        random = table.random("made-up member", item.key)
        weight = random.uniform(1, spread.weight + 1)
        members.append((weight, random.normal(members[0][1], 1 / math.sqrt(weight))))
    return np.sum([weight * logarithm ** np.arange(3) for weight, logarithm in members], axis=0)
