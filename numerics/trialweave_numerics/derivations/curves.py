"""Which arms have survival curves, and at which times, from the plan and the standings alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trialweave_numerics.derivations.membership import setting_for
from trialweave_numerics.transport.averages import weigh_request
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.operations.summarise import SHARED
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import PEOPLE_PER_FIGURE
from trialweave_protocol.public_times import (
    MOST_CHOSEN,
    chosen_times,
    round_times,
    spaced_times,
    thinned,
)
from trialweave_protocol.record import Record
from trialweave_protocol.wire import Floats

# Each time is another look at an arm's events, so the first few, which could be counted, buy none.
_FEW_EVENTS, _EVENTS_PER_TIME = 4, 3
_MOST_ROUND_TIMES, _EVENTS_PER_FURTHER_TIME = 24, 10
_MOST_PERIODS, _EVENTS_PER_PERIOD = 4, 10
_USUAL_RISK = 1 / 3  # where no trial is large enough to give its events
_LEAST_OF_OWN_PART = 0.75  # that the most lopsided trial keeps
# Without noise, scores at Chebyshev's points give the exact root. With it, one is as good.
_NODES, _STEEPEST = 3 * np.cos(np.pi * np.arange(23) / 22).round(12), 2.0


@dataclass(frozen=True)
class Grid:
    record: Record
    permit: Permit
    overviews: Mapping[str, Overview]

    @cached_property
    def guarded(self) -> bool:
        return self.record.roster.policy(self.permit).guarded

    @cached_property
    def _sizes(self) -> Floats:
        sizes = [each.analysed(self.guarded) for each in self.overviews.values()]
        return np.reshape(sizes, (-1, self.permit.rows.arms)).astype(float)

    @cached_property
    def arms(self) -> list[int]:
        """In a network, the set that was compared directly in the most people."""
        if not self.permit.rows.networked:
            return list(range(self.permit.rows.arms))
        designs = sorted({each.shown for each in self.overviews.values() if each.shown})
        own = (self._sizes[:, design] for design in designs)
        people = [each[each.all(axis=1)].sum() for each in own]
        return list(designs[np.argmax(people)]) if designs else []

    @cached_property
    def sizes(self) -> dict[str, Floats]:
        """Of the trials that have all those arms."""
        own = zip(self.overviews, self._sizes[:, self.arms], strict=True)
        return {name: sizes for name, sizes in own if sizes.size and sizes.all()}

    @cached_property
    def people(self) -> Floats:
        return sum(self.sizes.values(), np.zeros(len(self.arms)))

    @cached_property
    def risks(self) -> Floats:
        counted = [name for name in self.sizes if self.overviews[name].events]
        if not counted:
            return np.full(len(self.arms), _USUAL_RISK)
        events = np.sum([self.overviews[name].events for name in counted], axis=0)[self.arms]
        return (events / np.sum([self.sizes[name] for name in counted], axis=0)).clip(0, 1)

    @property
    def events(self) -> int:
        """In the arm that has fewest."""
        return round(min(self.risks * self.people, default=0))

    @property
    def _causes(self) -> int:
        return 1 + bool(self.permit.rows.outcome and self.permit.rows.outcome.competing)

    @property
    def _room(self) -> int:
        """The gate adds noise where few people are outside the largest site: up to twice."""
        outside = self.record.roster.without_largest_site(self.permit) + 4 * PEOPLE_PER_FIGURE
        return int(min(self.people.sum(), 4 * outside)) // PEOPLE_PER_FIGURE

    @cached_property
    def periods(self) -> int:
        if self.permit.rows.family != "cox" or len(self.arms) < 2:
            return 0
        periods = min(self.events // _EVENTS_PER_PERIOD, _MOST_PERIODS)
        periods = min(periods, self._room // (8 * (len(self.arms) - 1)))
        return periods * (periods > 1)

    @cached_property
    def most(self) -> int:
        """Times that there is room for."""
        figures = max(len(self.arms), 1) * self._causes
        room = (self._room - 2 * self.periods * (len(self.arms) - 1)) // figures
        most = max(min(room, (self.events - _FEW_EVENTS) // _EVENTS_PER_TIME), 0)
        return most if self.guarded else max(most, 4)

    @cached_property
    def end(self) -> float | None:
        """The horizon, or as long as the trials with a quarter of the people followed them."""
        reaches = [(self.overviews[name].reach, each.sum()) for name, each in self.sizes.items()]
        known = np.array([each for each in reaches if each[0]]).T
        if self.permit.rows.model.horizon or not known.size:
            return self.permit.rows.model.horizon
        return float(np.quantile(known[0], 0.75, weights=known[1], method="inverted_cdf"))

    @cached_property
    def times(self) -> list[float]:
        rows, times = self.permit.rows, chosen_times(self.permit)
        if not (self.sizes and self.most):
            return []
        if times and self.guarded:
            return thinned(spaced_times(self.permit), self.most)
        if times or not (self.end and rows.outcome):
            return times
        most = np.clip(self.events // _EVENTS_PER_FURTHER_TIME, MOST_CHOSEN, _MOST_ROUND_TIMES)
        unit, horizon = rows.outcome.unit, bool(rows.model.horizon)
        return round_times(self.end, min(self.most, int(most)), unit, to_the_end=horizon)

    @property
    def fields(self) -> dict[str, Any]:
        if not self.times:
            raise ValueError("there is no room for curves")
        counted = [each for name in self.sizes if (each := self.overviews[name].competing)]
        totals = np.reshape(counted, (-1, self.permit.rows.arms)).sum(axis=0)
        most_few = _FEW_EVENTS + 3 * len(counted) ** 0.5
        few = [arm for arm in self.arms if self._causes > 1 and totals[arm] <= most_few]
        several = len(self.sizes) > 1
        return {"times": self.times, "arms": self.arms, "several": several, "few_competing": few}


def grid_of(record: Record, permit: Permit) -> Grid:
    if "recipe" in permit.settings:
        return Grid(record, permit, setting_for(record, permit).trials)
    return Grid(record, permit, record.roster.answering(permit))


def sum_curves(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    grid = grid_of(record, permit)
    fields, sizes = grid.fields, np.array(list(grid.sizes.values()))
    weights = 1 / sizes / np.mean(1 / sizes, axis=1, keepdims=True)
    parts = np.maximum(np.average(weights, 0, sizes), _LEAST_OF_OWN_PART * weights.max(axis=0))
    fields["arm_parts"] = parts.clip(1 if permit.rows.strata else 0).round(6).tolist()
    if not (cuts := _cuts(grid)):
        return fields
    hazards = -np.log1p(-(grid.risks * grid.people + 0.5) / (grid.people + 1))
    centres = np.log(hazards[1:] / hazards[0]).clip(-_STEEPEST, _STEEPEST).round(2)
    log_ratios = centres[:, None] + (0 if grid.guarded else _NODES)
    return fields | {"cuts": cuts, "log_ratios": log_ratios.tolist()}


def _cuts(grid: Grid) -> list[float]:
    """Most events come early, so the early periods are the shorter. The last has no end."""
    times = [time for time in grid.times if time != grid.permit.rows.model.horizon]
    if len(times) < grid.periods:
        return times
    shares = (np.arange(1, grid.periods) / max(grid.periods, 1)) ** 1.5
    return sorted({times[max(round(share * len(times)) - 1, 0)] for share in shares})


def weigh_curves(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    weighed = weigh_request(setting_for(record, permit))
    parts = weighed.ratio.part / 2 / np.array([1 - weighed.chance, weighed.chance])
    shared = {name: getattr(weighed, name) for name in (*SHARED, "ratio")}
    return grid_of(record, permit).fields | shared | {"arm_parts": parts.tolist()}
