"""Subgroups of one cohort. The whole less some of them is the rest, which must be safe as well."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.weigh import Level
from trialweave_protocol.wire import Flags
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.cells import few_valued, has_small, require_cells
from trialweave_site.release.policy import Policy


def members(cohort: Cohort, within: Level | None, policy: Policy) -> Flags:
    """The people of an approved subgroup, if answers about them may leave."""
    if within is None:
        return np.ones(len(cohort), dtype=bool)
    if within.covariate not in cohort.rows.moderators:
        raise Refusal(Code.NOT_PERMITTED, f"the plan has no subgroups by {within.covariate}")
    levels = cohort.covariates[:, list(cohort.rows.covariates).index(within.covariate)]
    require_cells(cohort.take(levels == within.level), policy)
    # A target's levels have k people each already, and there is no outcome to divide them further.
    if policy.guarded and cohort.rows.treatment:
        shown = [each for each in np.unique(levels) if _passes(cohort, levels == each, policy)]
        rest = ~np.isin(levels, shown)
        if rest.any() and not _passes(cohort, rest, policy):
            # Any level that passes covers the rest, so the smallest is held back with it.
            cover = min(shown, key=lambda level: np.count_nonzero(levels == level))
            policy.require(within.level != cover, "another subgroup's small count would follow")
    return levels == within.level


def unlinked(
    cohort: Cohort, covariate: str, policy: Policy, random: Callable[[str], np.random.Generator]
) -> tuple[Cohort, tuple[str, ...]]:
    """With each category shuffled whose table with `covariate` has a small cell, and their names.

    The subgroups' means then still add up to the whole's, and say nothing of that table.
    """
    covariates, names, shuffled = (
        cohort.covariates.copy(order="F"),
        list(cohort.rows.covariates),
        [],
    )
    groups = cohort.covariates[:, names.index(covariate)]
    discrete = (np.array(cohort.rows.levels) > 0) | few_valued(covariates, 3)
    for position in np.flatnonzero(discrete):
        cells = np.column_stack([groups, covariates[:, position]])
        if has_small(np.unique(cells, axis=0, return_counts=True)[1], policy):
            random(f"unlink {covariate} {names[position]}").shuffle(covariates[:, position])
            shuffled.append(names[position])
    return replace(cohort, covariates=covariates), tuple(shuffled)


def _passes(cohort: Cohort, people: Flags, policy: Policy) -> bool:
    try:
        require_cells(cohort.take(people), policy)
    except Refusal:
        return False
    return True
