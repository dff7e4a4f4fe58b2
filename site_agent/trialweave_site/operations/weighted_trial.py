"""One trial carried to the target by itself, to compare with the others.

Every estimate is a weighted sum of outcomes, with weights from the covariates alone.
"""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np

from trialweave_numerics.balancing import effective_size, nearest_weights
from trialweave_numerics.tall_matrices import leverages, take_rows
from trialweave_protocol.operations.weigh import WeighAlone
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.carried_people import People
from trialweave_site.unreleased import Counts, Deciding, Estimates, Fit

_PEOPLE_PER_COLUMN = 10  # in an arm, below which its regression gets a ridge
_ROOM_FOR_ALL = 4
_FEWEST_TO_WEIGH = 8  # people at a level, by its blurred count


def plain_means(people: People, centres: Floats) -> tuple[Floats, Floats]:
    """Each arm's mean less its centre, and everyone's influence on it, times the trial's size."""
    if not people.in_arm.any(axis=0).all():
        return np.zeros(2), np.zeros((len(people.outcome), 2))
    shares, outcome = (
        len(people.outcome) * _shares(people, people.evenness),
        people.outcome[:, None] - centres,
    )
    totals = np.sum(shares * outcome, axis=0)
    units = np.count_nonzero(people.by_cluster(people.in_arm.astype(float)), axis=0)
    # One unit has no spread of its own, so it is measured from the centre of all the trials.
    spread = outcome - (units > 1) * totals / len(outcome)
    return totals, shares * spread * np.sqrt(units / np.maximum(units - 1, 1))


def weigh_alone(request: WeighAlone, cohort: Cohort) -> Deciding:
    people, unmatched = yield from _without_rare_levels(request, cohort)
    n, target = len(people.outcome), request.target_means
    terms, estimators = (
        slice(1, 1 + len(request.features.centres)),
        2 + 2 * (cohort.room >= _ROOM_FOR_ALL),
    )
    linear, errors = np.zeros((2, n, 4, 2))  # people × estimators × arms
    effective, shortfall = np.zeros(3), 0.0
    if people.in_arm.any(axis=0).all():
        lines, wanted = people.design[:, terms], target[terms]
        # Heavy weights draw much noise, and the regression makes up for what lighter ones leave.
        kept = 0.25 if request.recipe.learners else 0.1
        weights = nearest_weights(lines, people.evenness, kept, wanted)
        shares = _shares(people, weights)
        if request.recipe.by_arm:
            base = people.evenness / people.own_chance
            for arm, rows in enumerate(people.in_arm.T):
                shares[rows, arm] = nearest_weights(
                    take_rows(lines, rows), base[rows], kept, wanted
                )
        linear[:, 0], errors[:, 0] = (
            _shares(people, people.evenness),
            plain_means(people, np.zeros(2))[1] / n,
        )
        effective = np.array([effective_size(each) for each in (*shares.T, weights)])
        # A level's indicator has a deviation of a half at most.
        spreads = np.where(np.array(request.features.categories) < 0, 1, 0.5)
        shortfall = n * max(np.abs((weights @ lines - wanted) / spreads).max(), 2 * unmatched) / 2
        for arm in range(2):
            linear[:, 1:, arm], errors[:, 1:, arm] = _carried(request, people, arm, shares, weights)
    linear, errors = (each[:, :estimators].reshape(n, 2 * estimators) for each in (linear, errors))
    units, influence = people.by_cluster(errors), np.zeros((len(cohort), 2 * estimators))
    influence[people.kept] = linear
    fit = Fit(people.outcome @ linear, units.T @ units, influence)
    names = [f"effective size {place} for {request.digest()}" for place in range(3)]
    return {
        "means": Estimates.linear(fit),
        "effective": Counts(names, effective.round()),
        "shortfall": Counts([f"shortfall for {request.digest()}"], [round(shortfall)]),
    }


def _without_rare_levels(
    request: WeighAlone, cohort: Cohort
) -> Generator[Counts, Any, tuple[People, float]]:
    """Weights on a level's few people would count them, so it is taken as matched. Also returns
    the most by which such a level's blurred share falls short of the target's."""
    people, features = People.of(cohort, request, None), request.features
    if cohort.room > len(cohort):  # only under `open`
        return people, 0.0
    rare, unmatched = np.zeros(len(features.centres), dtype=bool), 0.0
    for place, (name, covariate) in enumerate(cohort.rows.covariates.items()):
        if covariate.levels:
            counts = np.array((yield Counts(covariate.cells(name), cohort.level_counts(place))))
            own, few = np.array(features.categories) == place, counts < _FEWEST_TO_WEIGH
            # The first level has no term, so it is matched through all the others.
            rare[own] = few[1:] | few[0]
            wanted = request.target_means[1:][: len(own)][own]
            gaps = np.append(1 - wanted.sum(), wanted) - counts / max(counts.sum(), 1)
            unmatched = max(unmatched, gaps[few].max(initial=0))
    if not rare.any():
        return people, 0.0
    held = np.r_[False, rare, [rare[each.first] | rare[each.second] for each in features.listed]]
    return replace(people, design=np.where(held, request.target_means, people.design)), unmatched


def _shares(people: People, weights: Floats) -> Floats:
    """People × arms. Each arm's add up to 1, so the outcome's zero does not matter."""
    shares = people.in_arm * (weights / people.own_chance)[:, None]
    return shares / np.maximum(shares.sum(axis=0), 1e-300)


def _carried(
    request: WeighAlone, people: People, arm: int, shares: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """For the three adjusted estimators, each outcome's multiplier and each person's influence."""
    rows, own = people.in_arm[:, arm], shares[:, arm]
    design, width = people.design[:, 1:], people.design.shape[1]
    within = design.T.compress(rows, axis=1).T
    within -= (centre := within.mean(axis=0))
    # Few people, or a level that the trial lacks, must not send the regression far.
    ridge = (
        1.0 if rows.sum() < _PEOPLE_PER_COLUMN * width or request.recipe.learners else 1e-9
    ) / 4
    products = within.T @ within
    gram = products + ridge * np.diag(request.features.reach[1:] ** 2)
    inverse = np.asarray(np.linalg.pinv(gram, hermitian=True), dtype=np.float64)
    gap = request.target_means[1:] - centre
    imputed, robust = rows / rows.sum(), own.copy()
    imputed[rows] += within @ (inverse @ gap)
    robust[rows] += within @ (inverse @ (gap - own[rows] @ within))

    outcome = people.outcome - people.outcome[rows].mean()
    slopes = inverse @ (outcome[rows] @ within)
    fitted = design @ slopes - centre @ slopes
    leverage = np.full(len(rows), 1 / rows.sum())
    leverage[rows] += leverages([within], inverse, products)
    residuals = (outcome - fitted) / (1 - np.minimum(leverage, 0.9)) ** 0.75
    unbalanced = (own - weights) * (fitted - weights @ fitted) * (not request.recipe.by_arm)
    errors = [robust * residuals, imputed * residuals, own * residuals + unbalanced]
    return np.column_stack([robust, imputed, own]), np.column_stack(errors)
