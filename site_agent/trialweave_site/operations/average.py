"""A trial's share in the average effect of a pool."""

import numpy as np

from trialweave_numerics.learners.linear import Imputer
from trialweave_numerics.scoring import joint_fit
from trialweave_protocol.operations.average import SumAverage
from trialweave_site.operations.context import Context, Summands
from trialweave_site.release.cells import cell_counts
from trialweave_site.release.coarsening import coarse_products, coarse_values
from trialweave_site.release.policy import ROWS_PER_MODEL_TERM

COLUMNS = 2  # the two arms' means; coefficients that adjust them stay here


def sum_average(request: SumAverage, context: Context) -> Summands:
    cohort, people = context.cohort, len(context.cohort)
    if cell_counts(cohort.treated).min() < 2:
        return Summands(np.zeros(3), COLUMNS)
    features = cohort.sample().features()
    lines = Imputer.of(features).design(features)
    lines = lines[:, : None if ROWS_PER_MODEL_TERM * lines.shape[1] <= people else 1]
    fit = joint_fit(lines, lines[:, :1], cohort.treatment, cohort.outcome)
    residual = cohort.outcome - lines @ fit.baseline

    effect, influence = 0.0, np.zeros(people)
    for sign, arm in ((1, cohort.treated), (-1, ~cohort.treated)):
        mean, size, clusters = residual[arm].mean(), arm.sum(), len(np.unique(cohort.cluster[arm]))
        effect += sign * mean
        correction = np.sqrt(clusters / max(clusters - 1, 1))
        influence[arm] = sign * (residual[arm] - mean) / size * correction
    # Fitting the lines makes the residuals too small, and costs as much again.
    inflation = (people - 2) / (people - 1 - lines.shape[1])
    variance = np.square(np.bincount(cohort.cluster, influence)).sum() * inflation**2
    if context.anchoring and context.policy.guarded:
        # Exact sums of a few fractions could be solved for a small member's counts.
        random, covariance = context.random("average"), np.array([[variance]])
        effect = coarse_values(np.array([effect]), covariance, people, random).item()
        variance = coarse_products(covariance, people, random).item()
    return Summands(np.array([people, people * effect, people**2 * variance]), COLUMNS)
