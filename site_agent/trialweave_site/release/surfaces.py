"""Rules for regressions on a basis that leave in the clear: which columns, and how coarsely."""

import numpy as np

from trialweave_numerics.hierarchical.moments import Averages, Regression
from trialweave_protocol.operations.surfaces import CoarseRegression
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.release.bases import coarse_root, leverage, thin_terms
from trialweave_site.release.policy import MOST_LEVERAGE, Policy

_ROUNDING_MARGIN = 1e-3


def releasable_columns(design: Floats, treated: Flags, policy: Policy, most: int) -> Flags:
    """The first `most` columns that are not thin and keep everyone's leverage low."""
    kept = ~thin_terms(design, treated, policy)
    leading = kept & (np.cumsum(kept) <= most)
    highest = MOST_LEVERAGE - _ROUNDING_MARGIN
    if not policy.guarded or leverage(design[:, leading]).max() <= highest:
        return leading
    span, heights, width = np.zeros((most, len(design))), np.zeros(len(design)), 0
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
    regression: Regression, columns: Flags, averages: Averages, policy: Policy
) -> CoarseRegression:
    """For a regression on the columns that `columns` flags, scaled to unit noise."""
    design, outcome = regression.design, regression.outcome
    policy.require(design.shape[1] <= policy.most_columns(len(design)), "the statistics are wide")
    sizes = np.sqrt(np.mean(design**2, axis=0))
    # A column that the site's own adjustment wiped out holds only rounding error.
    live = sizes > 1e-9 * sizes.max()
    scales = 2.0 ** np.round(np.log2(np.where(live, sizes, 1)))
    design = design * live / scales
    root = coarse_root(design, policy)
    # The rounded root must give the same fit as the exact one, or rounding would act as noise in
    # proportion to the signal. The ridge is one person's worth.
    gram, cross = design.T @ design, outcome @ design
    fit = np.linalg.solve(gram + np.eye(len(gram)), cross)
    left = np.linalg.solve(root @ root.T + np.eye(len(root)), root @ (cross - gram @ fit))
    projection = root @ fit + left
    residual = outcome - design @ fit
    return CoarseRegression(
        columns=tuple(np.flatnonzero(columns).tolist()),
        root=root * scales,
        projection=projection.round(1) if policy.guarded else projection,
        residual_squares=max(round(float(residual @ residual - left @ left)), 0),
        freedom=regression.freedom,
        averages=tuple(averages),
    )
