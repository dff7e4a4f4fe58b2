"""Times that are censored at random, given the arm and the covariates.

Censoring and each kind of event have a Cox model, with a baseline for each arm. Without covariates
an arm's mean is exactly that of Kaplan and Meier, or of Aalen and Johansen.
"""

from collections.abc import Sequence

import numpy as np

from trialweave_numerics.fusion.nuisances import SEARCHED
from trialweave_numerics.pseudo_outcomes.nuisances import (
    LARGEST_WEIGHT,
    NOTABLE_LOSS,
    Design,
    Predictors,
    PseudoOutcomes,
    shrunken_fit,
)
from trialweave_numerics.survival import partial_likelihood
from trialweave_protocol.bases import Term
from trialweave_protocol.outcomes.curves import from_the_end
from trialweave_protocol.wire import Flags, Floats

_EVEN_PERIODS, _CENSORED_PERIODS = 10, 15
_LARGEST_LOG_RATIO = 8.0


def without_censoring(
    people: Predictors,
    time: Floats,
    causes: Sequence[Flags],
    values: Floats,
    horizon: float,
    event_free: float,
) -> PseudoOutcomes:
    """`values` counts for those who had one of the `causes`, or reached the horizon.

    Times are cut at the horizon. `event_free` is the value of someone who reaches it with no event.
    """
    arms = [people.arm == arm for arm in np.unique(people.arm)]
    ended, time = np.any(causes, axis=0), time.copy()
    for arm in arms:
        # A curve is taken as level after its last time.
        time[arm & ~ended & (time == time[arm].max())] = horizon
    censored, values = ~ended & (time < horizon), np.where(ended, values, event_free)
    largest = np.ones(len(time))
    if not censored.any():
        return PseudoOutcomes(values, largest)
    causes = [each for each in causes if each.any()]
    leaving, *risks = _hazard_ratios(people, time, [censored, *causes], arms)
    completed = values.copy()
    for arm in (arm for arm in arms if censored[arm].any()):
        own, lost = time[arm], censored[arm]
        quantiles = np.quantile(own[lost], np.linspace(0, 1, _CENSORED_PERIODS), method="lower")
        edges = np.union1d(quantiles, np.linspace(0, horizon, _EVEN_PERIODS + 1))
        weights = _weights(own, lost, ended[arm], leaving[arm], edges)
        ends = [(cause[arm], risk[arm]) for cause, risk in zip(causes, risks, strict=True)]
        onward = _expected_onward(own, ends, values[arm], edges, event_free)
        completed[arm], largest[arm] = telescoped(weights, onward, values[arm]), weights.max(axis=1)
    return PseudoOutcomes(completed, largest)


def telescoped(weights: Floats, onward: Floats, values: Floats) -> Floats:
    """Whatever weight a person loses or gains in a period goes to what was expected of them then.

    `weights` is people × (periods + 1). It starts at 1, and is 0 once someone is lost.
    """
    return weights[:, -1] * values - np.sum(np.diff(weights, axis=1) * onward, axis=1)


def _hazard_ratios(
    people: Predictors, time: Floats, ends: list[Flags], arms: list[Flags]
) -> list[Floats]:
    """For each way in which follow-up can end. The first is censoring."""
    everyone, residuals = np.ones(len(time), dtype=bool), np.zeros((len(ends), len(time)))
    for residual, end in zip(residuals, ends, strict=True):
        for arm in arms:
            position = np.unique(time[arm], return_inverse=True)[1]
            people_at = np.bincount(position).astype(np.float64)
            hazard = np.bincount(position, end[arm]) / from_the_end(people_at)
            residual[arm] = end[arm] - np.cumsum(hazard)[position]
    found: list[list[Term]] = [[] for _ in ends]
    if ends[0].mean() >= NOTABLE_LOSS:
        found = [people.evident(residual, everyone, True) for residual in residuals]
    suspected = [term for terms in found for term in terms]
    return [
        _cox(people.design(terms, suspected, residual, everyone), time, end, arms)
        for terms, residual, end in zip(found, residuals, ends, strict=True)
    ]


def _cox(design: Design, time: Floats, event: Flags, arms: list[Flags]) -> Floats:
    slopes = design.groups > 0
    columns = design.columns[:, slopes]
    strata = [np.flatnonzero(arm[SEARCHED]) for arm in arms if event[SEARCHED][arm[SEARCHED]].any()]
    if not (strata and slopes.any()):
        return np.ones(len(time))

    def likelihood(linear: Floats) -> tuple[Floats, Floats]:
        parts = [partial_likelihood(columns[s], linear[s], time[s], event[s], True) for s in strata]
        score = np.sum([each.score for each in parts], axis=0)
        return score, np.sum([each.information for each in parts], axis=0)

    coefficients, _ = shrunken_fit(Design(columns[SEARCHED], design.groups[slopes]), likelihood)
    return np.exp((columns @ coefficients).clip(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO))


def _weights(time: Floats, censored: Flags, ended: Flags, ratios: Floats, edges: Floats) -> Floats:
    """The inverse chance of being uncensored just before each edge, or before one's event."""
    times, position = np.unique(time, return_inverse=True)

    def at_risk(each: Floats) -> Floats:
        # An event comes before any censoring at the same time.
        totals, ending = (np.bincount(position, v).astype(np.float64) for v in (each, each * ended))
        return from_the_end(totals) - ending

    people = np.maximum(at_risk(np.ones(len(time))), 1)
    jumps = -np.log1p(-np.bincount(position, censored) / people)
    before = np.minimum(position[:, None], np.searchsorted(times, edges))
    plain = np.append(0, np.cumsum(jumps))[before]
    baseline = np.append(0, np.cumsum(jumps * people / np.maximum(at_risk(ratios), 1e-9)))
    most = np.maximum(np.log(LARGEST_WEIGHT), plain + np.log(3))
    weights = np.exp(np.minimum(ratios[:, None] * baseline[before], most))
    return np.where(censored[:, None] & (time[:, None] < edges), 0, weights)


def _expected_onward(
    time: Floats,
    ends: list[tuple[Flags, Floats]],
    values: Floats,
    edges: Floats,
    event_free: float,
) -> Floats:
    """People × periods: the mean value of those like them who outlast the period's start."""
    period, count = np.searchsorted(edges, time), len(edges)
    order = np.argsort(time)
    hazard, worth = np.zeros((2, len(time), count))
    for event, ratios in ends:
        at_risk = from_the_end(ratios[order])[np.searchsorted(time[order], time)]
        hazard += np.outer(ratios, np.bincount(period, event / at_risk, count))
        worth += np.outer(ratios, np.bincount(period, event * values / at_risk, count))
    onward = np.full((len(time), count), event_free, dtype=np.float64)
    for k in reversed(range(1, count)):
        ending = worth[:, k] / np.maximum(hazard[:, k], 1e-300)
        onward[:, k - 1] = ending + np.exp(-hazard[:, k]) * (onward[:, k] - ending)
    return onward[:, :-1]
