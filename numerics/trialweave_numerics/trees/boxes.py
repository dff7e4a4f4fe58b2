"""A small regression tree on given cuts, whose leaves can be put into words."""

from collections.abc import Sequence

import numpy as np

from trialweave_protocol.bases import Factor, Levels, Ramp, Term
from trialweave_protocol.wire import Flags, Floats

Cut = tuple[Factor, Factor]  # its two sides, each 0 or 1 throughout


def grow_boxes(
    cuts: Sequence[Cut],
    covariates: Floats,
    values: Floats,
    *,
    kinds: Floats,
    fewest: int,
    most_boxes: int,
    least_gain: float,
) -> list[tuple[Term, Flags]]:
    """Disjoint boxes within which `values` (rows × any) are most alike, and each one's rows.

    Every box holds `fewest` rows of each of the `kinds`, which are 0/1 columns. A cut must lower
    the mean squared error by `least_gain`.
    """
    sides = np.array([side.evaluate(covariates[:, side.covariate]) for _, side in cuts])

    def best_cut(inside: Flags) -> tuple[float, int]:
        side, counts = sides[:, inside], sides[:, inside] @ kinds[inside]
        allowed = np.minimum(counts, kinds[inside].sum(axis=0) - counts).min(axis=1) >= fewest
        size, whole = side.sum(axis=1), side.shape[1]
        sums = side @ (values[inside] - values[inside].mean(axis=0))
        gains = allowed * np.square(sums).sum(axis=1) * whole / (size * (whole - size)).clip(min=1)
        # Mirror cuts tie, and rounding error would choose between them anew on each machine.
        return float(gains.max()) / len(values), int((gains >= gains.max() * (1 - 1e-9)).argmax())

    leaves: list[tuple[Term, Flags]] = [((), np.ones(len(values), dtype=bool))]
    while cuts and len(leaves) < most_boxes:
        (gain, cut), leaf = max((best_cut(inside), leaf) for leaf, (_, inside) in enumerate(leaves))
        if gain <= least_gain:
            break
        (term, inside), (below, above), side = leaves[leaf], cuts[cut], sides[cut] > 0
        leaves[leaf : leaf + 1] = ((*term, below), inside & ~side), ((*term, above), inside & side)
    return leaves


def binding(box: Sequence[Factor]) -> list[Factor]:
    """A box's factors, without those that a later one makes idle, as "AGE > 70" does "AGE > 60"."""
    return [
        factor
        for place, factor in enumerate(box)
        if not any(_implies(later, factor) for later in box[place + 1 :])
    ]


def _implies(later: Factor, earlier: Factor) -> bool:
    if later.covariate != earlier.covariate:
        return False
    if isinstance(later, Ramp) and isinstance(earlier, Ramp):
        tighter = later.low <= earlier.low if later.falling else later.low >= earlier.low
        return later.falling == earlier.falling and tighter and later.missing <= earlier.missing
    if isinstance(later, Levels) and isinstance(earlier, Levels):
        return set(later.levels) <= set(earlier.levels) and later.blank <= earlier.blank
    return False
