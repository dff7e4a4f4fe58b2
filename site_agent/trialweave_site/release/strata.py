"""Effects in ranked groups. Whatever the score, two rankings cannot be subtracted to a person.

Groups are equal shares, so no score makes one small and no count or cut point need leave. Each
person's part in a sum is bounded, and each sum gets secret noise the size of that bound.
"""

import numpy as np

from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_protocol.operations.appraise import GROUPS, Strata
from trialweave_protocol.wire import Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.bases import leverage
from trialweave_site.release.policy import Policy

_REACH = 1.5  # times the k-th largest distance from the median
_MOST_BLUR = 0.5  # of a variance, on the log scale


def bounded(values: Floats, policy: Policy) -> tuple[Floats, float]:
    """The values within a reach of their median, and the noise that hides one of them in a sum."""
    if not policy.guarded:
        return values, 0.0
    median = np.median(values)
    reach = _REACH * float(np.sort(np.abs(values - median))[-policy.smallest_cell])
    return np.clip(values, median - reach, median + reach), reach


def perturbed(
    outcome: Floats, design: Floats, event: float, policy: Policy, random: np.random.Generator
) -> Floats:
    """For a regression whose coefficients leave with no check of its cells' outcomes.

    Noise follows leverage, so the sum over any cell, of whatever size, is out by a whole `event`,
    and by at least a residual standard deviation.
    """
    if not policy.guarded:
        return outcome
    outcome = bounded(outcome, policy)[0]
    residual = outcome - design @ (pseudo_inverse(design.T @ design) @ (outcome @ design))
    part = max(event, float(residual.std()))
    return outcome + part * np.sqrt(leverage(design)) * random.standard_normal(len(outcome))


def ranked_groups(score: Floats, part: Integers, random: np.random.Generator) -> Integers:
    """Equal groups within each part. Ties fall at random."""
    order = np.lexsort((random.random(len(score)), score, part))
    sizes = np.bincount(part)
    ranks = np.arange(len(score)) - (np.cumsum(sizes) - sizes)[part[order]]
    groups = np.empty(len(score), dtype=np.intp)
    groups[order] = (2 * ranks + 1) * GROUPS // (2 * sizes[part[order]])
    return groups


def strata(
    cohort: Cohort,
    groups: Integers,
    score: Floats,
    residual: Floats,
    policy: Policy,
    random: np.random.Generator,
) -> Strata | None:
    """None if a group is short of an arm. `residual` is the outcome less any prediction of it."""
    cells = 2 * groups + cohort.treated
    sizes = np.bincount(cells, minlength=2 * GROUPS).reshape(GROUPS, 2)
    if sizes.min() < max(policy.smallest_cell, 2):
        return None

    def means(values: Floats) -> Floats:
        return np.bincount(cells, values).reshape(GROUPS, 2) / sizes

    score, score_noise = bounded(score, policy)
    outcome, outcome_noise = bounded(cohort.outcome, policy)
    residual, residual_noise = bounded(residual, policy)
    centres, noise = means(residual), residual_noise / sizes.min(axis=1)
    deviations = residual - centres.ravel()[cells]
    variances = (means(deviations**2) / (sizes - 1)).sum(axis=1)
    influence = np.where(cohort.treated, deviations, -deviations) / sizes.ravel()[cells]
    variances = variances * _design_effect(cohort, groups, influence) + noise**2
    blur = np.minimum(noise**2 / np.where(variances > 0, variances, 1), _MOST_BLUR)
    draws = random.standard_normal((4, GROUPS))
    return Strata(
        predicted=(np.bincount(groups, score) + score_noise * draws[0]) / sizes.sum(axis=1),
        effects=centres[:, 1] - centres[:, 0] + noise * draws[1],
        variances=variances * np.exp(blur * draws[2]),
        controls=means(outcome)[:, 0] + outcome_noise * draws[3] / sizes[:, 0],
    )


def _design_effect(cohort: Cohort, groups: Integers, influence: Floats) -> float:
    """How many times the variances are those of independent people."""
    if not cohort.rows.cluster or not influence.any():
        return 1.0
    clusters = len(np.unique(cohort.cluster))
    sums = np.bincount(cohort.cluster * GROUPS + groups, influence)
    return max(float(sums @ sums / (influence @ influence)) * clusters / max(clusters - 3, 1), 1)
