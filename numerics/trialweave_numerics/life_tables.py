"""One trial's part in a life table on public times, and in hazard ratios by period."""

from typing import NamedTuple

import numpy as np

from trialweave_protocol.outcomes.curves import from_the_end
from trialweave_protocol.wire import Flags, Floats, Integers

# People in an arm. Fewer often die before they can be censored, which would raise the chance of
# follow-up, and so the weight, of the very trials that did badly.
FEWEST_FOR_A_CURVE = 5
_NOBODY = 1e-9  # of the people at risk: what rounding leaves of their weights


class ArmTable(NamedTuple):
    """One arm's Aalen-Johansen estimates, as shares of the arm. The last axis is by interval."""

    free: Floats  # of every event, at time 0 and at each public time
    uncensored: Floats  # the chance of being followed to each
    incidence: Floats  # causes × intervals: what each interval adds
    # Causes × causes × intervals. It is of an interval's own hazards, given those before it.
    covariance: Floats
    entering: Integers  # people
    residuals: Floats  # each person's influence on the first cause, over all the intervals


def arm_table(time: Floats, causes: Flags, weights: Floats, at: Floats) -> ArmTable:
    """`causes` is causes × people. Variances are the infinitesimal jackknife's, like survfit's."""
    # All that matters of a later time is that it is later.
    times, position = np.unique(np.minimum(time, 2 * at[-1]), return_inverse=True)
    weights, ended = weights / weights.sum(), causes.any(axis=0)
    people = np.bincount(position, weights).astype(float)
    events = np.array([np.bincount(position, weights * each) for each in causes])
    at_risk, ends = from_the_end(people), events.sum(axis=0)
    remaining = at_risk - ends
    per_survivor = 1 / np.where(remaining > _NOBODY * at_risk, remaining, np.inf)
    free = np.append(1, np.cumprod(remaining / at_risk * (per_survivor > 0)))
    uncensored = np.append(1, np.cumprod((1 - (people - ends) * per_survivor).clip(0)))

    def running(steps: Floats) -> Floats:
        return np.concatenate([np.zeros((len(steps), 1)), np.cumsum(steps, axis=1)], axis=1)

    jump, edges = free[:-1] / at_risk, np.append(0, np.searchsorted(times, at, side="right"))
    curves, interval = running(jump * events), np.searchsorted(at, times)
    # Whoever leaves the risk set takes their share of what the interval has still to come.
    last = edges[np.minimum(interval + 1, len(at))]
    to_come = (curves[:, last] - curves[:, 1:]) * per_survivor
    expected = running((jump * events - to_come * ends) / at_risk)
    own = causes * jump[position] - ended * to_come[:, position]
    inside = interval[position]
    influence = weights * (own - expected[:, position + 1] + expected[:, edges[inside]])

    def by_interval(values: Floats) -> Floats:
        return np.bincount(inside, values, len(at) + 1).astype(float)

    # Those who outlast an interval differ only in their weights.
    outlasting = np.diff(expected[:, edges]), from_the_end(by_interval(weights**2))[1:]
    covariance = np.array([[by_interval(a * b)[:-1] for a in influence] for b in influence])
    covariance += outlasting[0][:, None] * outlasting[0] * outlasting[1]
    residuals = own[0] * (inside < len(at)) - expected[0, np.minimum(position + 1, edges[-1])]
    followed = uncensored[np.searchsorted(times, at)]
    return ArmTable(
        free[edges],
        np.where(followed > _NOBODY, followed, 0),
        np.diff(curves[:, edges]),
        covariance,
        from_the_end(by_interval(np.ones(len(time))))[:-1].astype(np.intp),
        weights * residuals,
    )


class Intervals(NamedTuple):
    """What one arm adds to a life table, in people's weights. The last axis is by interval."""

    exposed: Floats
    events: Floats  # causes × intervals
    covariance: Floats  # of those: causes × causes × intervals
    residuals: Floats  # each person's first cause, less what was expected of them


def actuarial_table(time: Floats, causes: Flags, weights: Floats, at: Floats) -> Intervals:
    """For a few people. Whoever is censored in an interval counts for the share that they saw."""
    starts, interval = np.append(0, at[:-1]), np.searchsorted(at, time)
    ended = causes[..., None] & (interval[:, None] == np.arange(len(at)))
    seen = ((time[:, None] - starts) / (at - starts)).clip(0, 1)
    exposed = weights[:, None] * np.maximum(seen, ended.any(axis=0))
    events = weights[:, None] * ended
    totals, entering = events.sum(axis=1, keepdims=True), exposed.sum(axis=0)
    # An event's variance is by the chance that the others give it. With no others, it is Poisson's.
    chances = (totals - events) / (entering - exposed).clip(_NOBODY * weights.max())
    shares = np.eye(len(causes))[..., None, None] - chances
    covariance = np.einsum("i,cit,cdit->cdt", weights, events, shares)
    residuals = events[0] - exposed * totals[0] / entering.clip(_NOBODY * weights.max())
    covariance = (covariance + covariance.transpose(1, 0, 2)) / 2
    return Intervals(entering, totals[:, 0], covariance, residuals.sum(axis=1))


def period_scores(
    time: Floats, event: Flags, later: Flags, cuts: Floats, log_ratios: Floats, efron: bool
) -> Floats:
    """One stratum's Cox scores for the `later` arm, in two parts: periods × log ratios × 2.

    The score is the first less the second. At any log ratio, the logarithm of their ratio is a
    consistent estimate of how far the true one is from it, as Mantel and Haenszel's is from 0.
    """
    when = np.sort(time[event])

    def counted(among: Flags) -> tuple[Integers, Integers]:
        everyone, ended = np.sort(time[among]), np.sort(time[among & event])
        tied = np.searchsorted(ended, when, side="right") - np.searchsorted(ended, when)
        return len(everyone) - np.searchsorted(everyone, when), tied

    # One line for each event. Efron takes a growing fraction of its ties out of the risk set.
    at_risk, tied = np.array([counted(later), counted(~later)], dtype=float).transpose(1, 0, 2)
    ties = tied.sum(axis=0)
    at_risk -= efron * tied * (np.arange(len(when)) - np.searchsorted(when, when)) / ties
    own = np.exp(log_ratios)[:, None] * at_risk[0]
    shares = own / (own + at_risk[1])
    periods = np.searchsorted(cuts, when) == np.arange(len(cuts) + 1)[:, None]
    parts = (periods * tied[0] / ties) @ (1 - shares).T, (periods * tied[1] / ties) @ shares.T
    return np.stack(parts, axis=-1)
