"""How different the missing outcomes would have to be, to change an analysis's conclusion.

Each dropout's outcome is moved by δ from what the analysis assumes. A trial's effect then moves
with its share of dropouts, and the pooled effect by the trials' weights. The standings hold all
that this needs, so it asks the sites for nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import AnalysisResult, Estimate, ShiftedArm, TippingPoint
from trialweave.checks.flow import randomised_trials, total_lost
from trialweave_protocol.layout import OVERALL
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.wire import Floats

_POINTS = 41  # on a curve
_ALL_OR_NONE = 12.0  # in log odds: every dropout has the event, or none has
_WIDEST_LOG_ODDS = 4.0  # on a curve, unless the conclusion changes further out
# By measure, the scale on which the arms' risks are compared. A mean needs none.
_OF_RISKS: dict[str, Callable[[Floats], Floats]] = {
    "risk-difference": np.asarray,
    "log-risk-ratio": np.log,
    "log-odds-ratio": logit,
}


class Losses(NamedTuple):
    """By trial, and then by arm."""

    weights: Floats  # in the pooled effect
    shares: Floats  # of those randomised, who lack the outcome
    risks: Floats | None  # of the event, for a binary outcome
    assumed: Floats | None  # the dropouts'


def with_tipping_point(result: AnalysisResult, federation: Federation) -> AnalysisResult:
    rows, overviews = randomised_trials(federation)
    trials = {
        name: each
        for name, each in overviews.items()
        if name not in result.sites_left_out and min(each.people) > 0
    }
    binary = result.measure in _OF_RISKS
    if not (rows and trials and OVERALL in result.estimates) or rows.arms != 2:
        return result
    lost = total_lost(federation.roster, trials)
    if not (
        lost.any() and (rows.kind.is_yes_or_no if binary else result.measure == "mean-difference")
    ):
        return result
    people, dropouts = (
        np.array([getattr(each, name) for each in trials.values()]) for name in ("people", "lost")
    )
    risks = _risks(list(trials.values())) if binary else None
    if binary and risks is None:
        return result
    jumps = rows.missing_outcomes == "jump-to-reference"
    losses = Losses(
        _weights(result, dict(zip(trials, people, strict=True))),
        # Blurred counts stay as they are, even if negative, so that their average is fair.
        dropouts / np.maximum(people + dropouts, people / 2) * (lost > 0),
        risks,
        risks[:, [0, 0]] if jumps and risks is not None else risks,
    )
    found = tipping_point(result.estimates[OVERALL], result.measure, losses)
    sds = [sd for each in trials.values() for sd in each.sds]
    spread = {"outcome_sd": float(np.median(sds))} if sds else {}
    return result.model_copy(update={"tipping_point": found and found.model_copy(update=spread)})


def tipping_point(estimate: Estimate, measure: str, losses: Losses) -> TippingPoint | None:
    """The width of the interval is held as it is."""
    arms = {
        name: _shifted(estimate, measure, losses, arm)
        for name, arm in (("treated", 1), ("control", 0))
        if losses.weights @ losses.shares[:, arm] > 0
    }
    scale = "outcome" if losses.risks is None else "log-odds"
    return TippingPoint(scale=scale, arms=arms) if arms else None


def _shifted(estimate: Estimate, measure: str, losses: Losses, arm: int) -> ShiftedArm:
    shares, sign = losses.shares[:, arm], 1 if arm else -1

    def change(shift: float) -> float:
        if losses.risks is None or losses.assumed is None:
            return float(sign * shift * losses.weights @ shares)
        # On the pooled arm, since a small trial's blurred share and risk are far from linear.
        share, risk, assumed = losses.weights @ [*zip(shares, *by_trial, strict=True)]
        moved = expit(logit(assumed) + np.array([0, shift]))
        before, after = _OF_RISKS[measure]((1 - share) * risk + share * moved)
        return float(sign * (after - before))

    by_trial = [each[:, arm] for each in (losses.risks, losses.assumed) if each is not None]
    # The end of the interval that is nearer to no effect has to reach it.
    needed = -min(estimate.lower, estimate.upper, key=abs)
    shift: float | None
    if losses.risks is None:
        shift = needed / change(1)
        reach = 1.5 * max(abs(shift), estimate.se / abs(change(1)))
    else:
        ends = [change(end) - needed for end in (-_ALL_OR_NONE, _ALL_OR_NONE)]
        shift = None
        if ends[0] * ends[1] < 0:
            # Only a binary outcome with losses pays for this import.
            from scipy.optimize import brentq

            shift = brentq(lambda each: change(each) - needed, -_ALL_OR_NONE, _ALL_OR_NONE)
        reach = max(1.2 * abs(shift), 1.5) if shift is not None else _WIDEST_LOG_ODDS
    shifts = np.linspace(-reach, reach, _POINTS).tolist()
    return ShiftedArm(
        missing=losses.weights @ shares,
        shift=shift,
        shifts=shifts,
        estimates=[estimate.estimate + change(each) for each in shifts],
    )


def _risks(overviews: list[Overview]) -> Floats | None:
    """Never 0 or 1. A trial that gives none has those of all."""
    counted = [(each.events, each.people) for each in overviews if each.events]
    if not counted:
        return None
    events, people = np.array(
        [(o.events, o.people) if o.events else np.sum(counted, axis=0) for o in overviews]
    ).swapaxes(0, 1)
    return np.asarray((events.clip(0, people) + 0.5) / (people + 1))


def _weights(result: AnalysisResult, people: dict[str, Floats]) -> Floats:
    """Inverse variances. A trial with no row has the variance of a typical one of its size, and
    published trials keep their share, in which nobody is moved."""
    sizes = {name: 1 / np.sum(1 / own) for name, own in people.items()}
    variances = {
        name: each.estimates[OVERALL].se ** 2
        for name, each in result.trials.items()
        if OVERALL in each.estimates
    }
    overall = result.estimates[OVERALL]
    units = [variances[name] * size for name, size in sizes.items() if name in variances]
    unit = np.median(units) if units else overall.se**2 * sum(sizes.values())
    variances = {name: unit / size for name, size in sizes.items()} | variances
    weights = 1 / (np.array(list(variances.values())) + (getattr(overall, "tau2", None) or 0))
    return np.asarray(weights / weights.sum())[: len(sizes)]
