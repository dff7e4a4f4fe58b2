"""A trial's share in the average effect. Only the total over all trials can be read."""

import numpy as np

from trialweave_numerics.hierarchical.average import average_effect
from trialweave_numerics.hierarchical.vocabulary import Heights, vocabulary_of
from trialweave_protocol.operations.average import SumAverage
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.allocation import allocation
from trialweave_site.unreleased import Deciding, Total


def sum_average(request: SumAverage, cohort: Cohort) -> Deciding:
    vocabulary = vocabulary_of(request.axes)
    found = yield from allocation(vocabulary, cohort)
    lines = Heights(cohort.covariates).design([*vocabulary.lines, *vocabulary.scores])
    people, effect, variance, _ = average_effect(
        cohort.outcome / request.part,
        cohort.treatment,
        found.chance,
        cohort.cluster,
        found.design[:, 1:],
        lines,
    )
    return Total(np.array([people, people * effect, people**2 * variance]))
