"""Cross-products for a one-stage model, in the clear or as a share of a pool's."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from trialweave_numerics.likelihoods import Expansion, expand, maximise, pseudo_inverse
from trialweave_numerics.small_trials import conditioned
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.layout import DIFFERENCES, MODERATED, OVERALL, model_names, width_of
from trialweave_protocol.operations.products import (
    CrossProducts,
    Point,
    PooledProducts,
    Products,
    Summaries,
)
from trialweave_protocol.operations.standing import Withheld
from trialweave_site.cohort.design import Design
from trialweave_site.operations.context import Context, Summands
from trialweave_site.operations.regress import design_for_release, member_design
from trialweave_site.release.bases import leverage
from trialweave_site.release.cells import cluster_count, participants
from trialweave_site.release.coarsening import coarse_products, coarse_values
from trialweave_site.release.points import require_gentle, require_shape, require_spread, tamed
from trialweave_site.release.policy import ROWS_PER_MODEL_TERM, Policy
from trialweave_site.release.steering import require_low_leverage
from trialweave_site.release.terms import with_splines_clamped, withheld_terms

# Each arm's mean and variance would give the counts of a number with so few values.
_FEW_VALUES = range(3, 6)


def clear_design(context: Context) -> Design:
    """What a trial may summarise alone. It loses all its interactions, or no moderator's."""
    policy, rows = context.policy, context.cohort.rows
    cohort = with_splines_clamped(context.cohort, policy)
    if not policy.guarded:
        return Design.of(cohort, Withheld())
    design = design_for_release(cohort, withheld_terms(cohort, policy, anchoring=True), context)
    _require_narrow(design, False, policy)
    if not cohort.varying(design.withheld.lost_moderators(rows)):
        with suppress(Refusal):
            _require_narrow(design, True, policy)
            return design
    everything = tuple(rows.moderating_terms)
    return replace(design, withheld=design.withheld.model_copy(update={"interactions": everything}))


def cross_products(request: CrossProducts, context: Context) -> Summaries:
    rows, cohort, design = request.rows, context.cohort, context.remember(clear_design)
    if not design.outcomes.informative and rows.family != "cox":
        raise Refusal(Code.NOT_ESTIMABLE, "the outcome is constant")
    # A constant moderator is no loss: its interactions are zero, and its mean says the rest.
    moderated = not cohort.varying(design.withheld.lost_moderators(rows))
    exact = rows.family == "linear" and not _solvable(design)
    models = {}
    for name in model_names(rows, first_round=not request.points) if moderated else [OVERALL]:
        if not design.outcomes.informative:
            # With no events, a stratum's people count and add nothing.
            nothing = np.zeros((width_of(rows) + 1,) * 2)
            models[name] = Products(within=nothing, meat=None, weight=0, level=None)
            continue
        point = request.points.get(name)
        at = _expansion(design, name, point, context)
        products = _products(at, point, request.robust)
        if context.policy.guarded:
            random = context.random(f"coarsen {name} {request.substance()}")
            products = _coarsened(products, design, random, exact)
        if not rows.model.intercept:
            products = products.model_copy(update={"weight": 0.0, "level": None})
        models[name] = products
    lacking = [term for term in design.withheld.main if np.ptp(design.column(term)) > 0]
    return Summaries(
        participants=participants(cohort, context.policy),
        models=models,
        means={term: design.means[term] for term in rows.moderating_terms if moderated},
        unadjusted_for=tuple(lacking),
        clusters=cluster_count(cohort),
    )


def pooled_products(request: PooledProducts, context: Context) -> Summands:
    rows, design = request.rows, member_design(context)
    names, width = model_names(rows, first_round=not request.points), width_of(rows)
    shares = np.zeros((len(names), 2, width + 1, width + 1))
    for name, share in zip(names, shares, strict=True):
        if not (design.linear_outcomes if name == DIFFERENCES else design.outcomes).informative:
            continue
        point = request.points.get(name)
        # Only the anchor checks. Its refusal voids the sum, and a member's would tell of its rows.
        at = conditioned(_expansion(design, name, point, context, check=context.anchoring))
        products = _products(at, point, request.robust)
        if context.anchoring and context.policy.guarded:
            random = context.random(f"coarsen {name} {request.substance()}")
            products = _coarsened(products, design, random, exact=False)
        share[0], share[1, :-1, :-1] = (
            products.within,
            0 if products.meat is None else products.meat,
        )
    return Summands(design.tally().pack(shares), columns=context.anchor.width(rows))


def _require_narrow(design: Design, moderated: bool, policy: Policy) -> None:
    columns = design.columns[:, design.kept(moderated)]
    policy.require(
        columns.shape[1] < policy.most_columns(len(columns)),
        f"fewer than {ROWS_PER_MODEL_TERM} people per column of cross-products",
    )
    standardised = (columns - columns.mean(axis=0)) / np.ptp(columns, axis=0)
    require_low_leverage(1 / len(columns) + leverage(standardised), policy)


def _solvable(design: Design) -> bool:
    """Whether exact cross-products would say more than the cell rules have checked."""
    cohort = design.cohort
    numbers = [cohort.outcome, *cohort.columns().T]
    few = any(len(np.unique(values)) in _FEW_VALUES for values in numbers)
    return few or bool(cohort.rows.model.knots or cohort.rows.model.horizon)


def _expansion(
    design: Design, name: str, point: Point | None, context: Context, check: bool = True
) -> Expansion:
    columns = design.flattened(moderated=name in (MODERATED, DIFFERENCES))
    outcomes = design.linear_outcomes if name == DIFFERENCES else design.outcomes
    if point is None:
        return maximise(columns, outcomes, ridge=2.0)
    require_shape(point, columns.shape[1])
    if check:
        require_gentle(columns @ point.coefficients, outcomes, context.policy)
    at = expand(columns, outcomes, point.coefficients)
    if check:
        require_spread(at, design.cohort, context.policy)
    return at


def _products(at: Expansion, point: Point | None, robust: bool) -> Products:
    meat = None
    if robust:
        given = None if point is None else point.bread
        meat = at.meat(pseudo_inverse(at.information) if given is None else tamed(given, at))
    return Products(within=at.products(), meat=meat, weight=at.weights.sum(), level=at.level)


def _coarsened(
    products: Products, design: Design, random: np.random.Generator, exact: bool
) -> Products:
    """Scores at several coefficients, and any meat, hold higher moments than the rules check."""
    tally, update = design.tally(), dict[str, Any]()
    if products.meat is not None:
        update["meat"] = coarse_products(products.meat, tally.clusters, random)
    if not exact and products.level is not None:
        spread = products.within / products.weight**2
        update["within"] = coarse_products(products.within, tally.n, random)
        update["level"] = coarse_values(products.level, spread, tally.n, random)
        update["weight"] = coarse_products(np.array([[products.weight]]), tally.n, random).item()
    return products.model_copy(update=update)
