"""A trial's own regressions: its row of the forest plot, and its interactions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from trialweave_numerics.likelihoods import penalised_mode
from trialweave_numerics.local_fits import own_effects
from trialweave_numerics.meta.evidence import TINY_ARM
from trialweave_numerics.missing.imputation import rubins_rules
from trialweave_numerics.shifted_fits import shifted_fit
from trialweave_numerics.tall_matrices import take_columns
from trialweave_protocol.layout import (
    OVERALL,
    cells,
    comparable_terms,
    event_sign,
    number_terms,
    pseudo_part,
    visit_models,
    width_of,
)
from trialweave_protocol.operations.regress import Regress
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.completions import Completions
from trialweave_site.cohort.design import Design
from trialweave_site.cohort.mixed_model import attendance, over_visits, part_at
from trialweave_site.operations.covariate_slopes import covariate_slopes
from trialweave_site.unreleased import Counts, Deciding, Estimates, Fit, Means

_ROUGH_RIDGE = 2.0  # on standardised slopes, which serve only as a point to expand about


def regress(request: Regress, cohort: Cohort) -> Deciding:
    rows, design = cohort.rows, cohort.remember(Design.of)
    # Only `open` leaves room for more figures than there are people.
    exact, arms = cohort.room > len(cohort) + 3 * (width_of(rows) + 2) ** 2, range(rows.arms)
    answer: dict[str, Any] = {
        "counts": Counts(
            [f"{cell} arm {a}" for cell in cells(rows) for a in arms], design.counts()
        ),
        "numbers": Means(number_terms(rows), rows.expand(cohort.covariates, numbers_only=True)),
    }
    comparable = comparable_terms(rows, (yield answer["counts"]), exact)
    models = request.models(rows, cohort.room)
    for name, visit in visit_models(rows).items():
        names = [f"people at visit {list(rows.visits).index(visit)} arm {a}" for a in arms]
        if name in models and not exact:
            came = yield Counts(names, attendance(cohort, visit))
            models = [each for each in models if each != name or min(came) >= TINY_ARM]
    answer["effects"] = {
        name: completed_estimates(own_estimates, cohort, name, comparable, request.robust)
        for name in models
    }
    if request.has_slopes(rows, cohort.room):
        answer["slopes"] = yield from covariate_slopes(cohort)
    if exact and rows.model.one_stage and not rows.completes:
        designs = {name: next(Completions.of(cohort, name).designs()) for name in models}
        answer["products"] = {name: _products(each, name) for name, each in designs.items()}
    return answer


def completed_estimates(
    estimator: Callable[[Design, str, Flags, bool], Estimates],
    cohort: Cohort,
    model: str,
    comparable: Flags,
    robust: bool,
) -> Estimates:
    """By Rubin's rules, where values are imputed. The gate shifts only the real outcomes, so each
    one's shift counts for everyone for whom it stands."""
    wanted = cohort.remember(Design.of).effects_in(model, comparable)
    # Too few have a moderator to compare, so they must not have an estimate to themselves.
    done = Completions.of(cohort, model if comparable.any() else OVERALL)
    first, observed = next(done.designs()), len(done.stands_for)
    estimates = estimator(first, model, wanted, robust)
    if first is cohort.remember(Design.of):
        return estimates

    def placed(rows: Floats) -> Floats:
        whole = np.zeros((len(cohort), rows.shape[1]))
        whole[done.among] = rows[:observed] * done.stands_for[:, None]
        return whole

    def refit(shift: Floats) -> Fit:
        own = np.pad(shift[done.among] * done.stands_for, (0, len(first.cohort) - observed))
        fits, influence = [], np.zeros((1, 1))
        for design in done.designs():
            fit = estimator(design, model, wanted, robust).refit(own)
            fits.append((fit.values, fit.covariance))
            influence = influence + fit.influence
        return Fit(*rubins_rules(fits), placed(influence / len(fits)))

    shifts = estimates.covariance_shifts and not cohort.rows.completes
    directions = placed(estimates.directions)
    return replace(estimates, directions=directions, refit=refit, covariance_shifts=shifts)


def own_estimates(design: Design, model: str, wanted: Flags, robust: bool) -> Estimates:
    design, visit = over_visits(design, model, wanted), visit_models(design.cohort.rows).get(model)
    cohort, rows, outcomes = design.cohort, design.cohort.rows, design.outcomes_in(model)
    kept = design.usable(wanted)
    shown = (
        design.effects_in(model)
        if model == OVERALL or visit is not None
        else np.ones(len(wanted), dtype=bool)
    )
    # Risk differences beside a ratio come from a linear model, whose own variance does not hold.
    robust |= outcomes.family != rows.family and not rows.model.one_stage
    placed = np.eye(len(kept))[np.ix_(kept, np.flatnonzero(shown))]

    def refit(shift: Floats) -> Fit:
        if shift.any() and outcomes.family == "linear":
            moved = replace(outcomes, values=outcomes.values + event_sign(rows) * shift)
            return Fit(*design.least_squares(kept).fit(design.columns, moved, robust, placed))
        columns = take_columns(design.columns, kept)
        if shift.any():
            values, covariance, influence = shifted_fit(
                columns, outcomes, cohort.arm, event_sign(rows) * shift, robust
            )
            # These have the likelihood's own variance, which knows nothing of weights.
            if design.added is not None and not rows.cluster:
                covariance = covariance + (influence.T * design.added) @ influence
        else:
            values, covariance = own_effects(columns, outcomes, robust, rows.model.penalised)
            influence = np.zeros_like(columns)
        return Fit(values @ placed, placed.T @ covariance @ placed, influence @ placed)

    # Each arm's total, by level or by slope, and whatever else strata make the effects rest on.
    by_arm = design.columns[:, : len(wanted)][:, kept[: len(wanted)]]
    moderating = [rows.terms.index(term) + len(wanted) for term in rows.moderating_terms]
    overall = design.columns[:, moderating][:, wanted[1 : 1 + len(moderating)]]
    directions = np.column_stack([np.ones(len(cohort)), by_arm, overall, outcomes.centred(by_arm)])
    # The shift of a level is in its score, which runs from -1 to 1.
    part = 1.0 if outcomes.family == "proportional-odds" else pseudo_part(rows)
    part = part if visit is None else part_at(cohort, visit)
    shifts = outcomes.family in ("logistic", "poisson") and not rows.cluster
    return Estimates(directions, refit, part, covariance_shifts=shifts, visit=visit)


def _products(design: Design, model: str) -> Estimates:
    """Nobody is said to move them, so any policy but `open` would release only zeros."""
    design = over_visits(design, model, design.effects_in(model))
    rows, outcomes = design.cohort.rows, design.outcomes_in(model)
    kept = np.append(design.effects_in(model), np.ones(len(rows.terms), dtype=bool))
    columns = design.columns * kept
    spreads = columns.std(axis=0)
    directions = np.diag(1 / np.where(spreads > 0, spreads, np.inf))
    ridge = np.full(len(kept), _ROUGH_RIDGE)
    values = penalised_mode(columns, outcomes, np.zeros(len(kept)), directions, ridge)[0].summary()
    fit = Fit(
        values, np.zeros((len(values),) * 2), np.broadcast_to(0.0, (len(columns), len(values)))
    )
    return Estimates(np.ones((len(columns), 1)), lambda _: fit)
