"""Regressions of the difference between the arms on the coordinator's columns.

Why this is safe. Numbers are clamped, and a term that 1 to k−1 people of an arm support is replaced
before any column is made of it. In the clear there is at most one column per 10 people, none thin,
nobody's leverage is high, and the cross-products leave as a rounded root. Strata, kernels and
networks can pick out groups that no term does, and a sum by arm could give a count of events, so
those regressions are on outcomes with secret noise of one person's part in any cell; the others
have it in cells with few events. Where a group is small, all groups have secret weights, so that
its size does not follow from theirs. A predictor that would single someone out is ignored. Folds
stay here: only sums over all of them leave.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trialweave_numerics.fusion.variation import scatters, shape_moments
from trialweave_numerics.hierarchical import moments
from trialweave_numerics.hierarchical.moments import SMALLEST_ARM, Averages, Moments
from trialweave_numerics.hierarchical.people import Columns, row_blocks
from trialweave_numerics.hierarchical.screening import SCATTER_ROWS
from trialweave_numerics.hierarchical.vocabulary import Heights, vocabulary_of
from trialweave_numerics.hierarchical.working import Working, with_shared_prognosis
from trialweave_numerics.regression import with_intercept
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Combination
from trialweave_protocol.operations.contrasts import Comparing, Contrast, Contrasted, SumContrast
from trialweave_protocol.wire import Floats
from trialweave_site.operations.context import Context, Summands
from trialweave_site.operations.observational import clamped_sample, nuisances
from trialweave_site.operations.surfaces import own_fit, with_cell_noise
from trialweave_site.release.bases import thin_terms
from trialweave_site.release.blurring import blurring_weights, cell_noise, noisy_cells
from trialweave_site.release.cells import cell_counts, event_size
from trialweave_site.release.coarsening import coarse_means
from trialweave_site.release.steering import singles_out
from trialweave_site.release.strata import perturbed
from trialweave_site.release.surfaces import coarsened, releasable_columns

_RISKS = (
    0.02,
    0.98,
)  # within which a borrowed prediction is held, so that no few rows get the weight


class _Regression(NamedTuple):
    moments: Moments
    columns: Floats
    averages: Averages = Averages()
    unit: float = 1.0  # of the outcome, where its noise is not 1
    weights: Floats | float = 1.0  # of the people


def contrast(request: Contrast, context: Context) -> Contrasted:
    cohort, policy, by_arm = context.cohort, context.policy, request.comparison.loss == "arms"
    regression = _regression(request, context, hidden=False)
    room = min(policy.most_columns(len(cohort)), len(cohort) // 2)
    thin = thin_terms(regression.columns, cohort.treated, policy)
    policy.require(not thin.all(), "every column rests on too few people")
    kept = releasable_columns(regression.columns, cohort.treated, policy, room)
    policy.require(kept.any(), "every column rests on too few people")
    part = regression.moments.combined(np.eye(len(kept))[:, kept])
    coarse = coarsened(part, len(cohort), kept, regression.averages, policy)
    in_units = {
        "projection": coarse.projection * regression.unit,
        "residual_squares": coarse.residual_squares * regression.unit**2,
    }
    columns = regression.columns[:, kept & (not by_arm)]
    means = coarse_means(columns, regression.weights * np.ones(len(cohort)) / len(cohort), policy)
    return Contrasted(regression=coarse.model_copy(update=in_units), means=means)


def sum_contrast(request: SumContrast, context: Context) -> Summands:
    cohort, width = context.cohort, request.comparison.width
    nothing = Moments(np.zeros((width, width)), np.zeros(width), 0, 0)
    regression = _Regression(nothing, np.zeros((0, width)))
    if cell_counts(cohort.treated).min() >= SMALLEST_ARM:
        regression = _regression(request, context, hidden=not context.anchoring)
    sums, columns, averages, unit, weights = regression
    if request.around:
        found = np.zeros((SCATTER_ROWS, width))
        if len(columns):
            around = np.array(request.around)
            found = scatters(shape_moments(sums), averages, columns.mean(axis=0), around)
        return Summands(found.ravel(), width)
    kept = np.ones(width, dtype=bool)
    if len(columns) and request.comparison.columns.link != "line":
        kept = ~(
            thin_terms(columns, cohort.treated, context.policy)
            | singles_out(columns, context.policy)
        )
    sums = Moments(sums.gram, sums.cross * unit, sums.total * unit**2, sums.freedom)
    packed = sums.combined(np.diag(kept * 1.0)).pack()
    totals = (weights * columns.T).sum(axis=1)
    return Summands(np.concatenate([averages, totals * kept, packed]), width)


def _regression(request: Comparing[Any], context: Context, hidden: bool) -> _Regression:
    """`hidden` is for a share of a masked sum that the anchor's noise covers."""
    comparison, cohort, unit = request.comparison, context.cohort, 1.0
    if comparison.loss == "efficient":
        return _efficient(request, context, hidden)
    heights = Heights(context.remember(clamped_sample, request.axes).covariates)
    terms = _supported(request, heights, context)
    columns = comparison.columns.of_terms(terms.on(heights))
    weights = _group_weights(request, columns, context)
    if comparison.loss == "residual":
        fit = context.remember(nuisances, request.axes)
        scale = fit.scale(comparison.noise)
        multiplier, outcome = scale * fit.contrast, scale * fit.residual
    else:
        # Trials are added up, so each one's arms must weigh alike, or trials would confound.
        chance = 0.5 if cohort.rows.observational else cohort.probability
        multiplier = np.sqrt(0.5 / np.where(cohort.treated, chance, 1 - chance))
        outcome = multiplier * (cohort.outcome - comparison.centre)
        unit = 2.0 ** np.round(np.log2(np.sqrt(np.mean(outcome**2)) or 1))
        outcome, scale = outcome / unit, multiplier.max() / unit
        arms = np.column_stack([~cohort.treated, cohort.treated])
        columns = (columns[:, :, None] * arms[:, None]).reshape(len(cohort), -1)
    design, policy = columns * (multiplier * np.sqrt(weights))[:, None], context.policy
    outcome, added = outcome * np.sqrt(weights), list[Floats]()
    if not hidden and (comparison.loss == "arms" or comparison.columns.link != "line"):
        random = context.random(f"contrast {request.substance()}")
        outcome = perturbed(outcome, design, scale * event_size(cohort), policy, random)
    elif not hidden:
        cells = [*noisy_cells(terms.terms, heights.covariates, cohort, policy, context.random)]
        outcome += scale * cell_noise(cells, len(cohort))
        added = [scale * cell.direction for cell in cells]
    parts = [*added, design, outcome]
    blocks = (np.column_stack([part[rows] for part in parts]) for rows in row_blocks(len(cohort)))
    products = np.asarray(sum(block.T @ block for block in blocks))
    sums = Moments.of(moments.integrated(products, len(added)), len(cohort))
    return _Regression(sums, columns, unit=unit, weights=weights)


