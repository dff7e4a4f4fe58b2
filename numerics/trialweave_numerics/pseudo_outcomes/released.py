"""Pseudo-outcomes for a steered sum, each from the person's own row and from released models.

The outcome's model is whatever the learner has fitted so far. A site applies these functions to
its people, and the coordinator to made-up ones.
"""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.pseudo_outcomes.censoring import telescoped
from trialweave_numerics.pseudo_outcomes.nuisances import LARGEST_WEIGHT
from trialweave_numerics.regression import softplus
from trialweave_protocol.bases import weighted_sum
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.losses import Losses, stages_of
from trialweave_protocol.outcomes.scales import Scale
from trialweave_protocol.wire import Flags, Floats, Integers

_HAZARDS = np.geomspace(60, 0.005, 80)  # of the event, over the whole time to the horizon
# Of the stages, when the largest weighted residuals arise. Few events come after the first, and a
# restricted mean has less and less left to lose.
_LATE, _EARLY = 0.8, 0.35


class Course(NamedTuple):
    """How far each person was followed."""

    covariates: Floats
    arm: Integers
    reached: Floats  # in stages, when they were lost, had an event or came to the end
    lost: Flags
    latest: Floats  # people × stages: the last value that was seen before each, or NaN

    def at(self, stage: int) -> Floats:
        """The covariates of the model of losses."""
        when = np.full(len(self.arm), stage)
        return np.column_stack([self.covariates, self.arm, when, self.latest[:, stage]])

    @property
    def exposure(self) -> Floats:
        """People × stages: the share of each for which they were followed."""
        return (self.reached[:, None] - np.arange(self.latest.shape[1])).clip(0, 1)

    def onward_columns(self, expected: Floats) -> Floats:
        """People × stages × the terms of `Losses.onward`, which are 0 until a value is seen."""
        stages, gap = self.latest.shape[1], self.latest - expected[:, None]
        terms = np.broadcast_arrays(1.0, self.arm[:, None], np.arange(stages) / stages, gap)
        return np.where(np.isnan(gap)[..., None], 0, np.stack(terms, axis=2))


def weights_of(course: Course, losses: Losses | None) -> Floats:
    """People × (stages + 1): the inverse chance of being there at the start of each, or 0."""
    hazards = course.exposure
    for stage in range(hazards.shape[1]):
        hazards[:, stage] *= softplus(losses.hazard.evaluate(course.at(stage))) if losses else 0
    totals = np.pad(np.cumsum(hazards, axis=1), ((0, 0), (1, 0)))
    gone = course.lost[:, None] & (course.reached[:, None] < np.arange(totals.shape[1]))
    return np.where(gone, 0, np.exp(np.minimum(totals, np.log(LARGEST_WEIGHT))))


def from_released(
    rows: CohortDefinition, course: Course, values: Floats, expected: Floats, losses: Losses | None
) -> Floats:
    """`values` count for those who were not lost. `expected` is their mean, by arm too."""
    if rows.model.horizon:
        onward = _having_lasted(rows.scale, expected, stages_of(rows))
    else:
        coefficients = np.array(losses.onward if losses else (0.0,) * 4)
        onward = expected[:, None] + weighted_sum(course.onward_columns(expected), coefficients)
    return telescoped(weights_of(course, losses), onward, np.where(course.lost, 0, values))


class Inflation(NamedTuple):
    """What weighting does to residuals, by the covariates alone."""

    variance: Floats
    unit: Floats  # that they are divided by before they are clipped


def inflation(rows: CohortDefinition, covariates: Floats, losses: Losses | None) -> Inflation:
    people, stages = len(covariates), stages_of(rows)
    if losses is None:
        return Inflation(np.ones(people), np.ones(people))
    followed = np.full(people, stages * 1.0), np.zeros(people, dtype=bool)
    unseen = np.full((people, stages), np.nan)
    weights = np.array(
        [
            weights_of(Course(covariates, np.full(people, arm), *followed, unseen), losses)
            for arm in range(2)
        ]
    )
    # Censoring comes at any time in a period, and dropout before the visit.
    met = (weights[..., :-1] + weights[..., 1:]) / 2 if rows.model.horizon else weights[..., 1:]
    variance = met.mean(axis=(0, 2)) / losses.typical
    when = _EARLY if rows.model.horizon and not rows.scale.binary else _LATE
    largest = weights[..., round(when * stages)].max(axis=0)
    return Inflation(variance, largest if rows.scale.bounded else np.sqrt(variance))


def _having_lasted(scale: Scale, expected: Floats, periods: int) -> Floats:
    """The mean of those who last to the middle of each period, if their hazard is constant."""
    free, worst = scale.event_free, scale.limits[scale.sign > 0]
    share = ((expected - worst) / (free - worst)).clip(0.01, 0.999)[:, None]
    left = 1 - (np.arange(periods) + 0.5) / periods
    if scale.binary:
        return worst + (free - worst) * share**left
    hazard = np.interp(share, -np.expm1(-_HAZARDS) / _HAZARDS, _HAZARDS)
    return worst + (free - worst) * (1 - left - np.expm1(-hazard * left) / hazard)
