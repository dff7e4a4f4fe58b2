"""A trial's part of a meta-analysis's masked totals."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.local_fits import fit_alone
from trialweave_numerics.meta.gauging import difference_sums, gauge_sums
from trialweave_numerics.meta.rough_slopes import rough_figures
from trialweave_numerics.meta.stacking import Effects, Stack
from trialweave_numerics.meta.sums import (
    Sums,
    about_own_slopes,
    estimate_sums,
    likelihood_sums,
    over_imputations,
)
from trialweave_numerics.missing.imputation import rubins_rules
from trialweave_numerics.regression import NotEstimable, with_intercept
from trialweave_numerics.shifted_fits import shifted_fit
from trialweave_numerics.tall_matrices import take_columns
from trialweave_protocol.layout import (
    DIFFERENCES,
    comparable_terms,
    effects_width,
    has_interactions,
    has_pseudo_values,
    number_terms,
    width_of,
)
from trialweave_protocol.operations.products import Gauge, Point, RegressionScores
from trialweave_protocol.wire import Flags
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.completions import Completions
from trialweave_site.cohort.design import Design
from trialweave_site.cohort.mixed_model import over_visits
from trialweave_site.unreleased import Total

# A small trial's own variance can be tiny by chance, and one person would then move the total by
# more than its noise. So no variance counts as less than this share of what the request expects.
_LEAST_VARIANCE = 0.25


def gauge(request: Gauge, cohort: Cohort) -> Total:
    rows, design = cohort.rows, cohort.remember(Design.of)
    numbers, terms = np.isin(rows.terms, number_terms(rows)), cohort.columns()
    measured = [*terms.T[numbers], design.outcomes.values][: request.measured]
    having = ~np.isnan(cohort.covariates[:, : len(request.gapped)])
    counted = np.column_stack([terms[:, ~numbers], having])
    top = len(rows.outcome.levels) - 1 if rows.outcome else 0
    in_arm = cohort.arm[:, None] == np.arange(rows.arms)
    figures = gauge_sums(design.outcomes, in_arm, counted, measured, top)
    if request.differences:
        figures = np.append(figures, difference_sums(design.outcomes.values, in_arm))
    if request.slopes:
        filled = design.columns[:, effects_width(rows) :][:, : len(rows.terms)]
        figures = np.append(figures, rough_figures(in_arm, filled, design.outcomes))
    return Total(figures)


def regression_scores(request: RegressionScores, cohort: Cohort) -> Total:
    figures = [_sums(request, point, cohort).figures(point) for point in request.points]
    variances, end = [], 0
    for point, own in zip(request.points, figures, strict=True):
        start, end, width = end, end + len(own), len(point.coefficients)
        variances += [(start + place, end - width + place) for place in range(width)]
    if has_pseudo_values(request.rows):
        figures.append((cohort.follow_up() * float(cohort.trial in request.small)).astype(float))
    return Total(np.concatenate(figures), variances)


def _sums(request: RegressionScores, point: Point, cohort: Cohort) -> Sums:
    rows, form, design = request.rows, point.form, cohort.remember(Design.of)
    stack = Stack(request.method, rows, form, request.means, request.spreads)
    means = stack.means_of(cohort.trial, design.means)
    silent = has_interactions(rows, form.name) and design.means.keys().isdisjoint(stack.terms)
    if means is None or silent or not (request.method.one_stage or cohort.sizes.all()):
        return Sums.nothing(point)
    done = Completions.of(cohort, form.name)
    factor = 1 if form.name == DIFFERENCES else request.restored.get(cohort.trial, 1)
    # Shrinking the columns by a factor stretches the coefficients by it.
    designs = (replace(d, columns=d.columns / factor) if factor > 1 else d for d in done.designs())
    if not stack.own_fits:
        if rows.outcome_handling == "weight":
            # A weighted trial counts for its effective size, by Kish's formula.
            inflation = np.average(done.stands_for, weights=done.stands_for)
            point = point.model_copy(update={"dispersion": point.dispersion * inflation})
        return over_imputations([_likelihood(each, stack, means, point) for each in designs])
    wanted = design.effects_in(form.name, comparable_terms(rows, design.counts(), exact=True))
    fits = [_own_fit(each, stack, wanted, point) for each in designs]
    block = stack.of_effects(Effects(*rubins_rules(fits)), means)
    return estimate_sums(block, point) if block else Sums.nothing(point)


def _likelihood(design: Design, stack: Stack, means: dict[str, float], point: Point) -> Sums:
    rows, cohort, form = stack.rows, design.cohort, point.form
    design = over_visits(design, form.name, design.effects_in(form.name))
    own = design.columns.shape[1] - width_of(rows)
    kept = np.append(design.effects_in(form.name), np.ones(len(rows.terms) + own, dtype=bool))
    outcomes = replace(
        design.outcomes_in(form.name),
        profiled=not rows.model.intercept,
        conditional=form.few or bool(rows.strata),
    )
    columns = with_intercept(design.columns * kept)
    maps = stack.maps(means, len(cohort)).with_slopes(own)
    if not point.own_slopes:
        return likelihood_sums(columns, outcomes, maps, point)
    spreads = [stack.spreads.get(name, 1) for name in stack.fixed]
    free = (np.eye(len(spreads)) / spreads)[:, stack.slope_places]
    return about_own_slopes(columns, outcomes, maps, point, free)


def _own_fit(design: Design, stack: Stack, wanted: Flags, point: Point) -> Effects:
    design = over_visits(design, point.form.name, wanted)
    outcomes = design.outcomes_in(point.form.name)
    kept = design.usable(wanted)
    placed = np.eye(len(kept))[kept, : len(wanted)]
    linear, spare = (
        outcomes.family == "linear",
        len(design.columns) - kept.sum() - outcomes.intercepts,
    )
    if not (kept.any() and (spare > 0 if linear else outcomes.informative)):
        return Effects(np.zeros(len(wanted)), np.zeros((len(wanted),) * 2))
    if linear:
        model = design.least_squares(kept)
        values, covariance, _ = model.fit(design.columns, outcomes, stack.robust, placed)
        bread = model.bread[np.ix_(kept, kept)]
    else:
        columns = take_columns(design.columns, kept)
        try:
            fit = fit_alone(columns, outcomes, stack.rows.model.penalised)
            values, bread = fit.at.coefficients @ placed, fit.at.bread
            covariance = fit.covariance(stack.robust, placed)
        except NotEstimable:
            # A trial that left the total would show that all at some level had the same outcome.
            arm, still = design.cohort.arm, np.zeros(len(columns))
            slopes, bread, _ = shifted_fit(columns, outcomes, arm, still, stack.robust)
            values, covariance = slopes @ placed, placed.T @ bread @ placed
    lacking = np.diag(_LEAST_VARIANCE * point.dispersion * placed.T @ bread @ placed - covariance)
    return Effects(values, covariance + np.diag(lacking.clip(0)))