def _group_weights(request: Comparing[Any], columns: Floats, context: Context) -> Floats | float:
    """Strata and kernels add up to 1, so a withheld one's size is the total less the others'."""
    treated, policy = context.cohort.treated, context.policy
    grouped = request.comparison.columns.link in ("strata", "kernels")
    if not grouped or not thin_terms(columns, treated, policy).any():
        return 1.0
    cells = np.column_stack([columns > 0, treated]).astype(float)
    return blurring_weights(cells, policy, context.random("group sizes"))


def _supported(request: Comparing[Any], heights: Heights, context: Context) -> Columns:
    terms = request.comparison.columns.basis.terms
    thin = thin_terms(heights.design(terms), context.cohort.treated, context.policy)
    if thin.any():
        context.withheld.append(f"{thin.sum()} of {len(thin)} terms rest on too few people")
    return moments.with_stand_ins(vocabulary_of(request.axes), terms, thin)


def _efficient(request: Comparing[Any], context: Context, hidden: bool) -> _Regression:
    comparison = request.comparison
    working = context.remember(_adjusted, request.axes, comparison.predictors)
    people, heights = working.people, Heights(working.people.covariates)
    columns = _supported(request, heights, context).combined(comparison.columns.loadings)
    blurred = working if hidden else with_cell_noise(working, columns, context)
    sums = moments.effect_regression(blurred, columns, comparison.noise)
    # Taking out how the effect varies leaves the average among these very people.
    varying = people.contrast * (working.effect - working.effect.mean())
    level = replace(
        working,
        people=replace(people, observed=people.measured),
        prognosis=working.prognosis + varying,
    )
    return _Regression(sums, columns.on(heights), moments.averages(level))


def _adjusted(
    context: Context, axes: tuple[Axis, ...], predictors: tuple[Combination, ...]
) -> Working:
    """The trial's fit around its own blend of the predictors, with effects as differences.

    Treatment was randomised, so however confounded a predictor is, it cannot bias the effect.
    """
    working = context.remember(own_fit, axes)
    people, contrast = working.people, working.people.contrast
    values = [each.evaluate(people.covariates) for each in predictors]
    values = [each for each in values if not singles_out(each[:, None], context.policy)[0]]
    if values:
        design = with_intercept(*(each - each.mean() for each in values))
        untreated = working.outcome - people.multiplier * working.effect
        blend = design @ np.linalg.lstsq(design, untreated)[0]
        if people.binary:
            blend = -np.log(1 / np.clip(blend, *_RISKS) - 1)
        working = with_shared_prognosis(working, blend)
    return replace(
        working,
        people=replace(working.people, multiplier=contrast),
        effect=working.effect * working.people.multiplier / contrast,
    )
