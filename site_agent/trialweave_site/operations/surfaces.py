"""The hierarchical learner's side of a trial: marginals, proposals, screens and regressions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from trialweave_numerics.hierarchical import axes, moments
from trialweave_numerics.hierarchical.dictionary import own_terms
from trialweave_numerics.hierarchical.moderation import score_regression
from trialweave_numerics.hierarchical.moments import Averages, Moments
from trialweave_numerics.hierarchical.people import Columns
from trialweave_numerics.hierarchical.screening import SCATTER_ROWS, evidence, screened_terms
from trialweave_numerics.hierarchical.vocabulary import vocabulary_of
from trialweave_numerics.hierarchical.working import (
    Working,
    prepare,
    risk_shift,
    with_shared_prognosis,
)
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Basis, Combination, Term, risk_scale
from trialweave_protocol.errors import Refusal
from trialweave_protocol.operations.surfaces import (
    CoarseRegression,
    Describe,
    Deviate,
    Deviation,
    Marginals,
    Proposals,
    Propose,
    Question,
    ReportSurface,
    Screen,
    SumSurface,
)
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.operations.context import Context, Summands
from trialweave_site.release.bases import clamped, thin_terms
from trialweave_site.release.blurring import cell_noise, noisy_cells
from trialweave_site.release.cells import cell_counts, participants
from trialweave_site.release.steering import require_spread_weights, singles_out
from trialweave_site.release.surfaces import coarsened, releasable_columns

MOST_PROPOSED = 80
MOST_OWN_TERMS = 40
SHARED_PART = 0.6  # of a deviation's columns, where there is no room for all


def describe(request: Describe, context: Context) -> Marginals:
    cohort, policy = context.cohort, context.policy
    return Marginals(
        participants=participants(cohort, policy),
        marginals=tuple(
            axes.describe(values, levels, policy.smallest_cell)
            for values, levels in zip(cohort.covariates.T, request.rows.levels, strict=True)
        ),
    )


def propose(request: Propose, context: Context) -> Proposals:
    working = context.remember(own_fit, request.axes)

    def proposed(modifies: bool) -> Basis:
        terms = working.terms(modifies)
        if request.runners_up:
            strength = evidence(context.remember(_screens, request.axes)[int(modifies)])
            terms = own_terms(working, modifies, strength, MOST_PROPOSED)
        return _safe_basis(terms, context, _room(context))

    return Proposals(prognosis=proposed(False), effect=proposed(True))


def screen(request: Screen, context: Context) -> Summands:
    width = len(screened_terms(vocabulary_of(request.axes)))
    if _noise_unknown(context):
        return Summands(np.zeros(2 * SCATTER_ROWS * width), width)
    return Summands(context.remember(_screens, request.axes).ravel(), width)


def sum_surface(request: SumSurface, context: Context) -> Summands:
    question, terms = request.question, request.question.basis.terms
    width = len(terms)
    averages, scatters = Averages(), np.zeros((SCATTER_ROWS, width))
    packed = Moments.of(np.zeros((width + 1, width + 1)), 0).pack()
    if not context.cohort.one_armed and len(context.cohort):
        noise, tiny = question.adjustment.noise, _noise_unknown(context)
        working = context.remember(_adjusted, request.axes, question.adjustment.prognosis)[0]
        columns, surface = _columns(working, terms, context), _surface(question, working, context)
        averages = moments.averages(working, noise)
        # A tiny trial's rows can be weighed only by the other trials' noise.
        if not tiny or (noise and question.target != "moderation"):
            packed = _regression(question, working, columns, surface, context).pack()
        if not tiny and question.target == "effect":
            scatters = moments.variation(working, columns, surface, noise)
    return Summands(np.concatenate([averages, scatters.ravel(), packed]), width)


def report_surface(request: ReportSurface, context: Context) -> CoarseRegression:
    question = request.question
    working = context.remember(_adjusted, request.axes, question.adjustment.prognosis)[0]
    columns = _columns(working, question.basis.terms, context)
    kept = _releasable(working, columns, context)
    surface = _surface(question, working, context)
    blurred = with_cell_noise(working, columns, context)
    regression = _regression(question, blurred, columns, surface, context)
    return _coarsened(regression, kept, working, context)


def deviate(request: Deviate, context: Context) -> Deviation:
    working, shift = context.remember(_adjusted, request.axes, request.adjustment.prognosis)
    room = _room(context)
    shared = min(request.loadings.shape[1], room, int(SHARED_PART * room) + 2)
    strength = evidence(context.remember(_screens, request.axes)[1])
    most = min(room - shared, MOST_OWN_TERMS)
    own = _safe_basis(own_terms(working, True, strength, most), context, most + 1)
    surface = _columns(working, request.basis.terms, context)
    columns = surface.combined(request.loadings[:, :shared]).beside(own.terms[1:])
    blurred = with_cell_noise(working, columns, context)
    regression = moments.effect_regression(blurred, columns, request.adjustment.noise)
    return Deviation(
        regression=_coarsened(regression, _releasable(working, columns, context), working, context),
        shared=shared,
        own=own,
        risk_shift=shift,
    )


def own_fit(context: Context, public_axes: tuple[Axis, ...]) -> Working:
    cohort, policy = context.cohort, context.policy
    return prepare(
        vocabulary_of(public_axes),
        cohort.sample(),
        clamped(cohort, policy),
        cohort.cluster,
        cohort.rows.binary,
        policy.smallest_cell,
        context.seed("hierarchical"),
    )


def with_cell_noise(working: Working, columns: Columns, context: Context) -> Working:
    """For a regression on these columns that leaves in the clear, and that allows for the noise."""
    people, cohort = working.people, context.cohort
    cells = [*noisy_cells(columns.terms, people.covariates, cohort, context.policy, context.random)]
    noise, directions = cell_noise(cells, len(cohort)), [cell.direction for cell in cells]
    people = replace(people, observed=people.observed + noise)
    return replace(working, people=people, outcome=working.outcome + noise, added_noise=directions)


def _adjusted(
    context: Context, public_axes: tuple[Axis, ...], prognosis: Combination | None
) -> tuple[Working, float]:
    """The fit around the shared prognosis, and the trial's shift in log odds from it.

    A prognosis that would single anyone out is replaced by a constant.
    """
    working, cohort, policy = (
        context.remember(own_fit, public_axes),
        context.cohort,
        context.policy,
    )
    if prognosis is None:
        return working, 0.0
    shared, shift = _evaluate(prognosis, working), 0.0
    try:
        policy.require(not singles_out(shared[:, None], policy).any(), "a steered prognosis")
        if cohort.rows.binary:
            require_spread_weights(risk_scale(shared) + 1e-12, cohort, policy)
    except Refusal:
        shared = np.full(len(shared), np.median(shared))
    if cohort.rows.binary:
        shift = risk_shift(cohort.outcome, shared, policy.smallest_cell)
    return with_shared_prognosis(working, shared, shift), shift


def _screens(context: Context, public_axes: tuple[Axis, ...]) -> Floats:
    working = context.remember(own_fit, public_axes)
    treated = context.cohort.treated[working.people.searched]
    return moments.screens(working, partial(thin_terms, treated=treated, policy=context.policy))


def _columns(working: Working, terms: Sequence[Term], context: Context) -> Columns:
    people, treated = working.people, context.cohort.treated
    design, among = people.searched_heights().design(terms), treated[people.searched]
    thin = thin_terms(design, among, context.policy)
    if len(among) < len(treated):
        # A term that enough people of each arm support in a part of the rows has them in the whole.
        flat = (np.ptp(design[among], axis=0) == 0) | (np.ptp(design[~among], axis=0) == 0)
        for place in np.flatnonzero(thin | flat).tolist():
            thin[place] = thin_terms(people.design([terms[place]]), treated, context.policy)[0]
    if thin.any():
        context.withheld.append(f"{thin.sum()} of {len(thin)} terms rest on too few people")
    return moments.with_stand_ins(people.vocabulary, terms, thin)


def _regression(
    question: Question, working: Working, columns: Columns, surface: Floats, context: Context
) -> Moments:
    noise = question.adjustment.noise
    if question.target == "moderation":
        return score_regression(working, columns, context.policy.smallest_cell)
    if question.target == "prognosis":
        return moments.prognosis_regression(working, columns, noise)
    deviations = moments.deviation_columns(working, columns, question.varying)
    if deviations.width > 1:
        working = moments.without_deviations(working, deviations, surface, noise)
        deviations = deviations.combined(np.eye(deviations.width, 1))
    return moments.effect_regression(working, columns, noise, deviations)


def _releasable(working: Working, columns: Columns, context: Context) -> Flags:
    design = working.people.design(*columns)
    return releasable_columns(design, context.cohort.treated, context.policy, _room(context))


def _coarsened(
    regression: Moments, kept: Flags, working: Working, context: Context
) -> CoarseRegression:
    part = regression.combined(np.eye(len(kept))[:, kept])
    return coarsened(part, len(context.cohort), kept, moments.averages(working), context.policy)


def _safe_basis(terms: Sequence[Term], context: Context, most: int) -> Basis:
    """The intercept, and those of the trial's own terms that it may name."""
    terms = [(), *terms]
    design = Basis(terms=tuple(terms)).evaluate(context.cohort.covariates)
    kept = releasable_columns(design, context.cohort.treated, context.policy, most)
    return Basis(terms=tuple(term for term, keep in zip(terms, kept, strict=True) if keep))


def _surface(question: Question, working: Working, context: Context) -> Floats:
    """The effect so far, or a constant in its place if it would single anyone out."""
    surface = _evaluate(question.surface, working)
    if singles_out(surface[:, None], context.policy).any():
        return np.full(len(surface), np.median(surface))
    return surface


def _evaluate(combination: Combination | None, working: Working) -> Floats:
    if combination is None:
        return np.zeros(len(working.outcome))
    return working.people.design(combination.terms, np.array(combination.coefficients))


def _room(context: Context) -> int:
    people = len(context.cohort)
    return min(context.policy.most_columns(people), people // 2)


def _noise_unknown(context: Context) -> bool:
    return bool(cell_counts(context.cohort.treated).min() < moments.SMALLEST_ARM)
