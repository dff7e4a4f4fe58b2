"""The hierarchical learner's fixed answers: a trial's own sparse model, and the test's sums."""

from collections.abc import Generator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from trialweave_numerics.average_effect import affordable, by_cluster
from trialweave_numerics.hierarchical.moderation import units
from trialweave_numerics.hierarchical.spread import own_spread
from trialweave_numerics.hierarchical.trial_fits import (
    Clusters,
    Found,
    Regression,
    adjusted,
    beyond_the_axes,
    find_terms,
    regress,
)
from trialweave_numerics.pseudo_outcomes.nuisances import NOTABLE_LOSS
from trialweave_numerics.terms.heavy_tails import best_clip, pulled_in
from trialweave_numerics.terms.library import (
    BasisEvaluator,
    TermLibrary,
    covariates_of,
    library_of,
)
from trialweave_numerics.triangles import lower_triangle
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.operations.surfaces import (
    CLIPS,
    OWN_PORTION,
    TAIL_FIGURES,
    FitOwn,
    SumModeration,
)
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.allocation import Allocation, allocation
from trialweave_site.operations.average import own_average
from trialweave_site.operations.common_terms import common_terms
from trialweave_site.unreleased import (
    Deciding,
    Estimates,
    Fit,
    Shifted,
    SmallModel,
    Total,
)

MOST_TERMS = 30
SEARCH_FIGURES = 10  # what a search tells of outcomes, as so many coefficients would
FEWEST_TO_TAME = 20  # in each arm
FURTHEST = 5.0  # standard deviations that a residual may count for in the test


class _Searched(NamedTuple):
    allocation: Allocation  # its design has the columns that are always adjusted for
    found: Found
    clusters: Clusters
    spread: Floats  # of each person's noise, relative to the usual one
    shift: Floats  # that the gate added to their outcome for the search


