"""A trial's small model of who was lost. It is chosen and fitted on shifted losses alone."""

from itertools import zip_longest

import numpy as np

from trialweave_numerics.fusion.nuisances import SEARCHED
from trialweave_numerics.pseudo_outcomes.released import Course
from trialweave_numerics.regression import expit, with_intercept
from trialweave_numerics.scoring import joint_fit
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary, library_of
from trialweave_numerics.terms.search import Search
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.operations.losses import MOST_LOSS_TERMS, ONWARD_TERMS, FitLosses
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.pseudo_outcomes import course_of
from trialweave_site.unreleased import Deciding, Estimates, Fit, Shifted, SmallModel

MOST_SEARCHED = 5
_PRIOR_SD = 4.0  # of the log odds over a term's range, so that a fit exists if nobody is lost
_STEPS, _LONGEST_STEP = 15, 3.0


def fit_losses(request: FitLosses, cohort: Cohort) -> Deciding:
    assert cohort.recorded is not None
    course, library = course_of(cohort.recorded), library_of(request.axes)
    of_outcome = course.latest.shape[1] > 1
    has_visits = bool(cohort.earlier.shape[1]) and cohort.room >= ONWARD_TERMS
    room = cohort.room + OVERALL_FIGURES - ONWARD_TERMS * has_visits
    most = min(room, MOST_LOSS_TERMS) if of_outcome else MOST_LOSS_TERMS
    terms, further = request.design_terms()
    searched = min(most - len(terms), MOST_SEARCHED)
    shift = yield Shifted(len(terms) + searched, 1.0, of_outcome)
    found = _search(request, library, course, terms, shift, searched)
    mixed = [term for pair in zip_longest(found, further) for term in pair if term is not None]
    basis = Basis(terms=tuple(dict.fromkeys([*terms, *mixed]))[:most])
    return {
        "hazard": SmallModel(basis, _Hazard(course, basis, cohort.lot).estimates(of_outcome)),
        "onward": _onward(library, course, cohort) if has_visits else None,
    }


class _Hazard:
    """A logistic regression with a row for each stage that each person reached."""

    def __init__(self, course: Course, basis: Basis, lot: Floats) -> None:
        stages = np.arange(course.latest.shape[1])
        self.lost = course.lost[:, None] & (np.floor(course.reached)[:, None] == stages)
        self.counts = np.maximum(course.exposure, self.lost)
        self.design = np.stack(
            [basis.evaluate(course.at(stage)) for stage in stages.tolist()], axis=1
        )
        # A person's shift falls on one of their stages at random, so that every stage has some.
        chosen = (lot * 997 % 1 * np.count_nonzero(self.counts, axis=1)).astype(np.intp)
        self.shifted = self.design[np.arange(len(lot)), chosen]

    def fit(self, shift: Floats) -> tuple[Floats, Floats, Floats]:
        """The coefficients, the inverse of their information, and each person's expected loss."""
        kept, width = self.counts > 0, self.design.shape[2]
        design, counts, coefficients = self.design[kept], self.counts[kept], np.zeros(width)
        seen = self.design[self.lost].sum(axis=0) + shift @ self.shifted
        for _ in range(_STEPS):
            risk = expit(design @ coefficients)
            information = (design.T * (counts * risk * (1 - risk))) @ design
            inverse = np.linalg.inv(information + np.eye(width) / _PRIOR_SD**2)
            step = inverse @ (seen - (counts * risk) @ design - coefficients / _PRIOR_SD**2)
            longest = np.abs(design @ step).max(initial=0)
            coefficients += step / max(longest / _LONGEST_STEP, 1)
            if longest < 1e-4:
                break
        return coefficients, inverse, np.sum(self.counts * expit(self.design @ coefficients), 1)

    def estimates(self, of_outcome: bool) -> Estimates:
        def refit(shift: Floats) -> Fit:
            coefficients, inverse, _ = self.fit(shift)
            return Fit(coefficients, 0 * inverse, self.shifted @ inverse)

        return Estimates(self.shifted, refit, 1.0, of_outcome, covariance_shifts=True)


def _search(
    request: FitLosses,
    library: TermLibrary,
    course: Course,
    given: list[Term],
    shift: Floats,
    most: int,
) -> list[Term]:
    """Terms that show in who was lost beyond expectation, in both arms or in one."""
    if most < 1 or not library.singles or not len(shift):
        return []
    _, _, expected = _Hazard(course, Basis(terms=tuple(given)), 0 * shift).fit(shift)
    treated, residual = course.arm[SEARCHED], (course.lost + shift - expected)[SEARCHED]
    heights = BasisEvaluator(course.covariates[SEARCHED])
    search = Search(library, heights, treated - treated.mean(), most)
    chosen = search.run(
        residual, with_intercept(treated.astype(np.float64)), (False, True), binary=True
    )
    # Each gets a slope in either arm. A product of three has no room for the arm.
    both = [[each.term, (*each.term, request.treated)] for each in chosen if len(each.term) < 3]
    return [term for pair in both for term in pair]


def _onward(library: TermLibrary, course: Course, cohort: Cohort) -> Estimates:
    """How the latest visit foretells the outcome, beyond the covariates' straight lines."""
    lines = BasisEvaluator(cohort.covariates).design([(), *library.lines])
    contrast = cohort.treatment - cohort.chance
    fit = joint_fit(lines, lines[:, :1], contrast, cohort.outcome)
    expected = lines @ fit.baseline + contrast * fit.effect
    present = np.arange(course.latest.shape[1]) <= course.reached[:, None]
    columns = course.onward_columns(expected) * present[..., None]
    gram = np.einsum("isa,isb->ab", columns, columns)
    influence = columns.sum(axis=1) @ np.linalg.inv(gram + np.diag(1e-3 * np.diag(gram) + 1e-9))
    values = (cohort.outcome - expected) @ influence
    return Estimates.linear(Fit(values, 0 * gram, influence))
