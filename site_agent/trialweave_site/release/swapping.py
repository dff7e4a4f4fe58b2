"""Secret swaps that hide a level's few events from the models, which cannot just withhold it.

Two people of one arm, one with the event and one without, exchange their values of one covariate.
The arms' sizes and events, each covariate's distribution in them, and every other covariate's
relation to the outcome stay exactly as they were. Every level's count stays right on average.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trialweave_protocol.wire import Flags, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.cells import few_valued, outcome_division
from trialweave_site.release.policy import Policy


def with_swaps(
    cohort: Cohort, policy: Policy, random: Callable[..., np.random.Generator]
) -> Cohort:
    """Complete cases are left be: the regressions on them withhold such terms, and are exact."""
    if not policy.guarded or cohort.rows.complete or not (division := outcome_division(cohort)):
        return cohort
    covariates, treated, events = cohort.covariates, cohort.treated, division[0]
    grouped = few_valued(covariates) | np.greater(cohort.rows.levels, 0)
    for place, name in enumerate(cohort.rows.covariates):
        values = cohort.covariates[:, place]
        if not (grouped[place] or np.isnan(values).any()):
            continue
        labels = values if grouped[place] else np.isnan(values)
        distinct, levels = np.unique(labels, return_inverse=True)
        table = np.bincount(4 * levels + 2 * treated + events, minlength=4 * len(distinct))
        for arm, counts in enumerate(table.reshape(-1, 2, 2).swapaxes(0, 1)):
            for level in _exposed(counts, policy):
                if covariates is cohort.covariates:
                    covariates = covariates.copy(order="F")
                stream = random(name, str(arm), str(distinct[level]))
                first, second = _partners(treated == arm, levels, level, events, stream)
                for column in (covariates[:, place], levels):
                    column[first], column[second] = column[second], column[first]
    return cohort if covariates is cohort.covariates else replace(cohort, covariates=covariates)


def _exposed(counts: Integers, policy: Policy) -> list[int]:
    """The levels with few events or few non-events. Of two levels, one moves with the other."""
    fewest = counts.min(axis=1)
    order = [level for level in np.argsort(fewest, kind="stable").tolist() if counts[level].any()]
    exposed = [level for level in order if 0 < fewest[level] < policy.smallest_cell]
    return exposed if len(order) > 2 else exposed[: len(order) - 1]


def _partners(
    arm: Flags, levels: Integers, level: int, events: Flags, random: np.random.Generator
) -> tuple[Integers, Integers]:
    """Who leaves the level, and who joins it.

    The other level is drawn before the direction, or events would drift to where there are fewest.
    """
    counts = np.bincount(2 * levels[arm] + events[arm], minlength=2 * levels.max() + 2)
    counts = counts.reshape(-1, 2)
    odds = counts.min(axis=1) + 1e-6 * counts.any(axis=1)
    odds[level] = 0
    other = int(random.choice(len(odds), p=odds / odds.sum()))
    step = _step(counts[level], counts[other], random)
    leaves = events if step < 0 else ~events
    leaving, joining = arm & (levels == level) & leaves, arm & (levels == other) & ~leaves
    first, second = (random.permutation(np.flatnonzero(side)) for side in (leaving, joining))
    return first[: abs(step)], second[: abs(step)]


def _step(own: Integers, other: Integers, random: np.random.Generator) -> int:
    """The change in the level's events, with mean zero if both levels have both outcomes."""
    if not own.all():
        return 0  # An earlier swap has moved it as far as it goes, so it could only move back.
    steps = np.arange(-min(own[1], other[0]), min(own[0], other[1]) + 1)
    # With one left, a level's sum of a mostly zero outcome would be that person's value.
    allowed = steps[(own[1] + steps != 1) & (other[1] - steps != 1)]
    allowed = allowed if len(allowed) else steps
    wanted = np.clip(random.integers(-1, 2), allowed[0], allowed[-1])
    below, above = allowed[allowed <= wanted][-1], allowed[allowed >= wanted][0]
    return int(above if random.uniform(below, above) < wanted else below)
