"""Censored times: Kaplan-Meier and Aalen-Johansen curves, restricted means and pseudo-values."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trialweave_protocol.regression_models import Measure
from trialweave_protocol.wire import Flags, Floats, Integers

if TYPE_CHECKING:
    from trialweave_protocol.cohorts import CohortDefinition

# A time this near a public one, relatively, is on it. A factor such as 0.142857 has six digits.
_ROUNDING_ERROR, CONVERSION_ERROR = 1e-12, 1e-5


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


def snapped(
    time: Floats, public: Iterable[float], rows: "CohortDefinition", factors: Mapping[str, float]
) -> Floats:
    """Day 84 is week 12 exactly, so that an event on it counts and a visit on it reaches it."""
    columns = rows.outcome.columns if rows.outcome else []
    converted = any(factors.get(name, 1) != 1 for name in columns)
    for mark in public:
        near = np.abs(time - mark) <= mark * (CONVERSION_ERROR if converted else _ROUNDING_ERROR)
        time = np.where(near, mark, time)
    return time


def incidence(
    time: Floats, event: Flags, competing: Flags, at: Floats, weights: Floats | None = None
) -> tuple[Floats, Floats]:
    """Aalen and Johansen's chance of the event by each time of `at`, and people's influence on it.

    The influence, people × times, is the infinitesimal jackknife's. Its squares add up to the
    variance, which without competing events is Greenwood's. The curve is level after the last time.
    """
    weights = np.ones(len(time)) if weights is None else weights
    ended = event | competing
    times, position, at_risk, ends = _risk_table(time, ended, weights)
    at_risk = np.where(at_risk > 0, at_risk, np.inf)
    jump = np.append(1, _survival(ends, at_risk)[:-1]) / at_risk
    steps = jump * np.bincount(position, weights * event, len(times))
    curve, remaining = np.cumsum(steps), at_risk - ends
    # Whoever leaves the risk set takes their share of the incidence that is still to come.
    share = 1 / np.where(remaining > 1e-9 * at_risk, remaining, np.inf)
    hazards = share * ends / at_risk

    reached = np.searchsorted(times, at, side="right")
    until = np.minimum(position[:, None] + 1, reached)
    values, inside = np.append(0, curve)[reached], position[:, None] < reached

    def accrued(terms: Floats) -> Floats:
        return np.append(0, np.cumsum(terms))[until]

    own = (event * jump[position])[:, None]
    own = own - (ended * share[position])[:, None] * (values - curve[position, None])
    exposed = values * accrued(hazards) - accrued(steps / at_risk + curve * hazards)
    return values, weights[:, None] * (inside * own + exposed)


def horizon_values(
    time: Floats, event: Flags, competing: Flags, horizon: float, measure: Measure
) -> Floats:
    """One arm's pseudo-values for a measure. To survive is to have neither kind of event."""
    if measure == "restricted-mean-difference":
        return pseudo_values(time, event | competing, horizon)
    survival = measure == "survival-difference"
    risk, influence = incidence(
        time, event | (competing & survival), competing, np.array([horizon])
    )
    risks = risk + len(time) * influence[:, 0]
    # Without censoring these are the outcomes themselves, which rounding error must not hide.
    return (1 - risks if survival else risks).round(10)
