"""One-stage meta-analysis: one model, mixed or stratified by trial, for all trials' rows."""

from typing import Any

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta import result as shared
from trialweave.analyses.meta.iteration import Iteration
from trialweave.analyses.meta.readings import Reading
from trialweave.analyses.meta.result import OVERALL, TREATMENT, Across, joint_tests, predict
from trialweave.analyses.meta.seating import seat
from trialweave.analyses.meta.sources import published_beside, source_warnings, unestimated
from trialweave.analyses.results import Estimate, TrialResult, grouped
from trialweave.analyses.steps import Failure, Steps
from trialweave_protocol.layout import DIFFERENCES, MODERATED, has_differences
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import OneStage

__all__ = ["Result", "analyse", "predict"]


class Result(shared.Result):
    """The fields below are of the model with interactions, where there is one."""

    across: dict[str, Across] = {}  # by term
    average_trial: Estimate | None = None  # the effect at the centres, in a trial of average mix
    coefficients: dict[str, Estimate] = {}  # that do not involve treatment
    variances: dict[str, float] = {}  # of the random effects, and the residual's
    deviations: dict[str, dict[str, float]] = {}  # each trial's predicted random effects


def analyse(options: OneStage, plan: Plan, federation: Federation) -> Steps[Result]:
    rows = options.rows(plan)
    seating, studies = seat(options, rows, federation), published_beside(options, federation)
    iteration = Iteration(options, rows, seating, studies)
    yield from iteration.run()

    answers = iteration.answers
    clusters = sum(answer.clusters or 0 for answer in answers.values())
    readings = {name: Reading.of(*model, clusters) for name, model in iteration.models.items()}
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
    predicting = readings.get(DIFFERENCES) if has_differences(rows) else full
    warnings = unestimated(rows, estimates)
    warnings += source_warnings(options, answers, options.effects == "random")
    warnings += iteration.warnings + _warnings(iteration, full)
    if (average := fields.get("average_trial")) and estimates[TREATMENT].se > 1.5 * average.se:
        warnings.append(
            "`treatment` is for a trial whose own means are at the centres, far from these trials'."
            " `average_trial` has the effect at the centres in a trial like them"
        )
    return Result(
        method=options.method,
        measure=rows.measure,
        horizon=options.horizon,
        n=sum(each.participants.n for each in answers.values())
        + sum(s.n for s in studies.values()),
        warnings=warnings,
        estimates=estimates,
        trials={
            name: TrialResult.of(answer.participants, estimates=own.get(name, {}))
            for name, answer in answers.items()
        }
        | {name: TrialResult(n=s.n, estimates=own.get(name, {})) for name, s in studies.items()},
        published=list(studies),
        effect_models=predicting and predicting.effect_models(seating.pooled),
        **seating.sites(),
        **fields,
    )


def _warnings(iteration: Iteration, full: Reading | None) -> list[str]:
    rows, notes = iteration.rows, []
    for name, answer in iteration.answers.items():
        if answer.participants.treated in (0, answer.participants.n):
            notes.append((name, "One arm only, which says nothing of the effect by itself, at"))
        if rows.moderators and MODERATED not in answer.models:
            notes.append((name, "In the overall estimate only, with interactions withheld"))
    if full is None:
        return grouped(notes)
    stack = full.stack
    lacking = "In the overall estimate only, as the table lacks the moderators' means"
    notes += [(name, lacking) for name in stack.studies if name not in stack.blocks]
    unshown = "No trial shows within itself how the effect varies with"
    uncompared = (
        "Interactions are within trials as usual, but the trials are too few or too alike to "
        "estimate one across them as well, for"
    )
    for name in rows.moderators:
        terms = rows.terms_of([name])
        unknown = [term for term in terms if shared.key_of(term) not in full.estimates]
        if unknown != terms:
            notes += [(term, unshown) for term in unknown]
            if stack.within and not stack.across and len(stack.trial_means) > 1:
                notes.append((name, uncompared))
    return grouped(notes)
