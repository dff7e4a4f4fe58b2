"""No count from 1 to k−1 may be shown, or follow from what is."""

import numpy as np
from numpy.typing import NDArray

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.policy import ROWS_PER_COEFFICIENT, Policy

Bits = NDArray[np.uint8]

_FEWEST_CLUSTERS = 3
# With this few values, a column's means and spreads of features would give its histogram.
FEW_VALUES = 8
_FIRST_ROWS = 32  # settle that nearly any measurement has many values, and spare reading the rest


def cell_counts(*divisions: Flags) -> Integers:
    """The table that the divisions make together, flattened."""
    cell = np.zeros(len(divisions[0]), dtype=np.intp)
    for division in divisions:
        cell = 2 * cell + division
    return np.bincount(cell, minlength=2 ** len(divisions))


def packed(groups: Flags) -> Bits:
    """Groups × people, with eight people to a byte."""
    return np.packbits(groups, axis=1)


def overlaps(first: Bits, second: Bits) -> Integers:
    """How many people each of the first groups has in common with each of the second."""
    return np.array(
        [np.bitwise_count(group & second).sum(axis=1, dtype=np.intp) for group in first]
    )


def has_small(counts: Integers, policy: Policy) -> bool:
    return bool(((counts > 0) & (counts < policy.smallest_cell)).any())


def division(values: Floats) -> list[Flags]:
    """How a variable with just two values divides people, whatever its declared type."""
    if len(set(values[:_FIRST_ROWS].tolist())) > 2:
        return []
    higher = values == values.max(initial=-np.inf)
    lower = values == values.min(initial=np.inf)
    return [higher] if (higher ^ lower).all() else []


def few_valued(columns: Floats, most: int = FEW_VALUES) -> Flags:
    def few(values: Floats) -> bool:
        return all(len(np.unique(part)) <= most for part in (values[:_FIRST_ROWS], values))

    return np.array([few(values) for values in columns.T], dtype=bool)


def small_pairs(columns: Floats, policy: Policy) -> Flags:
    """Columns × columns: whether both have two values and their table has a small cell."""
    small, paired = np.zeros((columns.shape[1],) * 2, dtype=bool), few_valued(columns, 2)
    higher = columns[:, paired]
    np.equal(higher, higher.max(axis=0), out=higher)
    both, each = higher.T @ higher, higher.sum(axis=0)
    cells = np.array(
        [both, each - both, each[:, None] - both, len(columns) - each - each[:, None] + both]
    )
    small[np.ix_(paired, paired)] = ((cells > 0) & (cells < policy.smallest_cell)).any(axis=0)
    return small


def standing_apart(values: Floats) -> list[Flags]:
    """That division, or else who differs from a value that most people share, such as 0.

    A sum over a group with one such person would be their value.
    """
    if (groups := division(values)) or not len(values):
        return groups
    apart = values != np.median(values)
    return [apart] if 0 < np.count_nonzero(apart) < len(values) / 2 else []


def outcome_division(cohort: Cohort) -> list[Flags]:
    if cohort.rows.binary or cohort.rows.survival:
        return [cohort.event]
    return standing_apart(cohort.outcome)


def event_size(cohort: Cohort) -> float:
    """What one person who stands apart adds to a sum of outcomes, or 0 where nobody does."""
    if not (groups := outcome_division(cohort)) or not 0 < groups[0].sum() < len(cohort):
        return 0.0
    apart, usual = cohort.outcome[groups[0]], cohort.outcome[~groups[0]][0]
    return float(np.sqrt(np.mean(np.square(apart - usual))))


def varied(values: Floats, policy: Policy) -> bool:
    """Whether k people differ from the commonest value. That value, if so common, is the median."""
    return bool(np.count_nonzero(values != np.median(values)) >= policy.smallest_cell)


def takes_one_arm(rows: Rows, policy: Policy) -> bool:
    """A registry may hold controls alone. In one model for all rows, a trial with one arm still
    informs the other coefficients."""
    return rows.observational or (rows.model.one_stage and not policy.guarded)


def require_cells(cohort: Cohort, policy: Policy, *, outcome: bool = True) -> None:
    """The least that any answer in the clear needs."""
    k = policy.smallest_cell
    if len(cohort) < (2 * k if policy.guarded else 1):
        raise Refusal(Code.TOO_SMALL, f"fewer than {2 * k} people have the variables")
    if cohort.rows.treatment is None:
        return
    if cohort.one_armed and not takes_one_arm(cohort.rows, policy):
        raise Refusal(Code.ONE_ARM)
    policy.require(
        not has_small(cell_counts(cohort.treated), policy), f"an arm has fewer than {k} people"
    )
    if outcome:
        arms = [] if cohort.one_armed else [cohort.treated]
        # An empty cell fails too: it would tell the outcome of everyone in the arm.
        if divisions := [*arms, *outcome_division(cohort)]:
            fewest = cell_counts(*divisions).min()
            policy.require(fewest >= k, f"an arm has fewer than {k} events or non-events")
        policy.require(varied(cohort.outcome, policy), f"fewer than {k} outcomes stand apart")
        require_clusters(cohort, policy)


def require_rows_for(coefficients: int, cohort: Cohort, policy: Policy) -> None:
    policy.require(
        len(cohort) >= ROWS_PER_COEFFICIENT * coefficients,
        f"fewer than {ROWS_PER_COEFFICIENT} people per coefficient",
    )


def cluster_count(cohort: Cohort) -> int | None:
    return len(np.unique(cohort.cluster)) if cohort.rows.cluster else None


def require_clusters(cohort: Cohort, policy: Policy) -> None:
    """A variance over very few clusters would tell of each one's outcomes."""
    if not cohort.rows.cluster:
        return
    k = policy.smallest_cell
    for arm in filter(np.any, (cohort.treated, ~cohort.treated)):
        sizes = np.unique(cohort.cluster[arm], return_counts=True)[1]
        policy.require(
            len(sizes) >= k or np.count_nonzero(sizes >= k) >= _FEWEST_CLUSTERS,
            f"an arm has fewer than {k} clusters, and fewer than {_FEWEST_CLUSTERS} of {k} people",
        )
        if len(sizes) < 2 and not cohort.rows.model.one_stage:
            raise Refusal(Code.NOT_ESTIMABLE, "an arm has one cluster only")


def participants(cohort: Cohort, policy: Policy) -> Participants:
    if cohort.rows.treatment is None:
        return Participants(n=len(cohort), altered=cohort.altered)
    control, treated = map(int, cell_counts(cohort.treated))
    return Participants(
        n=len(cohort),
        treated=treated,
        lost_control=policy.band(cohort.randomised[0] - control),
        lost_treated=policy.band(cohort.randomised[1] - treated),
        altered=cohort.altered,
    )
