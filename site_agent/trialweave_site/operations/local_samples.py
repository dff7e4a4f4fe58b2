"""A cohort as a trial's own learner takes it."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.learners.forests import PROPENSITY_BOUND
from trialweave_numerics.learners.smoother import Smoother
from trialweave_numerics.samples import Sample
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort

LEAST_PART = 0.05  # of one person's part in the outcome itself
PART_ROWS = 2000


def sample_of(cohort: Cohort, chance: Floats) -> Sample:
    """People with no chance of an arm stay, for what they tell of the outcome without the other."""
    return replace(cohort.sample(), probability=chance.clip(PROPENSITY_BOUND, 1 - PROPENSITY_BOUND))


def can_learn(sample: Sample) -> bool:
    """Every fold's fit needs two people of each arm."""
    return bool(min(sample.treatment.sum(), len(sample) - sample.treatment.sum()) >= 3)


def counted(cohort: Cohort) -> Floats:
    """People × arms: a secret number about 1 in each person's own arm."""
    return np.eye(2)[cohort.arm] * 2 * (cohort.lot[:, None] * 64 % 1)


def residual_part(cohort: Cohort, sample: Sample) -> float:
    """One event, or one person's part in what the covariates and arm leave of a measurement."""
    whole = cohort.part_in(sample.outcome)
    if cohort.rows.scale.part or not can_learn(sample):
        return whole
    if (key := ("residual part", len(sample.levels))) not in cohort.memory:
        rows = sample.some_rows(PART_ROWS, cohort.seed)
        contrast, outcome = (sample.treatment - sample.propensity)[rows], sample.outcome[rows]
        fit = Smoother.fitted(sample.features()[rows], contrast, outcome, cohort.seed)
        left = cohort.part_in(outcome - fit.held_out_outcome - contrast * fit.held_out_effect)
        cohort.memory[key] = min(max(left, LEAST_PART * whole), whole)
    return float(cohort.memory[key])
