"""A trial's part in the life table behind survival curves.

Why this is safe. It leaves only inside a total, at public times. In each interval the trial counts
by its chance of follow-up to the interval's end, so a late event, which stands for many censored
people in a curve, still moves the total by one person's weight at most. A tiny trial adds
its people's plain events and time.
"""

import numpy as np

from trialweave_numerics.life_tables import (
    FEWEST_FOR_A_CURVE,
    Intervals,
    actuarial_table,
    arm_table,
    period_scores,
)
from trialweave_protocol.operations.curves import LifeTable, LifeTableTotal, SumCurves, WeighCurves
from trialweave_protocol.operations.weigh import flattened
from trialweave_protocol.outcomes.curves import snapped
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.carried_people import People
from trialweave_site.unreleased import Total

# Of the best arm's survivors. With fewer, one person's censoring would swing the others' figures.
_FEWEST_SURVIVORS = 1 / 3


def sum_curves(request: SumCurves, cohort: Cohort) -> Total:
    """Every arm stands for the same people of each stratum, as Mantel and Haenszel weight them."""
    cohort = cohort.take(np.isin(cohort.arm, request.arms))
    stratum, arm = (
        np.unique(cohort.stratum, return_inverse=True)[1],
        np.searchsorted(request.arms, cohort.arm),
    )
    sizes = np.zeros((len(cohort), len(request.arms)))[: stratum.max(initial=-1) + 1]
    np.add.at(sizes, (stratum, arm), 1)
    harmonic = sizes.all(axis=1) / np.mean(1 / sizes.clip(1), axis=1)
    return _total(request, cohort, harmonic[stratum] / sizes[stratum, arm])


def weigh_curves(request: WeighCurves, cohort: Cohort) -> Total:
    if (people := People.asked(request, cohort)) is None:
        return Total(0 * request.parts())
    folds = people.cohort.folds(request.ratio.coefficients.shape[1])
    weights = people.weights(request, request.ratio)[np.arange(len(folds)), folds]
    return _total(request, people.cohort, weights / (2 * people.own_chance))


def _total(request: LifeTableTotal, cohort: Cohort, weights: Floats) -> Total:
    table = request.read(0 * request.parts())
    cohort, weights, at = cohort.take(weights > 0), weights[weights > 0], np.array(request.times)
    arms = cohort.arm == np.array(request.arms)[:, None]
    if not arms.any(axis=1).all():
        return Total(flattened(table))
    time = snapped(cohort.outcome, at, cohort.rows, cohort.factors)
    causes = np.array([cohort.event, cohort.competing & ~cohort.event])[: request.causes]
    people = [(time[arm], causes[:, arm], weights[arm]) for arm in arms]
    if request.several and arms.sum(axis=1).min() < FEWEST_FOR_A_CURVE:
        parts = [actuarial_table(*each, at) for each in people]
    else:
        parts = _from_curves(people, at, request.several)
    for place, (arm, each) in enumerate(zip(arms, parts, strict=True)):
        table.events[place] = np.cumsum(each.events, axis=1)
        table.kept[place] = each.exposed + np.append(0, table.events[place, :, :-1].sum(axis=0))
        table.variances[place] = np.cumsum(each.covariance[np.triu_indices(request.causes)], axis=1)
        table.at_risk[place] = np.count_nonzero(arm) - np.searchsorted(np.sort(time[arm]), at)
        if cohort.rows.cluster:
            together = np.bincount(cohort.cluster[arm], each.residuals)
            table.clustering[place] = each.residuals @ each.residuals, together @ together
    _add_hazards(table, request, cohort, time, arms)
    return Total(flattened(table))


def _from_curves(
    people: list[tuple[Floats, Flags, Floats]], at: Floats, several: bool
) -> list[Intervals]:
    own, parts = [arm_table(*each, at) for each in people], []
    # Where one arm's follow-up ends the others' do too, or the arms would be of different trials.
    free, uncensored = np.array([[a.free[1:], a.uncensored] for a in own]).transpose(1, 0, 2)
    survivors = np.maximum(free, _FEWEST_SURVIVORS * free.max(axis=0) + 1e-300)
    followed = np.minimum(uncensored, np.min(1 - free * (1 - uncensored) / survivors, axis=0))
    for (_, _, weights), each, chance in zip(people, own, followed.clip(0), strict=True):
        mass = weights.sum() * chance
        covariance = mass**2 * each.covariance
        if several:
            # Greenwood's variance is too small by one person in each trial, which adds up.
            covariance *= each.entering / (each.entering - 1).clip(1)
        residuals = mass[-1] * each.residuals
        parts.append(Intervals(mass * each.free[:-1], mass * each.incidence, covariance, residuals))
    return parts


def _add_hazards(
    table: LifeTable, request: LifeTableTotal, cohort: Cohort, time: Floats, arms: Flags
) -> None:
    cuts, efron = np.array(request.cuts), cohort.rows.model.efron
    for place, (later, ratios) in enumerate(zip(arms[1:], request.log_ratios, strict=False)):
        for stratum in np.unique(cohort.stratum):
            pair = (later | arms[0]) & (cohort.stratum == stratum)
            people = time[pair], cohort.event[pair], later[pair]
            table.hazards[place] += period_scores(*people, cuts, np.array(ratios), efron)
