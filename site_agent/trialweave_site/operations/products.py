"""A trial's part of a meta-analysis's masked totals."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.likelihoods import expand, pseudo_inverse
from trialweave_numerics.local_fits import own_effects, usable_columns
from trialweave_numerics.meta.gauging import gauge_sums
from trialweave_numerics.meta.stacking import Effects, Stack
from trialweave_numerics.meta.sums import Sums, estimate_sums, likelihood_sums
from trialweave_numerics.regression import with_intercept
from trialweave_protocol.layout import comparable_terms, has_pseudo_values, number_terms
from trialweave_protocol.operations.products import Gauge, Point, RegressionScores
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.design import Design
from trialweave_site.unreleased import Total

# A small trial's own variance can be tiny by chance, and one person would then move the total by
# more than its noise. So no variance counts as less than this share of what the request expects.
_LEAST_VARIANCE = 0.25


def gauge(request: Gauge, cohort: Cohort) -> Total:
    rows, design = cohort.rows, cohort.remember(Design.of)
    numbers = np.isin(rows.terms, number_terms(rows))
    measured = [*design.terms.T[numbers], design.outcomes.values][: request.measured]
    return Total(gauge_sums(design.outcomes, cohort.treated, design.terms[:, ~numbers], measured))


def regression_scores(request: RegressionScores, cohort: Cohort) -> Total:
    design = cohort.remember(Design.of)
    figures = [
        _sums(request, point, design, cohort.trial).figures(point) for point in request.points
    ]
    if has_pseudo_values(request.rows):
        figures.append((cohort.follow_up() * float(cohort.trial in request.small)).astype(float))
    return Total(np.concatenate(figures))


def _sums(request: RegressionScores, point: Point, design: Design, trial: str) -> Sums:
    rows, cohort, form = request.rows, design.cohort, point.form
    stack = Stack(request.method, rows, form, request.means, request.spreads)
    means, outcomes = stack.means_of(trial, design.means), design.outcomes_in(form.name)
    if means is None or not (request.method.one_stage or cohort.sizes.all()):
        return Sums.nothing(point)
    if not stack.own_fits:
        kept = np.append(design.effects_in(form.name), np.ones(len(rows.terms), dtype=bool))
        outcomes = replace(
            outcomes,
            profiled=not rows.model.intercept,
            conditional=form.few or bool(rows.strata),
        )
        columns = with_intercept(design.columns * kept)
        return likelihood_sums(columns, outcomes, stack.maps(means, len(cohort)), point)

    wanted = design.effects_in(form.name, comparable_terms(rows, design.counts(), exact=True))
    kept = usable_columns(design.columns, outcomes, wanted)
    columns, placed = design.columns[:, kept], np.eye(len(kept))[kept, : len(wanted)]
    values, covariance = own_effects(columns, outcomes, stack.robust, rows.model.penalised)
    if not covariance.any():
        return Sums.nothing(point)
    least = np.diag(pseudo_inverse(expand(columns, outcomes, values).information))
    lacking = _LEAST_VARIANCE * point.dispersion * least - np.diag(covariance)
    covariance = covariance + np.diag(lacking.clip(0))
    block = stack.of_effects(Effects(values @ placed, placed.T @ covariance @ placed), means)
    return estimate_sums(block, point) if block else Sums.nothing(point)
