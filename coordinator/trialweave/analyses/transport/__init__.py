"""Transport: what the treatment would do in a target population that has covariates alone.

In the first round every site gives its means, and each trial its outcome models. In the second,
the target averages those models and some public features. In the third, each trial weights its own
rows to the target. Weights that match the means alone let the last two rounds run as one.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.seating import POOL, require_horizon
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave.analyses.transport import diagnostics
from trialweave.analyses.transport.carrying import (
    Carried,
    Setting,
    carry,
    has_ratio,
)
from trialweave.analyses.transport.estimators import agreement
from trialweave.analyses.transport.membership import by_term, fit_membership
from trialweave.analyses.transport.overlap import overlap_of, participation_score, poor_overlap
from trialweave.analyses.transport.pooling import small_trials
from trialweave.analyses.transport.populations import Comparison, Population
from trialweave.analyses.transport.result import (
    Agreement,
    Overlap,
    Result,
    Subgroup,
    TransportedTrial,
)
from trialweave.analyses.transport.target import cannot_answer, in_words
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.summarise import Summarise
from trialweave_protocol.operations.weigh import FitArms, Level
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.transport import Transport, subgroup_levels

__all__ = ["Result", "analyse"]

_MOST_OUTSIDE = 0.5  # the share of the target that may lie beyond the trials' people
_FEW = Code.TOO_SMALL.meaning


def analyse(options: Transport, plan: Plan, federation: Federation) -> Steps[Result]:
    setting, left_out, offered, notes = yield from _first_round(options, plan, federation)
    if options.weights == "logistic":
        fit = yield from fit_membership(
            setting.comparison, list(setting.trials), setting.target_rows, list(setting.parts)
        )
        left_out |= fit.left_out
        staying = {name: each for name, each in setting.trials.items() if name not in left_out}
        setting = replace(setting, trials=staying, membership=fit.coefficients)

    rows = setting.comparison.rows
    levels = subgroup_levels(rows)
    overlap, whole, *parts = yield from together(
        _overlap(setting), _attempt(setting), *(_attempt(setting, each) for each in levels.values())
    )
    if isinstance(whole, Failure):
        raise Failure(str(whole), left_out | whole.left_out)
    left_out |= whole.left_out
    if overlap and overlap.outside > _MOST_OUTSIDE:
        symptom = f"{overlap.outside:.0%} of it lie beyond their people"
        raise poor_overlap(setting.comparison, symptom, left_out)

    pooled = whole.small.summaries if whole.small else {}
    used = {name: setting.trials[name] for name in whole.weighings} | dict(pooled)
    comparison = replace(setting.comparison, trials=Population.of(used.values()))
    table = diagnostics.baseline(comparison, whole)
    agreed = whole.estimators["doubly_robust"].agreement()
    subgroups = _subgroups(dict(zip(levels, parts, strict=True)), whole, notes)
    return Result(
        method=options.method,
        measure=options.measure_of(rows),
        n=whole.n,
        sites_used=federation.sites_of(used),
        sites_pooled=federation.sites_of(pooled),
        sites_left_out={name: why for name, why in sorted(left_out.items()) if name not in used},
        warnings=diagnostics.warnings(setting, whole, table, overlap, agreed, offered) + notes,
        estimates=whole.estimates,
        trials=_trials(setting, whole),
        target=in_words(options),
        n_target=whole.target.n,
        effective_size=whole.effective_size,
        baseline=table,
        horizon=options.horizon,
        overlap=overlap,
        agreement=agreed,
        sensitivity=diagnostics.sensitivity(comparison, whole),
        subgroups=subgroups,
        subgroup_agreement=_subgroup_agreement(subgroups, levels),
        membership=by_term(setting.membership, setting.comparison) if setting.membership else None,
    )


def _first_round(
    options: Transport, plan: Plan, federation: Federation
) -> Steps[tuple[Setting, dict[str, str], int, list[str]]]:
    """The setting, the trials left out, the number of people on offer, and any warnings."""
    rows, target_rows = options.rows(plan), options.target_rows(plan)
    trials, left_out = federation.taking_part(rows, options.trial_sites)
    require_horizon(rows, trials, federation)
    parts, absent = federation.taking_part(target_rows, options.target_sites)
    fit = FitArms(
        rows=rows,
        folds=options.folds,
        learners=options.candidates,
        restricted_mean=options.restricted_mean,
    )
    # A table has no people to average a model over, and pooled logistic weights use none.
    relaying = not options.table and (options.weights != "logistic" or len(trials) == 1)
    described, summaries, models = yield from together(
        ask(dict.fromkeys(parts, Summarise(rows=target_rows))),
        ask(dict.fromkeys(trials, Summarise(rows=rows))),
        ask(dict.fromkeys(trials if relaying else (), fit)),
    )
    silent = {
        name: reason
        for name, reason in (absent | described.reasons).items()
        if reason != Code.NOBODY.meaning
    }
    if options.table:
        means, deviations = np.transpose(options.table.moments(rows.covariates))
        target = Population(options.table.n, means, deviations)
    # Without a named site, unless it has next to nobody, the target would be another population.
    elif described.given and not (options.people.sites and {*silent.values()} - {_FEW}):
        target = Population.of(described.given.values())
    else:
        raise cannot_answer(silent or absent)
    notes = [f"The target lacks the people of {name}: {why}." for name, why in silent.items()]

    left_out |= summaries.reasons | models.reasons
    staying = {name: each for name, each in summaries.given.items() if name not in left_out}
    if not staying:
        raise nobody_left(left_out)
    few = [name for name in summaries.given if models.refused.get(name) == Code.TOO_SMALL]
    able = {name: summaries.given[name] for name in (*staying, *few)}
    small = small_trials(federation, rows, able, few) if options.pools else None
    setting = Setting(
        options,
        Comparison(rows, Population.of(staying.values()), target),
        staying,
        models,
        target_rows,
        described.given,
        guarded=any(federation.standings[name].policy != "open" for name in described.given),
        small=small,
    )
    return setting, left_out, Population.of(summaries.given.values()).n, notes


def _attempt(setting: Setting, within: Level | None = None) -> Steps[Carried | Failure]:
    try:
        return (yield from carry(setting, within))
    except Failure as failure:
        return failure


def _overlap(setting: Setting) -> Steps[Overlap | None]:
    if not setting.parts:
        return None
    score = participation_score(setting.comparison, setting.comparison.rows)
    trials, target = yield from together(
        ask(dict.fromkeys(setting.trials, score)),
        ask(dict.fromkeys(setting.parts, score.model_copy(update={"rows": setting.target_rows}))),
    )
    return overlap_of(trials.given.values(), target.given.values())


def _trials(setting: Setting, carried: Carried) -> dict[str, TransportedTrial]:
    trials, ratio = {}, has_ratio(setting.comparison.rows)
    for position, (name, weighing) in enumerate(carried.weighings.items()):
        shares = setting.models.given[name].shares if name in setting.models.given else ()
        anchors = carried.small and name == carried.small.pool.anchor
        trials[POOL if anchors else name] = TransportedTrial.of(
            weighing.participants,
            estimates={key: e.in_trial(position, ratio) for key, e in carried.estimators.items()},
            effective_size=weighing.effective_size,
            weight=carried.weights[position],
            effective_treated=weighing.effective_arms[0],
            effective_control=weighing.effective_arms[1],
            reaches_target=weighing.reaches,
            learners=dict(zip(setting.options.candidates, shares, strict=False)) or None,
        )
    return trials


def _subgroups(
    attempts: Mapping[str, Carried | Failure], whole: Carried, notes: list[str]
) -> dict[str, Subgroup]:
    subgroups = {}
    for name, carried in attempts.items():
        if isinstance(carried, Failure):
            notes.append(f"The subgroup {name} has no estimate. {carried}")
            continue
        if carried.target.shuffled:
            notes.append(
                f"To hide a small count, the target's subgroup {name} was taken to be like the "
                f"whole target in {', '.join(carried.target.shuffled)}."
            )
        if lost := [trial for trial in whole.weighings if trial not in carried.weighings]:
            notes.append(f"The subgroup {name} is without the people of: {', '.join(lost)}")
        subgroups[name] = Subgroup(
            n=carried.n,
            n_target=carried.target.n,
            effective_size=carried.effective_size,
            estimates=carried.estimates,
            sites_left_out=carried.left_out,
        )
    return subgroups


def _subgroup_agreement(
    subgroups: Mapping[str, Subgroup], levels: Mapping[str, Level]
) -> dict[str, Agreement]:
    """One covariate's subgroups share no people, so their estimates are independent."""
    tests = {}
    for covariate in dict.fromkeys(level.covariate for level in levels.values()):
        effects = [
            subgroup.estimates["doubly_robust"]
            for name, subgroup in subgroups.items()
            if levels[name].covariate == covariate
        ]
        if len(effects) > 1:
            estimates, errors = np.transpose([[each.estimate, each.se] for each in effects])
            tests[covariate] = agreement(estimates, np.diag(errors**2), "subgroups")
    return tests
