"""Which of the plan's covariates predict the arm, as where the ratio changed part way through."""

from collections.abc import Generator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from trialweave_numerics.terms.library import TermLibrary, library_of
from trialweave_protocol.bases import Basis, Levels, Ramp, Term
from trialweave_protocol.operations.allocation import (
    FEWEST_EXPECTED,
    MOST_GROUPS,
    FitAllocation,
    SumAllocation,
)
from trialweave_protocol.operations.describe import OnAxes
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import (
    Counts,
    Deciding,
    Estimates,
    Fit,
    SmallModel,
    Statistic,
    Total,
)

# Beyond twice the log of the number of groups tried: chance passes it in about 1 trial of 200.
IMBALANCE = 7.5
FIRST_CUTS = 12  # of each number. The best is then moved to the best of all its knots


class Allocation(NamedTuple):
    groups: list[Term]  # each is 1 for the people in it
    design: Floats  # an intercept, then the groups
    chance: Floats


Choosing = Generator[Statistic, Any, Allocation]


def fit_allocation(request: FitAllocation, cohort: Cohort) -> Deciding:
    library = library_of(request.axes)
    found = yield from allocation(library, cohort)
    if not request.rows.strata:
        return {"treated": _model(found, cohort.treatment)}
    level = np.full(len(cohort), cohort.chance.mean() if len(cohort) else 0.5)
    marginal = yield from _choose(library, cohort, level, "whatever the strata")
    beyond = _model(found, cohort.treatment - cohort.chance)
    return {"treated": _model(marginal, cohort.treatment), "beyond_strata": beyond}


def sum_allocation(request: SumAllocation, cohort: Cohort) -> Total:
    members = [np.ones(len(cohort)), *(_members(cohort, (group,)) for group in request.groups())]
    return Total(np.concatenate([np.bincount(cohort.arm, each, 2) for each in members]) * 1.0)


def allocation(library: TermLibrary, cohort: Cohort) -> Choosing:
    """Groups are chosen on blurred counts, and so are those that had one arm."""
    if (key := (allocation, library.axes)) not in cohort.choices:
        found = yield from _choose(library, cohort, cohort.chance, "within strata")
        if found.groups or cohort.rows.strata:
            found = found._replace(chance=(yield from _without_empty_arms(cohort, found)))
        cohort.choices[key] = found
    return Allocation(*cohort.choices[key])


def chances(request: OnAxes[Any], cohort: Cohort) -> Generator[Statistic, Any, Floats]:
    """Of the people who have an outcome, for the gate to see who counts for many."""
    found = yield from allocation(library_of(request.axes), cohort.everyone())
    if not cohort.unobserved:
        return found.chance
    return found.chance[np.argsort(cohort.places_in_everyone())][: len(cohort)]


def _choose(library: TermLibrary, cohort: Cohort, given: Floats, purpose: str) -> Choosing:
    """Where clusters are randomised, a group must stand out beyond what whole clusters could do."""
    chosen: list[Term] = []
    design, chance = np.ones((len(cohort), 1)), given

    def best_of(groups: list[Term], stage: str) -> Generator[Statistic, Any, tuple[Term, float]]:
        contrast, weights = cohort.treatment - chance, chance * (1 - chance)
        total = weights.sum() + 1e-9
        contrast = contrast - weights * contrast.sum() / total
        sums = np.empty((2, len(groups)))
        for place, group in enumerate(groups):
            members = _members(cohort, group)
            inside = weights @ members
            sums[:, place] = contrast @ members, inside * (1 - inside / total)
            if cohort.rows.cluster:
                parts = np.sqrt(weights) * (members - inside / total)
                sums[1, place] = np.square(np.bincount(cohort.cluster, parts)).sum()
        label = f"treated beyond chance, {purpose}, {stage} after {len(chosen)} groups"
        names = [f"{label}: {place}" for place in range(len(groups))]
        excess = np.array((yield Counts(names, sums[0].round())))
        squares = (np.abs(excess) >= SURELY_SOMEONE) * excess**2 / (sums[1] + 1)
        return groups[int(squares.argmax())], float(squares.max())

    candidates = _groups(library)
    while candidates and len(cohort) and len(chosen) < MOST_GROUPS:
        group, square = yield from best_of(candidates, "coarse")
        if square < IMBALANCE + 2 * np.log(len(candidates)):
            break
        if isinstance(group[0], Ramp):
            group, _ = yield from best_of(_cuts(library, group[0].covariate), "fine")
        chosen.append(group)
        design = np.column_stack([design, _members(cohort, group)])
        chance = (given + design @ np.linalg.lstsq(design, cohort.treatment - given)[0]).clip(0, 1)
    return Allocation(chosen, design, chance)


def _without_empty_arms(cohort: Cohort, found: Allocation) -> Generator[Statistic, Any, Floats]:
    """The chances, with 0 or 1 in each cell of groups and strata that seems to have had one arm."""
    marks = np.column_stack([found.design, cohort.stratum])
    cell = np.unique(marks, axis=0, return_inverse=True)[1].ravel()
    counts = np.bincount(2 * cell + cohort.arm, minlength=2 * cell.max(initial=0) + 2)
    names = [f"cell {place} of the groups that predict the arm" for place in range(len(counts))]
    blurred = np.reshape((yield Counts(names, counts)), (-1, 2))
    expected = np.outer(blurred.sum(axis=1), blurred.sum(axis=0) / max(blurred.sum(), 1))
    empty = (blurred < SURELY_SOMEONE - 1) & (expected >= FEWEST_EXPECTED)
    return np.select(list(empty[cell].T), [1.0, 0.0], found.chance)


def _model(found: Allocation, values: Floats) -> SmallModel | None:
    if not found.groups:
        return None
    influence = np.asarray(np.linalg.pinv(found.design).T, dtype=np.float64)
    fit = Fit(values @ influence, influence.T @ influence / 4, influence)
    return SmallModel(Basis(terms=((), *found.groups)), Estimates.linear(fit, of_outcome=False))


def _members(cohort: Cohort, group: Term) -> Floats:
    return group[0].evaluate(cohort.covariates[:, group[0].covariate])


def _cuts(library: TermLibrary, covariate: int) -> list[Term]:
    knots = library.shapes[covariate].knots[:-1]
    return [(Ramp(covariate=covariate, low=knot, high=knot),) for knot in knots]


@lru_cache(maxsize=4)
def _groups(library: TermLibrary) -> list[Term]:
    """Each level, each blank, and the people above some knots."""
    groups: list[Term] = []
    for place, shapes in enumerate(library.shapes):
        groups += [(shape,) for shape in shapes.catalogue if isinstance(shape, Levels)]
        cuts = _cuts(library, place)
        spaced = np.linspace(0, len(cuts) - 1, min(FIRST_CUTS + 2, len(cuts))).round()
        groups += [cuts[int(each)] for each in spaced]
    return groups
