"""A trial's part in a network: its contrasts among the arms that it has, and its scores.

Why this is safe. The contrasts leave as any regression's do, and only for arms that the gate has
found large enough. The scores leave only inside a total, and however another member has placed the
pooled effects, a row's residual counts for no more than the request's limit. Nothing limits the
residuals of a trial that counts by its likelihood, since that would bias a skewed outcome's mean.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from trialweave_numerics.derivations.arms import TrialScore, score_of
from trialweave_numerics.likelihoods import Outcomes
from trialweave_numerics.local_fits import own_effects, usable_columns
from trialweave_numerics.meta.stacking import SLOPE_SPREAD, Maps
from trialweave_numerics.meta.sums import about_own_slopes, likelihood_sums
from trialweave_numerics.network_interactions import TrialParts
from trialweave_numerics.network_rows import LEAST_VARIANCE, per_person
from trialweave_numerics.networks import Contrasts, at_least, is_covariance
from trialweave_numerics.shifted_fits import shifted_fit
from trialweave_protocol.layout import (
    MODERATED,
    OVERALL,
    cells,
    comparable_terms,
    effects_width,
    number_terms,
    width_of,
)
from trialweave_protocol.operations.arms import ArmScores, CompareArms, Group, has_rough_sandwich
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.design import Design
from trialweave_site.cohort.mixed_model import mixed_model
from trialweave_site.operations.regress import completed_estimates, own_estimates
from trialweave_site.unreleased import Counts, Deciding, Estimates, Fit, Means, Total

_EVENTS_FOR_A_SANDWICH = 10, 30  # in each arm, for it to count at all and in full


def compare_arms(request: CompareArms, cohort: Cohort) -> Deciding:
    rows, shown = cohort.rows, list(cohort.shown)
    among, own = np.isin(cohort.arm, shown), cohort.remember(_shown)
    design, numbers = own.remember(Design.of), number_terms(rows)
    # Only `open` leaves room for more figures than there are people.
    exact = cohort.room > len(cohort) + 3 * (width_of(rows) + 2) ** 2
    counts = np.zeros((len(cells(rows)), rows.arms))
    counts[:, shown] = design.counts().reshape(-1, len(shown))
    names = [f"{cell} arm {arm}" for cell in cells(rows) for arm in range(rows.arms)]
    values = rows.expand(cohort.covariates, numbers_only=True)
    answer: dict[str, Any] = {
        "counts": Counts(names, counts.ravel()),
        "numbers": Means(numbers, values, among),
    }
    if len(shown) - 5 > cohort.room:
        return answer
    blurred = np.reshape((yield answer["counts"]), (-1, rows.arms))[:, shown]
    comparable = comparable_terms(own.rows, blurred, exact)
    answer["effects"] = {
        name: _widened(
            completed_estimates(_estimates, own, name, comparable, request.robust), among
        )
        for name in request.models(own.rows, cohort.room)
    }
    return answer


def _shown(cohort: Cohort) -> Cohort:
    """The arms that are shown, as if there were no others."""
    treatment, shown = cohort.rows.treatment, cohort.shown
    assert treatment
    arms = {name: codes for a, (name, codes) in enumerate(treatment.named.items()) if a in shown}
    rows = cohort.rows.model_copy(update={"treatment": treatment.model_copy(update={"arms": arms})})
    everyone = cohort.randomised()
    own = everyone.take(np.isin(everyone.arm, shown))
    return replace(own, rows=rows, arm=np.searchsorted(shown, own.arm)).split()


def _estimates(design: Design, model: str, wanted: Flags, robust: bool) -> Estimates:
    estimates = own_estimates(design, model, wanted, robust)
    shown = wanted | (model != OVERALL)

    def refit(shift: Floats) -> Fit:
        fit = estimates.refit(shift)
        if shift.any():
            return fit
        if not fit.covariance.any():
            return Fit(*_despite_separation(design, wanted, shown, robust), fit.influence)
        if robust and model == MODERATED and (trust := _trust_in_sandwich(design)) < 1:
            plain = own_estimates(design, model, wanted, False).refit(shift).covariance
            return fit._replace(covariance=trust * fit.covariance + (1 - trust) * plain)
        return fit

    return replace(estimates, refit=refit)


def _trust_in_sandwich(design: Design) -> float:
    """A slope's sandwich rests on the spread of an arm's events, which among a few can be next to
    none. The model's variance takes over by degrees, so that no one event tips it."""
    cohort, family = design.cohort, design.outcomes.family
    if family == "linear" or cohort.rows.cluster or design.added is not None:
        return 1.0
    events = np.bincount(cohort.arm, cohort.event, len(cohort.sizes))
    if family == "proportional-odds":
        places = [cohort.outcome[cohort.arm == arm].astype(np.intp) for arm in range(len(events))]
        events = np.array([len(own) - np.bincount(own, minlength=1).max() for own in places])
    elif family == "logistic":
        events = np.minimum(events, cohort.sizes - events)
    return float(np.interp(events.min(), _EVENTS_FOR_A_SANDWICH, [0, 1]))


def _despite_separation(
    design: Design, wanted: Flags, shown: Flags, robust: bool
) -> tuple[Floats, Floats]:
    """One arm with no events must not cost the network the trial's other arms.

    Without covariates, Firth's penalty on an odds ratio adds the usual half to every cell.
    """
    outcomes = design.outcomes
    kept = usable_columns(design.columns, outcomes, wanted)
    placed, columns = (
        np.eye(len(kept))[np.ix_(kept, np.flatnonzero(shown))],
        design.columns[:, kept],
    )
    if outcomes.family not in ("linear", "logistic", "cox") and outcomes.informative:
        # An arm with no events has no residuals, and a sandwich would take it as known exactly.
        still, robust = np.zeros(len(columns)), robust and outcomes.cluster is not None
        values, covariance, _ = shifted_fit(columns, outcomes, design.cohort.arm, still, robust)
    else:
        values, covariance = own_effects(columns, outcomes, robust, outcomes.family != "linear")
    return values @ placed, placed.T @ covariance @ placed


