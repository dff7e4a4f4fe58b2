"""Censored times: Kaplan-Meier curves, restricted means and their pseudo-values."""

from typing import NamedTuple

import numpy as np

from trialweave_protocol.wire import Flags, Floats, Integers


class _RiskTable(NamedTuple):
    times: Floats  # distinct and ascending
    position: Integers  # of each person's time
    at_risk: Floats
    events: Floats


def _risk_table(time: Floats, event: Flags, weights: Floats | None = None) -> _RiskTable:
    times, position = np.unique(time, return_inverse=True)
    weights = np.ones(len(time)) if weights is None else weights
    people, events = np.array([np.bincount(position, each) for each in (weights, weights * event)])
    return _RiskTable(times, position, from_the_end(people), events)


def from_the_end(values: Floats) -> Floats:
    return np.cumsum(values[::-1], axis=0)[::-1]


def _survival(events: Floats, at_risk: Floats) -> Floats:
    return np.cumprod(1 - np.minimum(events / np.where(at_risk > 0, at_risk, np.inf), 1))


def _widths(times: Floats, horizon: float) -> Floats:
    """How long the curve stays at the height that it takes at each time."""
    return np.diff(np.minimum(times, horizon), append=horizon)


def kaplan_meier(
    time: Floats, event: Flags, weights: Floats | None = None
) -> tuple[Floats, Floats]:
    """The distinct times, and survival just after each. They are people's values: keep them in."""
    table = _risk_table(time, event, weights)
    return table.times, _survival(table.events, table.at_risk)


def restricted_mean(
    time: Floats, event: Flags, horizon: float, weights: Floats | None = None
) -> float:
    """The area under the Kaplan-Meier curve, which is taken as level after the last time."""
    times, survival = kaplan_meier(time, event, weights)
    return float(min(times[0], horizon) + survival @ _widths(times, horizon))


def pseudo_values(time: Floats, event: Flags, horizon: float) -> Floats:
    """Each person's exact jackknife value of the restricted mean, in O(n log n).

    They stand in for min(time, horizon) in any mean or regression, provided that censoring is
    unrelated to the covariates among these people. Call it for each arm.
    """
    times, position, at_risk, events = _risk_table(time, event)
    survival, widths = _survival(events, at_risk), _widths(times, horizon)
    # Without one person the risk sets are smaller up to their time, and the same after it.
    without = _survival(events, at_risk - 1)
    height = np.append(1, without)[position]
    before = np.append(0, np.cumsum(without * widths))[position]
    drop = (events[position] - event) / np.maximum(at_risk[position] - 1, 1)
    after = np.divide(from_the_end(survival * widths), survival, widths.copy(), where=survival > 0)
    start, n = min(times[0], horizon), len(time)
    left_out = start + before + height * (1 - drop) * after[position]
    return n * (start + survival @ widths) - (n - 1) * left_out