def fit_own(request: FitOwn, cohort: Cohort) -> Deciding:
    library, heights = library_of(request.axes), BasisEvaluator(cohort.covariates)
    most = min(cohort.room, len(cohort) // 10, MOST_TERMS)
    arms, found, clusters, spread, shift = yield from _search(library, cohort, most)
    contrast = (cohort.treatment - arms.chance)[:, None]
    spare = most - len(found.prognosis) - len(found.effect)
    lines = yield from _lines(library, cohort, heights, found, spare)
    modifiers: list[Term] = [(), *found.effect, *lines]
    if cohort.rows.cluster:
        centred = (design := heights.design(modifiers)) - design.mean(axis=0)
        kept = affordable(by_cluster([centred], cohort.cluster), np.square(centred).sum(axis=0))
        modifiers = list(compress(modifiers, kept))
    moved = contrast * heights.design(modifiers)

    adjustment = adjusted(
        library, heights, found.prognosis, [arms.design], clusters, cohort.ridge_on(library.axes)
    )
    columns, outcome = clusters.whiten(moved), clusters.whiten(cohort.outcome)
    # A trial with no events is no more precise than one with a single event.
    least = (cohort.rows.scale.part or 1e-50) ** 2 / len(cohort)
    effect = regress(adjustment, columns, outcome, least)
    if (tamed := _tamed(cohort, effect.residual, spread, shift)) is not effect.residual:
        effect = regress(
            adjustment, columns, outcome + (tamed - effect.residual) / effect.inflation, least
        )
    if clusters.removed is not None:
        effect = effect._replace(influence=clusters.whiten(effect.influence))
    predictors: list[Term] = [(), *found.prognosis]
    far = arms.design[:, 1 + len(arms.groups) :]
    design = np.hstack([heights.design(predictors), moved, far])
    joint = regress(None, design, cohort.outcome, least)
    own = slice(len(predictors))
    prognosis = Regression(
        joint.coefficients[own], joint.covariance[own, own], joint.influence[:, own], joint.residual
    )

    def model(terms: list[Term], fit: Regression) -> SmallModel:
        estimates = Estimates.linear(Fit(*fit[:3]), _part(cohort, fit.residual))
        return SmallModel(Basis(terms=tuple(terms)), estimates)

    return {
        "average": own_average(library, cohort, arms),
        "prognosis": model(predictors, prognosis),
        "effect": model(modifiers, effect),
    }


def sum_moderation(request: SumModeration, cohort: Cohort) -> Deciding:
    """Residuals are from a constant effect, and owe nothing to the effect terms found."""
    library, heights = library_of(request.axes), BasisEvaluator(cohort.covariates)
    most = min(int(cohort.room * OWN_PORTION), len(cohort) // 10, MOST_TERMS)
    arms, found, clusters, spread, shift = yield from _search(library, cohort, most)
    contrast = (cohort.treatment - arms.chance) * (cohort.sizes.min() > 0)
    given = arms.design, contrast
    adjustment = adjusted(
        library, heights, found.prognosis, given, clusters, cohort.ridge_on(library.axes)
    )
    scales = 2 / units(library, request.terms)

    def columns_at(start: int, end: int) -> Floats:
        columns = BasisEvaluator(cohort.covariates[start:end], keep=False).design(request.terms)
        columns *= scales
        columns *= contrast[start:end, None]
        return clusters.among(start, end).whiten(columns)

    outcome = clusters.whiten(cohort.outcome - cohort.outcome.mean()) / request.part
    residual = adjustment.left(outcome)
    shape = [0.0] * TAIL_FIGURES
    if not request.rows.scale.bounded:
        shift = clusters.whiten(shift) / request.part
        shape = _tails(cohort, residual / spread, contrast)
        # A few events would otherwise set everyone's residual, and so spell out who had them.
        shape += _sizes(request, cohort, adjustment.left(outcome + shift) - shift)
        limit = FURTHEST * spread * np.sqrt(np.mean(np.square(residual / spread)))
        outcome += _tamed(cohort, residual, spread, shift) - residual
        outcome += (left := adjustment.left(outcome)).clip(-limit, limit) - left
    sums = adjustment.scores_in_parts(columns_at, outcome)
    freedom = max(len(cohort) - adjustment.spent, 1)
    tested = slice(request.tested)
    return Total(
        np.concatenate(
            [
                sums.scores[tested],
                sums.variances[tested],
                [sums.residual_squares * len(cohort) / freedom, *shape],
                lower_triangle(sums.information),
            ]
        )
    )


def _tails(cohort: Cohort, residual: Floats, contrast: Floats) -> list[float]:
    even = residual / (np.sqrt(np.mean(residual**2)) + 1e-100)
    # Each person counts for one at most, or these would count a few outliers all but exactly.
    beyond = np.clip((even - even.clip(-CLIPS[0], CLIPS[0])) / 2, -1, 1)
    assert cohort.recorded is not None
    negative = int(np.count_nonzero(cohort.recorded.outcome < 0))
    return [beyond.sum(), float(beyond @ contrast), negative]


def _sizes(request: SumModeration, cohort: Cohort, residual: Floats) -> list[float]:
    if not request.sized:
        return []
    # Halved, since a person also moves the others' residuals, by about as much again.
    terms, sizes = request.terms[: request.sized - 1], np.minimum(abs(residual), FURTHEST / 2) / 2
    heights, excess = BasisEvaluator(cohort.covariates, keep=False), sizes - sizes.mean()
    totals = [excess @ heights.design([term])[:, 0] for term in terms]
    return [sizes.sum(), *totals / units(library_of(request.axes), terms)]


def _search(library: TermLibrary, cohort: Cohort, most: int) -> Generator[Any, Any, _Searched]:
    """On outcomes that the gate has shifted, so the terms are no exact function of anyone's."""
    binary = cohort.rows.scale.bounded
    arms = yield from allocation(library, cohort)
    if not binary:
        arms = arms._replace(design=beyond_the_axes(library, cohort.covariates, arms.design))
    if (key := (_search, library.axes, most)) not in cohort.choices:
        contrast, heights = cohort.treatment - arms.chance, BasisEvaluator(cohort.covariates)
        given, alone = (arms.design, contrast), Clusters(cohort.cluster, None)
        ridge = cohort.ridge_on(library.axes)
        pilot = adjusted(library, heights, [], given, alone, ridge)
        part = _part(cohort, pilot.left(cohort.outcome))
        shift = yield Shifted(min(most, SEARCH_FIGURES), part)
        shifted, spread = cohort.outcome + shift, np.ones(len(cohort))
        if not binary:
            spread = own_spread(library, cohort.covariates, shifted, pilot.left(shifted))
        data = cohort.covariates, contrast, shifted, arms.design
        found = find_terms(library, *data, most, binary, spread)
        if cohort.rows.cluster:
            adjustment = adjusted(library, heights, found.prognosis, given, alone, ridge)
            alone = Clusters.of(cohort.cluster, adjustment.left(shifted))
        cohort.choices[key] = found, alone, spread, shift
    return _Searched(arms, *cohort.choices[key])


def _lines(
    library: TermLibrary, cohort: Cohort, heights: BasisEvaluator, found: Found, most: int
) -> Generator[Any, Any, list[Term]]:
    """Where there is room for all, the lines of the covariates that have no term of their own."""
    taken = {covariates_of(term) for term in found.effect}
    lines = [line for line in library.plain if covariates_of(line) not in taken]
    if not 0 < len(lines) <= most:
        return []
    kept = yield from common_terms(lines, cohort, heights)
    # A category's last level follows from the others.
    lasts = {line[0].covariate: line for line in kept}
    return [t for t in kept if library.axes[t[0].covariate].levels < 3 or t not in lasts.values()]


def _tamed(cohort: Cohort, residual: Floats, spread: Floats, shift: Floats) -> Floats:
    """A measurement's long tails are pulled in, where that clearly makes effects more precise."""
    weighted = cohort.weighting > 1 + NOTABLE_LOSS
    if cohort.rows.scale.bounded or weighted or cohort.sizes.min() < FEWEST_TO_TAME:
        return residual
    contrast = cohort.treatment - cohort.treatment.mean()
    if limit := best_clip((residual + shift) / spread, contrast):
        return spread * pulled_in(residual / spread, contrast, limit)
    return residual


def _part(cohort: Cohort, residual: Floats) -> float | None:
    """A reader may know what the covariates predict, so the residual is what must be hidden."""
    if cohort.rows.scale.part:
        return None
    return max(cohort.part_in(residual), 0.02 * cohort.part_in(cohort.outcome))
