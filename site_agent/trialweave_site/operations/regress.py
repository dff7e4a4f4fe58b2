"""Regressions, fitted alone or as a share of a pool's."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from trialweave_numerics import small_trials
from trialweave_numerics.local_fits import LocalFit, fit_alone
from trialweave_numerics.regression import NotEstimable
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.layout import has_differences, main_columns
from trialweave_protocol.operations.regress import Effects, Regress, Regressions, Score
from trialweave_protocol.operations.standing import Withheld
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.design import Design
from trialweave_site.operations.context import Context, Summands
from trialweave_site.release.cells import (
    cluster_count,
    participants,
    require_rows_for,
)
from trialweave_site.release.coarsening import coarse_products, coarse_values
from trialweave_site.release.steering import require_low_leverage
from trialweave_site.release.terms import with_splines_clamped, withheld_terms


@dataclass(frozen=True)
class Models:
    """Nothing with a row per person, since a trial keeps this from its standing to its answer."""

    withheld: Withheld
    answer: Regressions | None  # None where the overall effect has no variance


def design_for_release(cohort: Cohort, withheld: Withheld, context: Context) -> Design:
    """Exact means of splines with nearby knots would differ by the people between the knots."""
    design, rows = Design.of(cohort, withheld), cohort.rows
    if not context.policy.guarded or not rows.model.knots:
        return design
    means, random = dict(design.means), context.random("coarsen means")
    for term in rows.terms_of(list(rows.model.knots)):
        variance = np.array([[design.column(term).var() / len(cohort)]])
        means[term] = coarse_values(np.array([means[term]]), variance, len(cohort), random).item()
    return replace(design, means=means)


def fit_models(context: Context, robust: bool) -> Models:
    rows, cohort = context.cohort.rows, with_splines_clamped(context.cohort, context.policy)
    design = design_for_release(cohort, withheld_terms(cohort, context.policy), context)
    overall = moderated = None
    with suppress(NotEstimable):
        overall = _effects(_fit(design, False, context), (), robust, context)
    try:
        if terms := design.withheld.kept_interactions(rows):
            with suppress(NotEstimable):
                moderated = _effects(_fit(design, True, context), terms, robust, context)
    except Refusal:
        terms = ()
    if not terms:
        lost = {"interactions": tuple(rows.moderating_terms)}
        design = replace(design, withheld=design.withheld.model_copy(update=lost))
    answer = _answer(design, overall, moderated, context) if overall else None
    return Models(design.withheld, answer)


def regress(request: Regress, context: Context) -> Regressions:
    if (answer := context.remember(fit_models, request.robust).answer) is None:
        raise NotEstimable("the model fits the outcome exactly, or a row has leverage 1")
    return answer


def _answer(
    design: Design, overall: Effects, moderated: Effects | None, context: Context
) -> Regressions:
    rows, differences = context.cohort.rows, None
    terms = design.withheld.kept_interactions(rows)
    if has_differences(rows):
        with suppress(NotEstimable):
            linear = fit_alone(design.columns[:, design.kept(True)], design.linear_outcomes)
            differences = _effects(linear, terms, True, context)
    averaged = rows.terms_of(rows.model.averaged)
    return Regressions(
        participants=participants(context.cohort, context.policy),
        overall=overall,
        moderated=moderated,
        differences=differences,
        means={term: design.means[term] for term in [*terms, *averaged]},
        unadjusted_for=tuple(term for term in design.withheld.main if term not in averaged),
        clusters=cluster_count(context.cohort),
    )


def member_design(context: Context) -> Design:
    """A member's columns, less those that the anchor withholds. One arm alone adds nothing."""
    cohort = Cohort.empty(context.cohort.rows) if context.cohort.one_armed else context.cohort
    cohort = with_splines_clamped(cohort, context.policy, hidden=not context.anchoring)
    if context.anchoring:
        return design_for_release(cohort, context.anchor, context)
    return Design.of(cohort, context.anchor)


def score(request: Score, context: Context) -> Summands:
    rows, design = request.rows, member_design(context)
    tally, columns = design.tally(), design.flattened(moderated=True)
    models = [design.outcomes, *[design.linear_outcomes] * has_differences(rows)]
    shares = [small_trials.share(columns, outcomes, main_columns(rows)) for outcomes in models]
    if context.anchoring and context.policy.guarded:
        random = context.random("coarsen score")
        for node in (node for share in shares for node in share):
            node[:] = [
                coarse_products(node[0], tally.n, random),
                coarse_products(node[1], tally.clusters, random),
            ]
    return Summands(tally.pack(*shares), columns=context.anchor.width(rows))


def _fit(design: Design, moderated: bool, context: Context) -> LocalFit:
    policy, columns = context.policy, design.columns[:, design.kept(moderated)]
    require_rows_for(1 + columns.shape[1], context.cohort, policy)
    try:
        fit = fit_alone(columns, design.outcomes, context.cohort.rows.model.penalised)
    except NotEstimable as error:
        raise Refusal(
            Code.TOO_SMALL if policy.guarded else Code.NOT_ESTIMABLE, str(error)
        ) from None
    require_low_leverage(fit.at.leverage(), policy)
    return fit


def _effects(fit: LocalFit, terms: tuple[str, ...], robust: bool, context: Context) -> Effects:
    cohort, block = context.cohort, slice(1 + len(terms))
    coefficients, covariance = fit.at.coefficients[block], fit.covariance(robust)[block, block]
    # Exact results at two nearby horizons would differ by a single event time.
    model = cohort.rows.model
    if context.policy.guarded and (model.knots or model.horizon or cohort.rows.cluster):
        random = context.random(f"coarsen {fit.at.outcomes.family} {len(terms)}")
        # One person's part is measured by the model's variance, which clusters do not inflate.
        spread = fit.covariance(robust=False)[block, block]
        coefficients = coarse_values(coefficients, spread, len(cohort), random)
        covariance = coarse_products(covariance, len(np.unique(cohort.cluster)), random)
    return Effects(terms=terms, coefficients=coefficients, covariance=covariance)