def _widened(estimates: Estimates, among: Flags) -> Estimates:
    """To the whole cohort, in which the others move nothing."""

    def placed(rows: Floats) -> Floats:
        whole = np.zeros((len(among), rows.shape[1]))
        whole[among] = rows
        return whole

    def refit(shift: Floats) -> Fit:
        fit = estimates.refit(shift[among])
        return fit._replace(influence=placed(fit.influence))

    return replace(estimates, directions=placed(estimates.directions), refit=refit)


def arm_scores(request: ArmScores, cohort: Cohort) -> Total:
    blocks = [np.zeros(len(each)) for each in request.blocks()]
    for group in request.groups:
        if cohort.trial in group.trials:
            blocks[1] += _likelihood(request, group, cohort)
    scored = cohort.trial in (*request.with_rows, *request.moderated)
    if scored and cohort.shown and np.isin(cohort.shown, cohort.arm).all():
        assert request.rows.treatment
        own, arms = cohort.remember(_shown), list(request.rows.treatment.named)
        people, shown = own.sizes.astype(float), tuple(arms[a] for a in cohort.shown)
        design, rows = own.remember(Design.of), own.rows
        comparable = comparable_terms(rows, design.counts(), exact=True)

        def fitted(model: str, robust: bool = request.robust) -> Fit:
            estimates = completed_estimates(_estimates, own, model, comparable, robust)
            return estimates.refit(np.zeros(len(own)))

        if cohort.trial in request.with_rows:
            fit = fitted(OVERALL)
            if is_covariance(fit.covariance, len(shown) - 1):
                trial = Contrasts(shown, fit.values, fit.covariance)
                found = score_of(request.overall, arms, trial, people)
                variance = per_person(trial, people) / request.overall.unit**2
                spread = people.sum() * np.log(variance + LEAST_VARIANCE), found.squares
                blocks[0] = np.append(found.score[list(request.arms)], spread)[: len(blocks[0])]
        if cohort.trial in request.moderated:
            means = [design.means.get(term, np.nan) for term in rows.moderating_terms]
            steps = np.nan_to_num(request.origin - np.array(means))
            parts = plain = TrialParts.of(rows, shown, *fitted(MODERATED)[:2], steps).parts
            if request.robust and has_rough_sandwich(rows):
                plain = TrialParts.of(rows, shown, *fitted(MODERATED, False)[:2], steps).parts
            for part, trial in parts.items():
                # The inverse of a sandwich that is small by chance moves far with one outcome.
                least = plain.get(part, trial).covariance
                held = replace(trial, covariance=at_least(trial.covariance, least))
                found = score_of(request.points[part], arms, held, people)
                blocks[2 + part] = _block(request, found)
    ends, count = np.cumsum([len(each) for each in blocks]).tolist(), len(request.arms)
    scores = [start + arm for start in ends[-1 - len(request.points) : -1] for arm in range(count)]
    variances = [(score, place) for place, score in enumerate(scores, ends[-1])]
    return Total(np.concatenate([*blocks, np.zeros(len(scores))]), variances)


def _block(request: ArmScores, found: TrialScore) -> Floats:
    arms = list(request.arms)
    pairs = -found.information[np.ix_(arms, arms)][np.triu_indices(len(arms), 1)]
    # Only τ² needs the squares, and without it a trial that differs has a large one.
    return np.hstack([found.score[arms], pairs, found.squares * request.random])


def _likelihood(request: ArmScores, group: Group, cohort: Cohort) -> Floats | float:
    """The trial's part in the groups' model."""
    rows, point, spreads = cohort.rows, request.together, np.array(request.spreads)
    assert point
    everyone = cohort.randomised() if rows.visits else cohort
    if not (among := np.isin(everyone.arm, group.arms)).all():
        everyone = everyone.take(among)
        cohort = everyone.split() if rows.visits else everyone
    if not len(cohort):
        return 0.0
    centred = Design.of(everyone).columns[:, effects_width(rows) :][:, : len(spreads)]
    columns = np.column_stack([np.eye(rows.arms)[everyone.arm][:, group.arms], centred])
    outcomes = Outcomes(
        rows.family,
        cohort.outcome,
        cohort.event,
        efron=rows.model.efron,
        stratum=cohort.stratum if rows.strata else None,
        conditional=len(cohort) > 1,
        exposure=cohort.exposure,
    )
    if rows.visits:
        model = mixed_model(everyone, outcomes)
        columns, outcomes = model.regression(columns, 0, model.chosen)
    every = np.eye(len(point.coefficients))
    slopes = every[request.effects :]
    fixed = np.vstack([0 * every[0], every[request.columns(group)], slopes])
    # As in a two-stage analysis, a ratio's slopes may stray a little from the common ones.
    own = SLOPE_SPREAD * fixed @ slopes.T / spreads
    own = own[:, : len(spreads) * (rows.family != "linear")]
    maps = Maps(fixed, fixed[:, :0], own, np.ones(own.shape[1]))
    if point.own_slopes:
        return about_own_slopes(columns, outcomes, maps, point, slopes.T / spreads).figures(point)
    return likelihood_sums(columns, outcomes, maps, point).figures(point)
