"""Transport: what the treatment would do in a target population that has covariates alone.

In the first round the target gives its means, and each trial its outcome models. In the second,
the target averages those models while each trial weights its own rows to the target's means.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import alterations, difference_measure, grouped, nobody_left
from trialweave.analyses.steps import Answers, Failure, Steps, ask, together
from trialweave.analyses.transport.estimators import estimators
from trialweave.analyses.transport.populations import baseline, merge, moments
from trialweave.analyses.transport.result import Baseline, Result, TransportedTrial
from trialweave_protocol.operations.summarise import Evaluate, Evaluation, Summarise, Summary
from trialweave_protocol.operations.weigh import FitArms, Weigh
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.transport import Transport
from trialweave_protocol.wire import Floats

__all__ = ["Result", "analyse"]

# Below this share of the trials' people, the estimate rests on a corner of the data.
_LEAST_EFFECTIVE_SHARE = 0.02


def analyse(options: Transport, plan: Plan, federation: Federation) -> Steps[Result]:
    rows, target_rows = options.rows(plan), options.target_rows(plan)
    trials, left_out = federation.taking_part(rows, options.trial_sites)
    parts, absent = federation.taking_part(target_rows, options.target_sites)
    _require_target(absent)

    target, summaries, models = yield from together(
        ask(dict.fromkeys(parts, Summarise(rows=target_rows))),
        ask(dict.fromkeys(trials, Summarise(rows=rows))),
        ask(dict.fromkeys(trials, FitArms(rows=rows, folds=options.folds))),
    )
    _require_target(target.reasons)
    left_out |= models.reasons
    if not models.given:
        raise nobody_left(left_out)

    target_means, _ = moments(target.given.values())
    weigh = Weigh(rows=rows, folds=options.folds, target_means=target_means)
    evaluate = Evaluate(rows=target_rows, models=tuple(models.signed.values()))
    weighings, evaluations = yield from together(
        ask(dict.fromkeys(models.given, weigh)), ask(dict.fromkeys(parts, evaluate))
    )
    _require_target(evaluations.reasons)
    names = list(models.given)
    for evaluation in evaluations.given.values():
        left_out |= {
            names[each]: "its model singles out a person in the target"
            for each in evaluation.withheld
        }
    left_out |= weighings.reasons
    used = {name: each for name, each in weighings.given.items() if name not in left_out}

    effective_size = sum(each.effective_size for each in used.values())
    offered = sum(summaries.given[name].participants.n for name in names)
    if effective_size < _LEAST_EFFECTIVE_SHARE * offered:
        table = baseline(rows, summaries.given.values(), target.given.values())
        raise _poor_overlap(table, effective_size, offered, left_out)

    n_target = sum(each.n for each in evaluations.given.values())
    imputed, covariance = _in_target(
        target.given.values(), evaluations.given.values(), [names.index(name) for name in used]
    )
    by_trial = estimators(list(used.values()), imputed, covariance / n_target)
    # One set of weights, so that the estimators differ only in how they adjust.
    weights = by_trial["doubly_robust"].precision_weights()
    return Result(
        method=options.method,
        measure=difference_measure(rows),
        n=sum(each.participants.n for each in used.values()),
        sites_used=federation.sites_of(used),
        sites_left_out=dict(sorted(left_out.items())),
        warnings=_warnings(used, models, target),
        estimates={key: estimator.combined(weights) for key, estimator in by_trial.items()},
        trials={
            name: TransportedTrial.of(
                weighing.participants,
                estimates={key: each.in_trial(position) for key, each in by_trial.items()},
                effective_size=weighing.effective_size,
                weight=weights[position],
            )
            for position, (name, weighing) in enumerate(used.items())
        },
        target=options.target,
        n_target=n_target,
        effective_size=effective_size,
        baseline=baseline(rows, [summaries.given[name] for name in used], target.given.values()),
    )


def _require_target(reasons: Mapping[str, str]) -> None:
    for name, reason in reasons.items():
        raise Failure(f"The target {name} cannot answer: {reason}.")


def _in_target(
    summaries: Collection[Summary], evaluations: Collection[Evaluation], models: list[int]
) -> tuple[Floats, Floats]:
    """The chosen models' arm means, and the covariance of the terms and those models' effects."""
    sizes = [each.n for each in evaluations]
    arms = np.average([[each.treated, each.control] for each in evaluations], axis=0, weights=sizes)
    means = [
        np.append(summary.means, each.treated - each.control)
        for summary, each in zip(summaries, evaluations, strict=True)
    ]
    _, covariance = merge(sizes, means, [each.covariance for each in evaluations])
    terms = len(covariance) - arms.shape[1]
    kept = [*range(terms), *(terms + model for model in models)]
    return arms.T[models], covariance[np.ix_(kept, kept)]


def _poor_overlap(
    table: Mapping[str, Baseline], effective_size: int, offered: int, left_out: Mapping[str, str]
) -> Failure:
    furthest = sorted(table.items(), key=lambda item: -abs(item[1].standardised_difference))
    gaps = ", ".join(
        f"{term} ({row.trials:.4g} in the trials, {row.target:.4g} in the target)"
        for term, row in furthest[:4]
    )
    return Failure(
        f"The trials overlap the target too little: weighted to it, their {offered:,} people count "
        f"as {effective_size:,}. They differ most in {gaps}. Restrict the target to people like "
        "the trials', or leave out covariates that do not modify the effect.",
        left_out,
    )


def _warnings(used: Mapping[str, Any], models: Answers[Any], target: Answers[Summary]) -> list[str]:
    notes = [
        (name, f"The outcome models lack {term}, which the weights still balance, at")
        for name in used
        for term in models.given[name].withheld
    ]
    people = {name: each.participants for name, each in {**used, **target.given}.items()}
    return grouped(notes) + alterations(people)
