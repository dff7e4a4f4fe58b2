"""Which terms of a regression are withheld, so that the rest of it can leave."""

from collections.abc import Sequence

import numpy as np

from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.cells import cell_counts, division, has_small, outcome_division, varied
from trialweave_site.release.policy import Policy

# A withheld level is counted with the reference, which must outweigh it by this much.
_REFERENCE_OUTWEIGHS = 10


def withheld_terms(cohort: Cohort, policy: Policy, *, anchoring: bool = False) -> Withheld:
    """A pool's sums cover every coefficient, so its anchor must pass with the adjusters too."""
    rows = cohort.rows
    columns = dict(zip(rows.terms, cohort.columns().T, strict=True))
    main = independent(columns, [cohort.treatment])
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
        for term in _moderating(rows.terms_of([name]), columns, cohort, policy)
        if term in main
    ]
    interactions = _with_safe_pairs(interactions, columns, [cohort.treated], policy)
    return Withheld(
        main=tuple(term for term in rows.terms if term not in main),
        interactions=tuple(
            term for term in rows.terms_of(rows.moderators) if term not in interactions
        ),
    )


def independent(columns: dict[str, Floats], given: Sequence[Floats] = ()) -> list[str]:
    """The terms that are no combination of a constant, the `given` columns and earlier terms."""
    if not columns:
        return []
    design = np.column_stack([*given, *columns.values()])
    design = np.where(np.ptp(design, axis=0) > 0, design - design.mean(axis=0), 0)
    products = design.T @ design
    floors = 1e-9 * np.diag(products)
    kept = []
    for position, floor in enumerate(floors):
        if products[position, position] > floor:
            kept.append(position - len(given))
            products -= (
                np.outer(products[position], products[position]) / products[position, position]
            )
    return [term for position, term in enumerate(columns) if position in kept]


def _moderating(
    terms: list[str], columns: dict[str, Floats], cohort: Cohort, policy: Policy
) -> list[str]:
    """The terms of one moderator whose interactions may leave."""
    k, treated = policy.smallest_cell, cohort.treated
    divisions = [treated, *outcome_division(cohort)]

    def smallest_cell(group: Flags) -> int:
        return int(cell_counts(*(each[group] for each in divisions)).min())

    if len(terms) == 1:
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
