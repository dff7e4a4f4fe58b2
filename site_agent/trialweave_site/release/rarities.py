"""Values that stand out are replaced before any operation sees them.

A mean would otherwise give away an outlier, or the count of a rare level. Replacing them once,
for all operations, leaves no pair of answers that differ by just those people.
"""

from dataclasses import replace

import numpy as np

from trialweave_numerics.grids import public_grid
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.policy import MOST_LEVERAGE, Policy

# An outlier's squared distance, as a multiple of everyone else's together.
_DOMINANT = MOST_LEVERAGE / (1 - MOST_LEVERAGE)
# Only at this multiple does a sum tell the value to about a tenth. Outcomes are otherwise left be.
_OVERWHELMING = 100.0
# With n, a mean and a variance, the counts of up to three values can be solved for.
_FEW_VALUES = 3


def without_rarities(cohort: Cohort, policy: Policy, *, hidden: bool = False) -> Cohort:
    """`hidden` is for a share of a masked sum, where the anchor's people hide small counts."""
    if not policy.guarded or not len(cohort):
        return cohort
    k, rows = policy.smallest_cell, cohort.rows
    covariates, outcome, altered = cohort.covariates, cohort.outcome.copy(), []
    for place, (name, covariate) in enumerate(rows.covariates.items()):
        values = covariates[:, place].copy()
        changed = not hidden and _merge_rare(values, k, bool(covariate.levels))
        if not covariate.levels:
            changed |= _clamp_outliers(values, k, _OVERWHELMING if hidden else _DOMINANT)
        if changed:
            altered.append(name)
        # Filled values are not named among the altered, so `changed` cannot say whether any did.
        if values.tobytes() != covariates[:, place].tobytes():
            if covariates is cohort.covariates:
                covariates = covariates.copy(order="F")
            covariates[:, place] = values
    if (
        rows.outcome
        and rows.outcome.type == "continuous"
        and _clamp_outliers(outcome, k, _OVERWHELMING)
    ):
        altered.append(rows.outcome.column)
    if not altered and covariates is cohort.covariates:
        return cohort
    return replace(cohort, covariates=covariates, outcome=outcome, altered=tuple(altered))


def _merge_rare(values: Floats, k: int, categorical: bool) -> bool:
    """Give the commonest value to groups of 1 to k−1 people, of which the missing are one."""
    missing = np.isnan(values)
    if np.count_nonzero(~missing) < k:
        values[:] = np.nan
        return not missing.all()
    # The first rows of nearly any measurement show that it has many values, and spare a sort.
    if not (categorical or missing.any()) and len(np.unique(values[: 4 * k])) > k + _FEW_VALUES:
        return False
    distinct, counts = np.unique(values[~missing], return_counts=True)
    few = (
        categorical or len(distinct) <= _FEW_VALUES or np.count_nonzero(~missing) - counts.max() < k
    )
    commonest = distinct[counts.argmax()]
    rare = np.isin(values, distinct[(counts < k) & (distinct != commonest) & few])
    values[rare] = commonest
    fill = 0 < missing.sum() < k
    if fill:
        values[missing] = commonest if few else np.median(values[~missing])
    # Filling is not named, as the name would tell that 1 to k−1 values were missing.
    return bool(rare.any())


def _clamp_outliers(values: Floats, k: int, multiple: float) -> bool:
    outliers = _outliers(values, k, multiple)
    if not outliers.any():
        return False
    grid = public_grid(values, k)
    if len(grid):
        values[outliers] = np.clip(values[outliers], grid[0], grid[-1])
    else:
        values[outliers] = np.nanmean(values[~outliers])
    return True


def _outliers(values: Floats, k: int, multiple: float) -> Flags:
    """Up to k−1 people, each further out than `multiple` times all the others together."""
    known = values[~np.isnan(values)]
    # No square about the median passes the range's, and their sum is least about the mean.
    if len(known) < 4 or (k + 1 / multiple) * np.ptp(known) ** 2 < len(known) * known.var():
        return np.zeros(len(values), dtype=bool)
    centre = np.median(known)
    squares = np.sort(np.square(known - centre))
    nearer = np.cumsum(squares)
    for first in range(len(known) - min(k - 1, len(known) // 4), len(known)):
        if 0 < multiple * nearer[first - 1] < squares[first]:
            return np.square(values - centre) >= squares[first]
    return np.zeros(len(values), dtype=bool)
