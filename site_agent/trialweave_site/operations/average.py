"""A trial's share in the average effect. Only the total over all trials can be read."""

import numpy as np

from trialweave_numerics.average_effect import Average, average_effect
from trialweave_numerics.hierarchical.trial_fits import all_lines
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary, library_of
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.allocation import Allocation, allocation
from trialweave_site.unreleased import Deciding, Estimates, Fit, Total


def sum_average(request: SumAverage, cohort: Cohort) -> Deciding:
    library = library_of(request.axes)
    found = yield from allocation(library, cohort)
    people, effect, variance, _ = _average(library, cohort, found)
    effect, variance = effect / request.part, variance / request.part**2
    figures = people, people * effect, people**2 * variance
    return Total(np.append(figures, follow_up_among(request.small, cohort)), [(1, 2)])


def follow_up_among(small: tuple[str, ...], cohort: Cohort) -> Floats:
    """The trial's part of the `small` trials' follow-up. With none of those, there is no figure."""
    if not (small and cohort.recorded):
        return np.zeros(4 * bool(small))
    return cohort.recorded.split().follow_up().astype(np.float64) * (cohort.trial in small)


def own_average(library: TermLibrary, cohort: Cohort, found: Allocation) -> Estimates:
    """For a trial that answers alone."""
    _, effect, variance, influence = _average(library, cohort, found)
    return Estimates.linear(Fit(np.array([effect]), np.array([[variance]]), influence[:, None]))


def _average(library: TermLibrary, cohort: Cohort, found: Allocation) -> Average:
    """A trial's own answer and its share of the total rest on one fit."""
    if (key := (_average, library.axes)) not in cohort.memory:
        ridge = cohort.ridge_on(library.axes)
        lines = all_lines(library, BasisEvaluator(cohort.covariates), ridge)
        data = cohort.outcome, cohort.treatment, found.chance, cohort.cluster
        cohort.memory[key] = average_effect(*data, found.design[:, 1:], lines, ridge)
    return Average(*cohort.memory[key])
