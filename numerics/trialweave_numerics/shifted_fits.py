"""A trial's regression on outcomes that the gate has shifted. There is always a finite answer."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trialweave_numerics.least_squares import LeastSquares
from trialweave_numerics.likelihoods import (
    Expansion,
    Outcomes,
    penalised_mode,
    pseudo_inverse,
)
from trialweave_numerics.proportional_odds import Thresholds, ranked
from trialweave_protocol.regression_models import Family
from trialweave_protocol.wire import Floats, Integers

# Standard deviations of weak normal priors on the log scale. They matter only under separation.
_LEVEL_PRIOR, _STRATUM_PRIOR, _SLOPE_PRIOR = 20.0, 2.0, 3.0
_FEWEST_EVENTS = 0.5  # in an arm, as in the usual correction of an empty cell


class _Recast(NamedTuple):
    """A model as a logistic or Poisson one with the same slopes, which takes any real outcome."""

    family: Family
    values: Floats
    offset: Floats
    bounded: bool = False  # whether an arm's events are at most its rows
    twice: Integers = np.arange(0)  # the people who have a second row, after everyone's first
    weights: Floats | float = 1.0  # by which each person's value is already multiplied
    overdispersion: float | None = None
    overstated: float = 1.0  # the factor by which it overstates the information


def shifted_fit(
    design: Floats, outcomes: Outcomes, arm: Integers, shift: Floats, robust: bool
) -> tuple[Floats, Floats, Floats]:
    """The slopes, their covariance from sampling, and each person's influence on them."""
    if outcomes.family == "linear":
        model = LeastSquares.of(design, outcomes, np.ones(design.shape[1], dtype=bool))
        moved = replace(outcomes, values=outcomes.values + shift)
        return model.fit(design, moved, robust, np.eye(design.shape[1]))
    n, width = design.shape
    # An arm's indicator, which is never negative, is all but free. A centred term is not.
    spreads = np.maximum(design.std(axis=0), np.ptp(design, axis=0) / 5)
    priors = np.where(design.min(axis=0) >= 0, _LEVEL_PRIOR, _SLOPE_PRIOR / (2 * spreads))
    recast, stratum = (
        _RECAST.get(outcomes.family, _as_it_is)(design, outcomes, priors, arm),
        outcomes.stratum,
    )
    person = np.append(np.arange(n), recast.twice).astype(np.intp)
    strata = np.empty((n, 0)) if stratum is None else stratum[:, None] == np.unique(stratum)
    columns = np.column_stack([design, np.ones(n), strata])[person]
    priors = np.r_[priors, _LEVEL_PRIOR, np.full(strata.shape[1], _STRATUM_PRIOR)]
    shifted = recast.values + np.pad(shift * recast.weights, (0, len(recast.twice)))
    held = Outcomes(
        recast.family,
        _held(shifted, arm[person], recast.bounded),
        outcomes.event[person],
        None if outcomes.cluster is None else outcomes.cluster[person],
        profiled=False,
    )
    start, directions = np.eye(len(priors) + 1)[-1], np.diag(np.append(priors, 0))[:, :-1]
    with_offset = np.column_stack([columns, recast.offset])
    at = penalised_mode(with_offset, held, start, directions, np.ones(len(priors)))[0]
    bread = pseudo_inverse(at.information[:-1, :-1] + np.diag(priors**-2.0))
    influence, covariance = columns[:n] @ bread[:, :width], bread[:width, :width]
    if robust and (outcomes.cluster is not None or recast.overdispersion is not None):
        meat = at.meat(np.pad(bread, (0, 1)))[:-1, :-1]
        covariance = bread[:width] @ meat @ bread[:, :width]
    elif recast.overdispersion is not None:
        variances = at.weights * (recast.weights + recast.overdispersion * at.weights)
        covariance = (influence.T * variances) @ influence
    elif robust and outcomes.family == "poisson":
        risks = at.weights.clip(0, 1 - _FEWEST_EVENTS / n)
        covariance = (influence.T * risks * (1 - risks)) @ influence
    influence = (influence.T * recast.weights * recast.overstated).T
    return at.coefficients[:width], covariance * recast.overstated, influence


