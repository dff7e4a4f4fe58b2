"""One-stage meta-analysis: one model, mixed or stratified by trial, for all trials' rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta import result as shared
from trialweave.analyses.meta.fit_summary import FitSummary
from trialweave.analyses.meta.result import Across, joint_tests, predict
from trialweave.analyses.meta.sources import Sources
from trialweave.analyses.meta.totals import with_studies
from trialweave.analyses.meta.visits import over_time
from trialweave.analyses.results import Estimate, grouped
from trialweave.analyses.steps import Failure, Steps
from trialweave.analyses.survival.asking import with_curves
from trialweave_numerics.derivations.products import models
from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.solution import Solution
from trialweave_numerics.meta.stacking import Stack
from trialweave_numerics.mixed_models import Block, fit_mixed
from trialweave_protocol.layout import (
    DIFFERENCES,
    MODERATED,
    OVERALL,
    TREATMENT,
    has_differences,
    key_of,
    visit_models,
    width_of,
)
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import OneStage
from trialweave_protocol.plan.published import Study

__all__ = ["Result", "analyse", "predict"]


class Result(shared.Result):
    """The fields below are of the model with interactions, where there is one."""

    across: dict[str, Across] = {}  # by term
    average_trial: Estimate | None = None  # the effect at the centres, in a trial of average mix
    coefficients: dict[str, Estimate] = {}  # that do not involve treatment
    variances: dict[str, float] = {}  # of the random effects, and the residual's
    deviations: dict[str, dict[str, float]] = {}  # each trial's predicted random effects


@with_curves
def analyse(options: OneStage, plan: Plan, federation: Federation) -> Steps[Result]:
    rows, sources = options.rows(plan), Sources(options, federation)
    solved = yield from sources.gather()
    readings = {
        # Published ratios say nothing of risk differences, nor any study of other visits.
        name: _reading(
            options,
            model,
            solved.get(name),
            sources.studies if name in (OVERALL, MODERATED) else {},
        )
        for name, model in models(federation).items()
    }
    plain = readings[OVERALL]
    full = readings.get(MODERATED) if rows.moderators else plain
    if TREATMENT not in plain.estimates:
        raise Failure("No trial has both arms. Check the plan's treatment codes and cohort.")
    estimates = {OVERALL: plain.estimates[TREATMENT].model_copy(update={"at": None})}
    own = {name: {OVERALL: each[TREATMENT]} for name, each in plain.trials.items() if each}
    fields: dict[str, Any] = {}
    if full:
        estimates |= full.estimates
        own = {
            name: own.get(name, {}) | full.trials.get(name, {})
            for name in plain.trials | full.trials
        }
        terms = {name: rows.terms_of([name]) for name in rows.moderators}
        fields = full.details() | {"tests": joint_tests(terms, estimates, full.covariance)}
    at_visits = {
        key: each.estimates[TREATMENT].model_copy(update={"at": None})
        for key, each in readings.items()
        if key in visit_models(rows) and TREATMENT in each.estimates
    }
    visits, notes = over_time(rows, estimates[OVERALL], at_visits)
    estimates |= visits
    predicting = readings.get(DIFFERENCES) if has_differences(rows) else full
    warnings = sources.notes(estimates) + _warnings(sources, full) + notes
    if (average := fields.get("average_trial")) and estimates[TREATMENT].se > 1.5 * average.se:
        warnings.append(
            "`treatment` is for a trial whose own means are at the centres, far from these trials'."
            " `average_trial` has the effect at the centres in a trial like them"
        )
    return Result(
        warnings=warnings,
        estimates=estimates,
        effect_models=predicting and predicting.effect_models(),
        **sources.fields(own),
        **fields,
    )


def _reading(
    options: OneStage, model: Model, solution: Solution | None, studies: Mapping[str, Study]
) -> FitSummary:
    published = {n: block for n, s in studies.items() if (block := _of_study(model.stack, s))}
    blocks = model.blocks | published
    if model.exact and model.linear:
        fit = fit_mixed(list(blocks.values())) if published else model.start
        excess = solution.excess if solution else np.zeros_like(fit.covariance)
        covariance = fit.covariance + fit.covariance @ excess @ fit.covariance
        # A slope that tiny trials fit exactly leaves a sandwich no residual to go on.
        own = np.diag(fit.covariance)
        covariance += np.diag(own * (np.diag(covariance) < 1e-9 * own))
    else:
        assert solution
        if published and model.stack.random_effects and model.blocks:
            # The sites know nothing of the table, so only the rows show what it does to τ².
            change = fit_mixed(list(blocks.values())).between
            change = change - fit_mixed(list(model.blocks.values())).between
            between = (solution.fit.between + change).clip(0)
            solution = solution.at_between(model, between, model.informing)
        fit, covariance = solution.fit, solution.covariance
        if published:
            fit, covariance = with_studies(fit, covariance, list(published.values()))
    means = model.evidence.trial_means | {name: dict(s.means) for name, s in studies.items()}
    return FitSummary(model, fit, covariance, blocks, means, options.interval == "wald")


def _of_study(stack: Stack, study: Study) -> Block | None:
    """Its overall effect is that at its own means, so with moderators it needs these."""
    columns = {key_of(term): place for place, term in enumerate(stack.terms, 2)}
    if study.means.keys() >= set(stack.terms):
        columns[OVERALL] = 1
    used = [position for position, key in enumerate(study.estimates) if key in columns]
    if not used:
        return None
    keys, values = zip(*(list(study.estimates.items())[each] for each in used), strict=True)
    return Block.of_estimates(
        np.array(values),
        np.array(study.covariance)[np.ix_(used, used)],
        np.eye(1 + width_of(stack.rows))[[columns[key] for key in keys]],
        *stack.maps(study.means)[:2],
    )


def _warnings(sources: Sources, full: FitSummary | None) -> list[str]:
    if full is None:
        return []
    evidence = sources.evidence
    stack = full.stack
    lacking = "In the overall estimate only, as the table lacks the moderators' means"
    notes = [(name, lacking) for name in sources.studies if name not in full.blocks]
    uncompared = (
        "Interactions are within trials as usual, but the trials are too few or too alike to "
        "estimate one across them as well, for"
    )
    if stack.within and not stack.form.across and len(evidence.trials) > 1:
        for name in stack.rows.moderators:
            if any(key_of(term) in full.estimates for term in stack.rows.terms_of([name])):
                notes.append((name, uncompared))
    return grouped(notes)
