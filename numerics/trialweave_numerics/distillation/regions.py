"""A few disjoint public boxes within which some per-person quantities are most alike."""

import numpy as np

from trialweave_numerics.distillation.factors import Factor, ModelLimits, opposite
from trialweave_numerics.samples import Sample
from trialweave_numerics.trees.boxes import grow_boxes
from trialweave_protocol.bases import Basis, Levels
from trialweave_protocol.wire import Floats, Integers

MOST_REGIONS = 4
LEAST_GAIN = 1e-3  # in mean square; shares that differ by a few points are not worth a region


def regions_of(
    sample: Sample, rows: Integers, factors: list[Factor], shares: Floats, limits: ModelLimits
) -> tuple[Basis, Floats]:
    """The leaves of a small tree for `shares` (rows × any), and each leaf's mean shares."""
    cuts = [(opposite(f, sample.levels[f.covariate]), f) for f in factors if _is_cut(f, sample)]
    arms = np.column_stack([sample.treatment[rows], 1 - sample.treatment[rows]])
    leaves = grow_boxes(
        cuts,
        sample.covariates[rows],
        shares,
        kinds=arms,
        fewest=max(limits.smallest_cell, 1),
        most_boxes=min(MOST_REGIONS, limits.most_terms),
        least_gain=LEAST_GAIN,
    )
    means = np.array([shares[inside].mean(axis=0) for _, inside in leaves])
    return Basis(terms=tuple(term for term, _ in leaves)), means


def _is_cut(factor: Factor, sample: Sample) -> bool:
    """Whether a factor is 0 or 1 throughout, and has an opposite."""
    if isinstance(factor, Levels):
        return sample.levels[factor.covariate] > 0
    return factor.low == factor.high
