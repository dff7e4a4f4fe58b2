"""Further noise in a fixed sum for the few people who move it by far more than its request allows.

A request's noise is for the usual person of the usual trial. Each site looks for its own unusual
ones, changes one's outcome, and runs the operation again to see how far each figure really moves.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trialweave_numerics.average_effect import LEAST_CHANCE, randomised
from trialweave_protocol.outcomes.continuous import median
from trialweave_protocol.outcomes.count import BRIEF
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.checks.columns import known
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.blur import FRESH, LASTING, Blur
from trialweave_site.release.draws import Draws
from trialweave_site.release.few_events import FEW
from trialweave_site.release.heavy_weights import MOST_PARTS

HEAVY = 3  # times the usual weight
MOST_FAR = 3  # people, since each costs the operation's time again
LEAST_SHARE = 0.1  # of a number's squares, below which the trial's other people hide someone


class Standout(NamedTuple):
    name: str  # the same in every analysis, so that they all share one draw
    person: int
    among: Flags  # that person, and those like them
    rivals: float = 0.0  # how much of that person's move the next few people have
    far: bool = False  # on a number, and not by weight


def far_people(cohort: Cohort) -> list[Standout]:
    """Whoever is alone far out on a number decides its slope. In a long tail nobody is alone."""
    found = []
    for (name, covariate), values in zip(
        cohort.rows.covariates.items(), cohort.covariates.T, strict=True
    ):
        if covariate.levels or len(present := known(values)) <= MOST_FAR:
            continue
        if np.ptp(present) ** 2 < LEAST_SHARE * len(present) * present.var():
            continue  # nobody can have that share, as is the rule among many people
        distances = np.fmax(np.abs(values - median(present)), 0)
        usual = np.partition(distances, -1 - MOST_FAR)[-1 - MOST_FAR]
        least = max(MOST_PARTS * usual, math.sqrt(LEAST_SHARE * distances @ distances))
        for at in np.flatnonzero(distances > least).tolist():
            among, label = np.arange(len(cohort)) == at, f"{name} {values[at]:.6e}"
            found.append(Standout(label, at, among, usual / distances[at], far=True))
    found.sort(key=lambda each: (each.rivals, each.name), reverse=True)
    return list({each.person: each for each in found[-MOST_FAR:]}.values())


def heavy_people(cohort: Cohort, chance: Floats | None) -> list[Standout]:
    """Those of a rare arm, the few left of a stratum, and those with a brief time at risk."""
    rows, everyone = cohort.rows, cohort.randomised()
    cell = cohort.stratum * rows.arms + cohort.arm
    weights = np.bincount(everyone.stratum)[cohort.stratum] / np.bincount(cell)[cell]
    weights /= np.count_nonzero(everyone.sizes)
    if chance is not None:
        own = np.where(cohort.treated, chance, 1 - chance)
        weights = np.maximum(weights, 0.5 / own.clip(LEAST_CHANCE)) * randomised(chance)
    if cohort.exposure is not None:
        weights /= (cohort.exposure / cohort.exposure.mean()).clip(BRIEF, 1)
    found = []
    for own in weights * (cohort.arm == np.arange(rows.arms)[:, None]):
        among = own > max(own.max() / MOST_PARTS, HEAVY)
        # More people than that hide each other, unless nearly all had the same outcome.
        if 0 < among.sum() <= 2 * FEW or _have_few_events(cohort, among):
            found.append(Standout("weight", int(own.argmax()), among))
    return found


def noise_for(
    standout: Standout,
    cohort: Cohort,
    move: Callable[[Cohort], Floats],
    hidden: Floats,
    residual_part: float,
    draws: tuple[Blur, Draws],
) -> tuple[Floats, Floats]:
    """For each figure, the error to add and its variance. `hidden` is what its noise is now."""
    (name, person, among, rivals, far), (blur, fresh) = standout, draws
    changed, steps = _with_another_outcome(cohort, person, far, residual_part)
    moved = np.sign(steps) * move(changed)
    variances = (moved**2 - (MOST_PARTS * np.hypot(hidden, rivals * moved)) ** 2).clip(0)
    # Half of the move leaves one outcome in doubt, but a small count needs all of one event's.
    few = among.sum() > 1 and _have_few_events(cohort, among)
    variances /= min(abs(steps), MOST_PARTS) ** 2 if few else MOST_PARTS**2
    label = blur.outcome_name(int(cohort.arm[person]), f"standout {name} ")
    shared = blur.figure(label, float(cohort.summands[among].sum()))
    draw = LASTING * shared + FRESH * fresh.about(label).normal(len(moved))
    return np.sign(moved) * np.sqrt(variances) * draw, variances


def _have_few_events(cohort: Cohort, among: Flags) -> bool:
    kind, events = cohort.rows.kind, np.count_nonzero(cohort.event[among])
    countable = among.any() and (kind.has_events or kind.is_whole)
    return bool(countable and min(events, among.sum() - events) <= FEW)


def _with_another_outcome(
    cohort: Cohort, person: int, far: bool, residual_part: float
) -> tuple[Cohort, float]:
    """By one person's part, and how many events or levels that is up or down."""
    kind, outcome, event = cohort.rows.kind, cohort.outcome.copy(), cohort.event.copy()
    own, competing, visits = outcome[person], cohort.competing.copy(), cohort.visits
    steps = 1.0
    if kind.has_events:
        up = event[person] = not event[person]
        outcome[person], competing[person] = up, False
        if kind.has_follow_up:
            # In a Cox model, someone of vast risk who lasted would outweigh every risk set.
            lasting = own if cohort.rows.family == "cox" and far else cohort.outcome.max()
            outcome[person] = own / 2 if up else lasting
    else:
        up, step = own < outcome.mean() or own == 0, kind.person_part(cohort.summands)
        if kind.has_one_scale:
            step = min(step, residual_part)
        if cohort.exposure is not None:
            # A count's spread falls at least with the root of the time at risk.
            step = max(
                step * math.sqrt(min(cohort.exposure[person] / cohort.exposure.mean(), 1)), 1
            )
        outcome[person] += step if up else -step
        if kind.is_whole:
            outcome[person] = np.clip(math.floor(outcome[person]), 0, max(cohort.outcome.max(), 1))
            event[person], steps = outcome[person] > 0, max(abs(outcome[person] - own), 1)
    if visits is not None:
        visits = visits.copy()
        visits[person, cohort.earlier.shape[1]] = outcome[person]
    changed = cohort.with_outcomes(outcome=outcome, event=event, competing=competing, visits=visits)
    return changed, steps if up else -steps
