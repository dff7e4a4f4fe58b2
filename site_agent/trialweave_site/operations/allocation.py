"""Which of the plan's covariates predict the arm, as where the ratio changed part way through."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary
from trialweave_protocol.bases import Levels, Ramp, Term
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import Counts, Statistic

MOST_GROUPS = 4
# Beyond twice the log of the number of groups tried: chance passes it in about 1 trial of 200.
IMBALANCE = 7.5


class Allocation(NamedTuple):
    groups: list[Term]  # each is 1 for the people in it
    design: Floats  # an intercept, then the groups
    chance: Floats


def allocation(vocabulary: Vocabulary, cohort: Cohort) -> Generator[Statistic, Any, Allocation]:
    """Groups are chosen on blurred counts. Where whole clusters are randomised, none is."""
    heights, candidates = Heights(cohort.covariates), _groups(vocabulary)
    chosen: list[Term] = []
    design, chance = np.ones((len(cohort), 1)), cohort.chance
    while candidates and len(cohort) and not cohort.rows.cluster and len(chosen) < MOST_GROUPS:
        contrast, weights = cohort.treatment - chance, chance * (1 - chance)
        total = weights.sum() + 1e-9
        contrast = contrast - weights * contrast.sum() / total
        sums = np.array([np.array([contrast, weights]) @ _members(heights, t) for t in candidates])
        names = [
            f"treated beyond chance in group {j} after {len(chosen)}" for j in range(len(sums))
        ]
        excess = np.array((yield Counts(names, sums[:, 0].round())))
        variance = sums[:, 1] * (1 - sums[:, 1] / total) + 1
        best = int(np.argmax(excess**2 / variance))
        if abs(excess[best]) < SURELY_SOMEONE or excess[best] ** 2 / variance[best] < (
            IMBALANCE + 2 * np.log(len(candidates))
        ):
            break
        chosen.append(candidates.pop(best))
        design = np.column_stack([design, _members(heights, chosen[-1])])
        shifts = np.linalg.lstsq(design, cohort.treatment - cohort.chance)[0]
        chance = (cohort.chance + design @ shifts).clip(0, 1)
    return Allocation(chosen, design, chance)


def _members(heights: Heights, term: Term) -> Floats:
    return term[0].evaluate(heights.covariates[:, term[0].covariate])


def _groups(vocabulary: Vocabulary) -> list[Term]:
    """Each level, each blank, and the people above each knot."""
    groups: list[Term] = []
    for place, shapes in enumerate(vocabulary.shapes):
        groups += [(shape,) for shape in shapes.catalogue if isinstance(shape, Levels)]
        knots = shapes.knots[:-1]
        groups += [(Ramp(covariate=place, low=k, high=k),) for k in knots[:: 1 + len(knots) // 24]]
    return groups
