"""Which terms of a regression are withheld, so that the rest of it can leave."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from trialweave_numerics.grids import public_grid
from trialweave_numerics.likelihoods import independent_columns
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.cells import (
    Bits,
    cell_counts,
    division,
    has_small,
    outcome_division,
    overlaps,
    packed,
    standing_apart,
    varied,
)
from trialweave_site.release.policy import Policy

# A withheld level is counted with the reference, which must outweigh it by this much.
_REFERENCE_OUTWEIGHS = 10
_VALUES_PER_SPLINE_TERM = 5


def withheld_terms(cohort: Cohort, policy: Policy, *, anchoring: bool = False) -> Withheld:
    """A pool's sums cover every coefficient, so its anchor must pass with the adjusters too."""
    rows = cohort.rows
    columns = dict(zip(rows.terms, cohort.columns().T, strict=True))
    bare = [name for name in rows.model.knots if not _bears_a_spline(name, columns, cohort, policy)]
    curved = {term for name in bare for term in rows.terms_of([name])[1:]}
    main = independent({t: columns[t] for t in columns if t not in curved}, [cohort.treatment])
    interactions = [
        term
        for name in rows.moderators
        if name not in rows.model.knots or set(rows.terms_of([name])) <= set(main)
        for term in _moderating(name, columns, cohort, policy)
        if term in main
    ]
    interactions = _with_safe_pairs(interactions, columns, [cohort.treated], policy)
    if anchoring:
        main = _with_safe_products(main, interactions, columns, cohort, policy)
        broken = [name for name in rows.model.knots if not set(rows.terms_of([name])) <= set(main)]
        interactions = [t for t in interactions if t in main and t not in rows.terms_of(broken)]
    return Withheld(
        main=tuple(term for term in rows.terms if term not in main),
        interactions=tuple(term for term in rows.moderating_terms if term not in interactions),
    )


def independent(columns: dict[str, Floats], given: Sequence[Floats] = ()) -> list[str]:
    """The terms that are no combination of a constant, the `given` columns and earlier terms."""
    if not columns:
        return []
    design = np.array([*given, *columns.values()], dtype=float)
    constant = np.ptp(design, axis=1) == 0
    design -= design.mean(axis=1, keepdims=True)
    design[constant] = 0
    return list(compress(columns, independent_columns(design @ design.T)[len(given) :]))


def _bears_a_spline(name: str, columns: dict[str, Floats], cohort: Cohort, policy: Policy) -> bool:
    """The statistics of a spline of few values would give their whole histogram."""
    spline = np.column_stack([columns[term] for term in cohort.rows.terms_of([name])])
    many = len(np.unique(spline[:, 0])) >= _VALUES_PER_SPLINE_TERM * spline.shape[1]
    curved = [
        np.count_nonzero(spline[arm, 1:], axis=0) for arm in (cohort.treated, ~cohort.treated)
    ]
    at_the_ends = [np.count_nonzero(spline[:, 0] == end(spline[:, 0])) for end in (np.min, np.max)]
    return not policy.guarded or bool(
        many and min(np.min(curved), *at_the_ends) >= policy.smallest_cell
    )


def with_splines_clamped(cohort: Cohort, policy: Policy, *, hidden: bool = False) -> Cohort:
    """A cubic term is mostly about the few people furthest out, so they are drawn in.

    A trial too small to have public points bears no spline, unless it is `hidden` in a sum.
    """
    if not policy.guarded or not cohort.rows.model.knots:
        return cohort
    covariates = cohort.covariates.copy(order="F")
    for values, name in zip(covariates.T, cohort.rows.covariates, strict=True):
        if knots := cohort.rows.model.knots.get(name):
            grid = public_grid(values, policy.smallest_cell)
            if len(grid) > 1 or hidden:
                ends = grid if len(grid) > 1 else knots
                np.clip(values, ends[0], ends[-1], out=values)
    return replace(cohort, covariates=covariates)


def _moderating(name: str, columns: dict[str, Floats], cohort: Cohort, policy: Policy) -> list[str]:
    """The terms of one moderator whose interactions may leave."""
    k, treated, rows = policy.smallest_cell, cohort.treated, cohort.rows
    terms = rows.terms_of([name])
    # With no size rules, a level needs only the cells without which its estimate is infinite.
    family = "linear" if rows.model.penalised else rows.family
    by_outcome = policy.guarded or family == "logistic"
    divisions = [treated, *(outcome_division(cohort) if by_outcome else [])]
    counted = cohort.event | (by_outcome or family == "linear")

    def smallest_cell(group: Flags) -> int:
        return int(cell_counts(*(each[group & counted] for each in divisions)).min())

    if len(terms) == 1 or name in rows.model.knots:
        values = columns[terms[0]]
        if groups := (standing_apart if policy.guarded else division)(values):
            return terms if min(smallest_cell(groups[0]), smallest_cell(~groups[0])) >= k else []
        return terms if all(varied(values[arm], policy) for arm in (treated, ~treated)) else []
    cells = {term: smallest_cell(columns[term] == 1) for term in terms}
    reference = smallest_cell(~np.any([columns[term] for term in terms], axis=0))
    merged = sum(cell for cell in cells.values() if cell < k)
    if reference < max(k, _REFERENCE_OUTWEIGHS * merged):
        return []
    return [term for term in terms if cells[term] >= k]


def _with_safe_pairs(
    terms: list[str], columns: dict[str, Floats], within: list[Flags], policy: Policy
) -> list[str]:
    """A cross-product of two indicators is their table, so later terms give way to earlier ones."""
    kept: dict[str, list[Flags]] = {}
    for term in terms:
        own = division(columns[term])
        if not any(
            has_small(cell_counts(*own, *other, *within), policy)
            for other in kept.values()
            if own and other
        ):
            kept[term] = own
    return list(kept)


def _with_safe_products(
    terms: list[str],
    interactions: list[str],
    columns: dict[str, Floats],
    cohort: Cohort,
    policy: Policy,
) -> list[str]:
    """Cross-products give each variable's table with the arm, the outcome and every other one.

    The tables include reference levels, which follow by subtraction, and a moderator's are by arm.
    """
    rows, divisions = cohort.rows, np.array([cohort.treated, *outcome_division(cohort)])
    margins, arms = (
        packed(np.vstack([divisions, ~divisions])),
        packed(np.array([cohort.treated, ~cohort.treated])),
    )
    earlier = arms[:0]  # the groups of each earlier variable

    def groups(levels: Integers, moderates: bool) -> Bits:
        own = packed(levels == np.arange(levels.max() + 1)[:, None])
        return np.vstack([own & arm for arm in arms]) if moderates else own

    def safe(levels: Integers, moderates: bool) -> bool:
        full = overlaps(groups(levels, False), margins).min() >= policy.smallest_cell
        return bool(full) and not has_small(overlaps(groups(levels, moderates), earlier), policy)

    kept = []
    for name in rows.covariates:
        own = [term for term in rows.terms_of([name]) if term in terms]
        moderates = not set(own).isdisjoint(interactions)
        levels = np.zeros(len(cohort), dtype=np.intp)
        for term in own:
            # A spline's later terms are 0 for most people, but are checked as a whole.
            apart = (
                [] if name in rows.model.knots and term != name else standing_apart(columns[term])
            )
            finer = np.where(apart[0], levels.max() + 1, levels) if apart else levels
            if not apart or safe(finer, moderates):
                levels = finer
                kept.append(term)
        if levels.any():
            earlier = np.vstack([earlier, groups(levels, moderates)])
    return kept
