"""Rules for regressions on a basis that leave in the clear: which columns, and how coarsely."""

import numpy as np

from trialweave_numerics.hierarchical.moments import Averages, Moments
from trialweave_numerics.likelihoods import square_root
from trialweave_protocol.operations.surfaces import CoarseRegression
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.release.bases import leverage, thin_terms
from trialweave_site.release.coarsening import coarse_root
from trialweave_site.release.policy import MOST_LEVERAGE, Policy

_ROUNDING_MARGIN = 1e-3


def releasable_columns(design: Floats, treated: Flags, policy: Policy, most: int) -> Flags:
    """The first `most` columns that are not thin and keep everyone's leverage low."""
    kept = ~thin_terms(design, treated, policy)
    leading = kept & (np.cumsum(kept) <= most)
    highest = MOST_LEVERAGE - _ROUNDING_MARGIN
    if not policy.guarded or leverage(design[:, leading]).max() <= highest:
        return leading
    span, heights, width = np.zeros((leading.sum(), len(design))), np.zeros(len(design)), 0
    for place in np.flatnonzero(kept):
        column = design[:, place]
        new = column - span[:width] @ column @ span[:width]
        new -= span[:width] @ new @ span[:width]
        novel = new @ new > 1e-18 * (column @ column)
        new *= novel / (np.linalg.norm(new) or 1)
        kept[place] = width < most and (heights + new**2).max() <= highest
        if kept[place]:
            span[width], heights, width = new, heights + new**2, width + 1
    return kept


def coarsened(
    moments: Moments, people: int, columns: Flags, averages: Averages, policy: Policy
) -> CoarseRegression:
    """For a regression on the columns that `columns` flags, scaled to unit noise."""
    policy.require(len(moments.cross) <= policy.most_columns(people), "the statistics are wide")
    sizes = np.sqrt(np.diag(moments.gram) / people)
    live = sizes > 1e-9 * sizes.max()
    scales = 2.0 ** np.round(np.log2(np.where(live, sizes, 1)))
    scaled = moments.combined(np.diag(live / scales))
    gram, cross = scaled.gram, scaled.cross
    rows = square_root(gram)
    root = coarse_root(np.pad(rows, ((0, len(gram) - len(rows)), (0, 0))), policy)
    # The rounded root must give the same fit as the exact one, or rounding would act as noise in
    # proportion to the signal. The ridge is one person's worth.
    ridge = (1.0 if policy.guarded else 1e-8) * np.eye(len(gram))
    fit = np.linalg.solve(gram + ridge, cross)
    left = np.linalg.solve(root @ root.T + ridge, root @ (cross - gram @ fit))
    projection = root @ fit + left
    residual_squares = max(float(moments.total - fit @ (2 * cross - gram @ fit) - left @ left), 0)
    return CoarseRegression(
        columns=tuple(np.flatnonzero(columns).tolist()),
        root=root * scales,
        projection=projection.round(1) if policy.guarded else projection,
        residual_squares=round(residual_squares) if policy.guarded else residual_squares,
        freedom=moments.freedom,
        averages=tuple(averages),
    )
