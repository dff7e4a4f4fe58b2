"""Secret swaps that hide a level's few events from the models, which cannot just withhold it.

Two people of one arm, one with the event and one without, exchange their values of one covariate.
The arms' sizes and events, each covariate's distribution in them, and every other covariate's
relation to the outcome stay exactly as they were. The level's count stays right on average.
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
                rarer = events == counts[level].argmin()
                first, second = _partners(treated == arm, levels == level, rarer, stream)
                for column in (covariates[:, place], levels):
                    column[first], column[second] = column[second], column[first]
    return cohort if covariates is cohort.covariates else replace(cohort, covariates=covariates)


def _exposed(counts: Integers, policy: Policy) -> list[int]:
    """The levels with few events or few non-events. The last of all moves with the others."""
    fewest = counts.min(axis=1)
    order = [level for level in np.argsort(fewest, kind="stable").tolist() if counts[level].any()]
    exposed = [level for level in order if 0 < fewest[level] < policy.smallest_cell]
    return exposed[: len(order) - 1]


def _partners(
    arm: Flags, inside: Flags, rarer: Flags, random: np.random.Generator
) -> tuple[Integers, Integers]:
    """Who leaves the level, and who joins it."""
    count = int(np.count_nonzero(arm & inside & rarer))
    step, further = int(random.integers(-1, 2)), int(random.choice([-1, 1]))
    # With one left, the level's sum of a mostly zero outcome would be that person's value.
    step += further * (count + step == 1)
    leaves = rarer if step < 0 else ~rarer
    sides = [np.flatnonzero(arm & side) for side in (inside & leaves, ~inside & ~leaves)]
    pairs = min(abs(step), *map(len, sides))
    return random.permutation(sides[0])[:pairs], random.permutation(sides[1])[:pairs]
