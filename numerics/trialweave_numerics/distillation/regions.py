"""A few disjoint public boxes within which some per-person quantities are most alike."""

import numpy as np

from trialweave_numerics.distillation.factors import Factor, ModelLimits, heights, opposite
from trialweave_numerics.samples import Sample
from trialweave_protocol.bases import Basis, Levels, Term
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_REGIONS = 4
LEAST_GAIN = 1e-3  # in mean square; shares that differ by a few points are not worth a region


def regions_of(
    sample: Sample, rows: Integers, factors: list[Factor], shares: Floats, limits: ModelLimits
) -> tuple[Basis, Floats]:
    """The leaves of a small tree for `shares` (rows × any), and each leaf's mean shares."""
    cuts = [factor for factor in factors if _is_cut(factor, sample)]
    sides = heights(cuts, sample.covariates[rows])
    treatment = sample.treatment[rows]
    least = max(limits.smallest_cell, 1)

    def best_cut(inside: Flags) -> tuple[float, int]:
        side, arm = sides[:, inside], treatment[inside]
        size, treated = side.sum(axis=1), side @ arm
        rest, rest_treated = len(arm) - size, arm.sum() - treated
        allowed = np.min([treated, size - treated, rest_treated, rest - rest_treated], 0) >= least
        sums = side @ (shares[inside] - shares[inside].mean(axis=0))
        gains = allowed * np.square(sums).sum(axis=1) * len(arm) / (size * rest).clip(min=1)
        return float(gains.max()) / len(rows), int(gains.argmax())

    leaves: list[tuple[Term, Flags]] = [((), np.ones(len(rows), dtype=bool))]
    while cuts and len(leaves) < min(MOST_REGIONS, limits.most_terms):
        (gain, cut), leaf = max((best_cut(inside), leaf) for leaf, (_, inside) in enumerate(leaves))
        if gain < LEAST_GAIN:
            break
        (term, inside), factor, side = leaves[leaf], cuts[cut], sides[cut] > 0
        other = opposite(factor, sample.levels[factor.covariate])
        leaves[leaf : leaf + 1] = ((*term, other), inside & ~side), ((*term, factor), inside & side)
    means = np.array([shares[inside].mean(axis=0) for _, inside in leaves])
    return Basis(terms=tuple(term for term, _ in leaves)), means


def _is_cut(factor: Factor, sample: Sample) -> bool:
    """Whether a factor is 0 or 1 throughout, and has an opposite."""
    if isinstance(factor, Levels):
        return sample.levels[factor.covariate] > 0
    return factor.low == factor.high
