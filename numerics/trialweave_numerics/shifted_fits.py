"""A trial's regression on outcomes that the gate has shifted. There is always a finite answer."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.likelihoods import Outcomes, expand, penalised_mode, pseudo_inverse
from trialweave_protocol.wire import Floats, Integers

# Standard deviations of weak normal priors on the log scale. They matter only under separation.
_LEVEL_PRIOR, _STRATUM_PRIOR, _SLOPE_PRIOR = 20.0, 2.0, 3.0
_FEWEST_EVENTS = 0.5  # in an arm, as in the usual correction of an empty cell


def shifted_fit(
    design: Floats, outcomes: Outcomes, arm: Integers, shift: Floats, robust: bool
) -> tuple[Floats, Floats, Floats]:
    """The slopes, their covariance from sampling, and each person's influence on them."""
    if outcomes.family == "linear":
        return _linear(design, outcomes, shift, robust)
    n, width = design.shape
    cox, stratum = outcomes.family == "cox", outcomes.stratum
    # An arm's indicator, which is never negative, is all but free. A centred term is not.
    spreads = np.maximum(design.std(axis=0), np.ptp(design, axis=0) / 5)
    priors = np.where(design.min(axis=0) >= 0, _LEVEL_PRIOR, _SLOPE_PRIOR / (2 * spreads))
    offset, information = np.zeros(n), None
    if cox:
        offset, information = _exposure(design, outcomes, priors)
    strata = np.empty((n, 0)) if stratum is None else stratum[:, None] == np.unique(stratum)
    columns = np.column_stack([design, np.ones(n), strata])
    priors = np.r_[priors, _LEVEL_PRIOR, np.full(strata.shape[1], _STRATUM_PRIOR)]
    held = Outcomes(
        "poisson" if cox else outcomes.family,
        _held(outcomes.event + shift, arm, bounded=not cox),
        outcomes.event,
        outcomes.cluster,
        profiled=False,
    )
    start, directions = np.eye(len(priors) + 1)[-1], np.diag(np.append(priors, 0))[:, :-1]
    with_offset = np.column_stack([columns, offset])
    at = penalised_mode(with_offset, held, start, directions, np.ones(len(priors)))[0]
    bread = pseudo_inverse(at.information[:-1, :-1] + np.diag(priors**-2.0))
    influence, covariance = columns @ bread[:, :width], bread[:width, :width]
    if robust and outcomes.cluster is not None:
        meat = at.meat(np.pad(bread, (0, 1)))[:-1, :-1]
        covariance = bread[:width] @ meat @ bread[:, :width]
    elif robust and outcomes.family == "poisson":
        risks = at.weights.clip(0, 1 - _FEWEST_EVENTS / n)
        covariance = (influence.T * risks * (1 - risks)) @ influence
    if information is not None:
        covariance, influence = covariance * information, influence * information
    return at.coefficients[:width], covariance, influence


def _linear(
    design: Floats, outcomes: Outcomes, shift: Floats, robust: bool
) -> tuple[Floats, Floats, Floats]:
    shifted = replace(outcomes, values=outcomes.values + shift)
    first = expand(design, shifted, np.zeros(design.shape[1]))
    bread = pseudo_inverse(first.information)
    at = expand(design, shifted, bread @ first.score)
    spare = max(len(design) - design.shape[1] - outcomes.intercepts, 1)
    covariance = bread @ at.meat(bread) @ bread if robust else bread * -2 * at.value / spare
    return at.coefficients, covariance, at.centred @ bread


def _held(events: Floats, arm: Integers, bounded: bool) -> Floats:
    """With each arm's total kept where a finite fit exists. It sees only the shifted totals."""
    sizes, totals = np.bincount(arm).clip(1), np.bincount(arm, events)
    wanted = totals.clip(_FEWEST_EVENTS, sizes - _FEWEST_EVENTS if bounded else None)
    return events + ((wanted - totals) / sizes)[arm]


def _exposure(design: Floats, outcomes: Outcomes, priors: Floats) -> tuple[Floats, float]:
    """A Cox model is a Poisson one given each person's baseline hazard, whose log this is.

    That model overstates the information, by the factor that comes second.
    """
    width = design.shape[1]
    at = penalised_mode(design, outcomes, np.zeros(width), np.diag(priors), np.ones(width))[0]
    linear = design @ at.coefficients
    hazard = at.weights * np.exp(-(linear - linear.mean()).clip(-30, 30))
    # One event's worth is spread evenly, so that having none looks like having a few.
    hazard = hazard + 1 / len(design)
    if not width:
        return np.log(hazard), 1.0
    column = at.centred[:, 0]
    column = column - at.weights @ column / max(at.weights.sum(), 1e-300)
    return np.log(hazard), max((at.weights @ column**2 + 1) / (at.information[0, 0] + 1), 1)
