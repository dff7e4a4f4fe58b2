"""Which terms of a regression are withheld, so that the rest of it can leave."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from trialweave_numerics.grids import public_grid
from trialweave_numerics.likelihoods import independent_columns
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.cells import cell_counts, division, has_small, outcome_division, varied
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
    if anchoring:
        margins = [cohort.treated, *outcome_division(cohort)]
        main = [
            term
            for term in main
            if all(
                cell_counts(margin, *division(columns[term])).min() >= policy.smallest_cell
                for margin in margins
            )
        ]
        main = _with_safe_pairs(main, columns, [], policy)
    interactions = [
        term
        for name in rows.moderators
        if name not in rows.model.knots or set(rows.terms_of([name])) <= set(main)
        for term in _moderating(name, columns, cohort, policy)
        if term in main
    ]
    interactions = _with_safe_pairs(interactions, columns, [cohort.treated], policy)
    if anchoring:
        # The product of an interaction and an adjuster is their table within each arm.
        main = [
            term
            for term in main
            if term in interactions
            or term in _with_safe_pairs([*interactions, term], columns, [cohort.treated], policy)
        ]
    return Withheld(
        main=tuple(term for term in rows.terms if term not in main),
        interactions=tuple(term for term in rows.moderating_terms if term not in interactions),
    )


def independent(columns: dict[str, Floats], given: Sequence[Floats] = ()) -> list[str]:
    """The terms that are no combination of a constant, the `given` columns and earlier terms."""
    if not columns:
        return []
    design = np.column_stack([*given, *columns.values()])
    design = np.where(np.ptp(design, axis=0) > 0, design - design.mean(axis=0), 0)
    return list(compress(columns, independent_columns(design.T @ design)[len(given) :]))


def _bears_a_spline(name: str, columns: dict[str, Floats], cohort: Cohort, policy: Policy) -> bool:
    """The statistics of a spline of few values would give their whole histogram."""
    spline = np.column_stack([columns[term] for term in cohort.rows.terms_of([name])])
    many = len(np.unique(spline[:, 0])) >= _VALUES_PER_SPLINE_TERM * spline.shape[1]
    curved = [
        np.count_nonzero(spline[arm, 1:], axis=0) for arm in (cohort.treated, ~cohort.treated)
    ]
    return not policy.guarded or bool(many and np.min(curved) >= policy.smallest_cell)


def with_splines_clamped(cohort: Cohort, policy: Policy) -> Cohort:
    """A cubic term is mostly about the few people furthest out, so they are drawn in."""
    if not policy.guarded or not cohort.rows.model.knots:
        return cohort
    covariates = cohort.covariates.copy(order="F")
    for values, name in zip(covariates.T, cohort.rows.covariates, strict=True):
        if knots := cohort.rows.model.knots.get(name):
            grid = public_grid(values, policy.smallest_cell)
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
        if groups := division(values):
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
