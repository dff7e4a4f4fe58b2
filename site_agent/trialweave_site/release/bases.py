"""Rules for statistics of a basis, and for the portable models built on one."""

from collections.abc import Collection

import numpy as np

from trialweave_numerics.grids import finest_step, public_grid
from trialweave_numerics.tall_matrices import may_exceed, squared_lengths, take_rows
from trialweave_protocol.bases import Basis, Curve, Ramp
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.cells import overlaps, packed
from trialweave_site.release.policy import MOST_LEVERAGE, Policy
from trialweave_site.release.steering import require_low_leverage

Knot = tuple[int, float]  # a covariate and a point on it


def clamped(cohort: Cohort, policy: Policy) -> Floats:
    """The covariates, with numbers held inside public points that have k people beyond them."""
    if not policy.guarded:
        return cohort.covariates
    covariates = cohort.covariates.copy(order="F")
    for values, levels in zip(covariates.T, cohort.rows.levels, strict=True):
        grid = np.empty(0) if levels else public_grid(values, policy.smallest_cell)
        if len(grid) > 1:
            np.clip(values, grid[0], grid[-1], out=values)
        elif not levels and not _two_groups(values[~np.isnan(values)], policy):
            # Two values are a category, which the cell rules cover. Of more, only the side of the
            # one public point may show, and with no such point nothing may.
            step = finest_step(values)
            values[:] = grid[0] + step * np.sign(values - grid[0]) if len(grid) else np.nan
    return covariates


def _two_groups(values: Floats, policy: Policy) -> bool:
    """Two people have two values too, but theirs are measurements."""
    return not len(values) or (len(values) >= policy.smallest_cell and len(np.unique(values)) <= 2)


def thin_terms(design: Floats, treated: Flags, policy: Policy) -> Flags:
    """Columns in which 1 to k−1 people of an arm stand above the floor or below the ceiling."""
    thin, arms = np.zeros(design.shape[1], dtype=bool), packed(np.array([treated, ~treated]))
    for apart in (design > design.min(axis=0), design < design.max(axis=0)):
        counts = overlaps(arms, packed(apart.T))
        thin |= ((counts > 0) & (counts < policy.smallest_cell)).any(axis=0)
    return thin


def leverage(design: Floats) -> Floats:
    return squared_lengths(design, _whitening(design))


def high_leverages(design: Floats, least: float) -> Floats:
    """All those of `least` or more, and perhaps others."""
    whitening = _whitening(design)
    return squared_lengths(take_rows(design, may_exceed(design, whitening, least)), whitening)


def _whitening(design: Floats) -> Floats:
    values, vectors = np.linalg.eigh(design.T @ design)
    spanned = values > 1e-10 * values[-1]
    return np.asarray(vectors[:, spanned] / np.sqrt(values[spanned]))


def knots(basis: Basis) -> set[Knot]:
    found: set[Knot] = set()
    for factor in {factor for term in basis.terms for factor in term}:
        if isinstance(factor, Ramp):
            found |= {(factor.covariate, factor.low), (factor.covariate, factor.high)}
        elif isinstance(factor, Curve):
            found |= {(factor.covariate, knot) for knot in factor.knots}
    return found


def require_safe_basis(
    basis: Basis, cohort: Cohort, policy: Policy, public: Collection[Knot] = ()
) -> None:
    """For a basis that the site chose. `public` knots came from outside, so they tell nothing."""
    if not policy.guarded:
        return
    k = policy.smallest_cell
    policy.require(
        len(basis.terms) <= policy.most_columns(len(cohort)), "over one term per 10 people"
    )
    own = knots(basis).difference(public)
    for covariate in {covariate for covariate, _ in own}:
        values = cohort.covariates[:, covariate]
        points = np.array([point for each, point in own if each == covariate])
        beyond = min(np.count_nonzero(values < points.min()), np.sum(values > points.max()))
        policy.require(beyond >= k, f"a knot has fewer than {k} people beyond it")
        # Every coarser step of the 1-2-5 series is a multiple of half the finest.
        multiples = 2 * points / finest_step(values)
        policy.require(np.abs(multiples - multiples.round()).max() < 1e-4, "a knot is not round")
    design = basis.evaluate(cohort.covariates)
    thin = thin_terms(design, cohort.treated, policy)
    policy.require(not thin.any(), f"a term rests on fewer than {k} people of an arm")
    require_low_leverage(high_leverages(design, MOST_LEVERAGE), policy)