def _held(events: Floats, arm: Integers, bounded: bool) -> Floats:
    """With each arm's total kept where a finite fit exists. It sees only the shifted totals."""
    sizes, totals = np.bincount(arm).clip(1), np.bincount(arm, events)
    wanted = totals.clip(_FEWEST_EVENTS, sizes - _FEWEST_EVENTS if bounded else None)
    return events + ((wanted - totals) / sizes)[arm]


def _as_it_is(design: Floats, outcomes: Outcomes, priors: Floats, arm: Integers) -> _Recast:
    return _Recast(outcomes.family, outcomes.values, np.zeros(len(design)), bounded=True)


def _unshifted(design: Floats, outcomes: Outcomes, priors: Floats) -> Expansion:
    width = design.shape[1]
    return penalised_mode(design, outcomes, np.zeros(width), np.diag(priors), np.ones(width))[0]


def _overstated(at: Expansion) -> float:
    """The treatment's information, were the baseline known but for its level, over the true."""
    if not len(at.coefficients):
        return 1.0
    column = at.centred[:, 0]
    column = column - at.weights @ column / max(at.weights.sum(), 1e-300)
    return float(max((at.weights @ column**2 + 1) / (at.information[0, 0] + 1), 1))


def _hazards(design: Floats, outcomes: Outcomes, priors: Floats, arm: Integers) -> _Recast:
    """A Cox model is a Poisson one, given each person's baseline hazard."""
    at = _unshifted(design, outcomes, priors)
    linear = design @ at.coefficients
    hazard = at.weights * np.exp(-(linear - linear.mean()).clip(-30, 30))
    # One event's worth is spread evenly, so that having none looks like having a few.
    offset = np.log(hazard + 1 / len(design))
    return _Recast("poisson", outcomes.event.astype(float), offset, overstated=_overstated(at))


def _counts(design: Floats, outcomes: Outcomes, priors: Floats, arm: Integers) -> _Recast:
    """A negative binomial model is a Poisson one in which a person counts for 1 ÷ (1 + αμ)."""
    at = _unshifted(design, outcomes, priors)
    alpha = at.outcomes.overdispersion or 0.0
    weights = np.maximum(1 - alpha * at.weights, 1e-12)
    # So that an arm's total is still a number of events.
    weights /= (np.bincount(arm, weights) / np.bincount(arm).clip(1))[arm]
    exposure = 1.0 if outcomes.exposure is None else outcomes.exposure / outcomes.exposure.mean()
    values, offset = weights * outcomes.values, np.log(weights * exposure)
    return _Recast("poisson", values, offset, weights=weights, overdispersion=alpha)


def _levels(design: Floats, outcomes: Outcomes, priors: Floats, arm: Integers) -> _Recast:
    """Given the gaps between thresholds, a level is two logistic outcomes: it is above the
    threshold beneath it, and not above the next. The ends of the scale have only one."""
    at, n = _unshifted(design, outcomes, priors), len(design)
    predictor, (beneath, over) = design @ at.coefficients, np.full((2, n), np.nan)
    for own, within in [(np.arange(n), outcomes)] if outcomes.stratum is None else outcomes.strata:
        if within.informative:
            level = ranked(within.values)
            cuts = Thresholds.best(predictor[own], level).cuts
            ends = np.r_[np.nan, cuts - np.median(cuts), np.nan]
            beneath[own], over[own] = ends[level], ends[level + 1]
        else:
            (beneath if within.values.any() else over)[own] = 0
    above = ~np.isnan(beneath)
    twice = np.flatnonzero(above & ~np.isnan(over))
    values, cuts = (
        np.pad(1.0 * above, (0, len(twice))),
        np.r_[np.where(above, beneath, over), over[twice]],
    )
    return _Recast("logistic", values, -cuts, True, twice, overstated=_overstated(at))


_RECAST = {"cox": _hazards, "negative-binomial": _counts, "proportional-odds": _levels}
