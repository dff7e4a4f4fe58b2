"""Transport: what the treatment would do in a target population that has covariates alone.

The trials are carried together. Masked totals fit one set of weights and one outcome model for each
arm; the target averages the models; and a last total weights the trials' residuals.
"""

from collections.abc import Mapping

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.follow_up import require_follow_up
from trialweave.analyses.results import nobody_left, scale_fields
from trialweave.analyses.steps import Failure, Steps, together
from trialweave.analyses.survival.asking import with_curves
from trialweave.analyses.transport import diagnostics
from trialweave.analyses.transport.estimators import agreement, estimates, own_estimates
from trialweave.analyses.transport.overlap import overlap_of, require_overlap
from trialweave.analyses.transport.result import (
    Agreement,
    ArmsEstimate,
    Overlap,
    Result,
    Subgroup,
    TransportedTrial,
)
from trialweave.analyses.transport.target import cannot_answer, in_words
from trialweave.analyses.transport.transported_effects import Carried, carry
from trialweave_numerics.transport.averages import membership
from trialweave_numerics.transport.heterogeneity import own_figures, reaches, spread_of
from trialweave_numerics.transport.setting import Setting, setting_of
from trialweave_numerics.transport.uncollected import borrows
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.membership import Relate, Tally
from trialweave_protocol.operations.summarise import Level, Summarise
from trialweave_protocol.operations.weigh import Weigh, WeighAlone
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.transport import Transport, subgroup_levels
from trialweave_protocol.roster import not_collected

__all__ = ["Result", "analyse"]

_WITHOUT_IT = (
    "Check its column's name. If it does not modify the effect, list `covariates` without it."
)


@with_curves
def analyse(options: Transport, plan: Plan, federation: Federation) -> Steps[Result]:
    setting, rows, roster = setting_of(federation), options.rows(plan), federation.roster
    sides = (False, True)[: 1 + (not options.table)]
    yield from together(*(federation.ask(Summarise, setting.permit(Summarise, s)) for s in sides))
    left_out, notes = _left_out(setting), _target_notes(options, setting)
    _require_people(setting, left_out)

    levels = subgroup_levels(rows)
    within = {name: setting_of(federation, level) for name, level in levels.items()}
    notes += [
        f"The subgroup {name} has no estimate: the trials or the target have too few people in it."
        for name, each in within.items()
        if not each.enough
    ]
    within = {name: each for name, each in within.items() if each.enough}
    comparing = _compare_trials(federation, setting)
    if options.pooling == "reml":
        # The trials' differences decide what each counts for.
        yield from comparing
    _, _, overlap, whole, *parts = yield from together(
        _relate(federation, setting),
        comparing,
        _overlap(federation, setting),
        *(carry(federation, each) for each in (setting, *within.values())),
    )
    require_follow_up(federation, setting.permit(Weigh), whole.totals.follow_up, left_out)
    require_overlap(whole, overlap, left_out)

    if not (setting.guarded or whole.totals.variances[0].any()):
        raise Failure("The outcome does not vary within any trial's arms. Check its codes.")

    found, spread = estimates(whole), spread_of(setting)
    agreed = agreement(spread.effects, spread.variances, "trials")
    wider = estimates(whole, random_effects=True)["doubly_robust"] if agreed else None
    notes = diagnostics.disagreement(options, agreed, wider) + notes
    subgroups = _subgroups(dict(zip(within, parts, strict=True)), notes)
    return Result(
        method=options.method,
        measure=rows.scale.measure,
        n=roster.people(rows, setting.trials),
        sites_used=roster.sites_of(setting.trials),
        sites_pooled=roster.sites_of(setting.trials.keys() - setting.large.keys()),
        sites_left_out=left_out,
        warnings=diagnostics.warnings(options, whole, found, overlap) + notes,
        estimates=found,
        trials=_trials(whole, found),
        target=in_words(options),
        n_target=setting.comparison.target.n,
        effective_size=whole.effective_size,
        baseline=diagnostics.baseline(whole),
        together=True,
        **scale_fields(federation, setting.permit(Weigh)),
        overlap=overlap,
        agreement=agreed,
        random_effects=wider,
        sensitivity=diagnostics.sensitivity(whole, found["doubly_robust"]),
        subgroups=subgroups,
        subgroup_agreement=_subgroup_agreement(subgroups, levels),
        membership=_membership(setting) if setting.recipe.logistic else None,
    )


def _left_out(setting: Setting) -> dict[str, str]:
    permit, roster = setting.permit(Weigh), setting.record.roster
    reasons = roster.absent(permit.rows, permit.sites)
    for name, overview in roster.overviews(permit.rows, permit.sites).items():
        if name not in setting.trials and name not in reasons:
            empty = "nobody is in one of the arms" if any(overview.people) else Code.NOBODY.meaning
            reasons[name] = Code.TOO_SMALL.meaning if min(overview.people) else empty
    return dict(sorted(reasons.items()))


def _target_notes(options: Transport, setting: Setting) -> list[str]:
    if options.table:
        return []
    permit = setting.permit(Summarise, True)
    silent = setting.record.roster.absent(permit.rows, permit.sites)
    # Without a site that the plan names, the target would be another population.
    if silent and (options.people.sites or not setting.target_sites):
        raise cannot_answer(silent)
    return [f"The target lacks the people of {name}: {why}." for name, why in silent.items()]


def _require_people(setting: Setting, left_out: Mapping[str, str]) -> None:
    if not setting.trials:
        raise nobody_left(left_out)
    for name in setting.comparison.rows.covariates:
        if all(name in setting.lacking().get(trial, ()) for trial in setting.trials):
            raise Failure(f"No trial has {name}. {_WITHOUT_IT}", left_out)
        lacking = [site for site, names in setting.lacking(True).items() if name in names]
        if lacking and lacking == setting.target_sites:
            why = f"{', '.join(lacking)}: {not_collected([name])}"
            raise Failure(f"The target cannot answer ({why}). {_WITHOUT_IT}", left_out)
    if not np.isfinite(setting.comparison.target.means).all():
        few = dict.fromkeys(setting.target_sites, "too few people have every covariate")
        raise cannot_answer(few)
    if not np.isfinite(setting.outcome).all():
        raise Failure(
            "No trial is large enough to tell the outcome's scale, which the noise needs. Give the "
            "outcome a `range` in the plan, as [low, high].",
            left_out,
        )
    clusters = np.sum([each.clusters for each in setting.trials.values()], axis=0)
    if clusters.size and clusters.min() < 2:
        raise Failure("An arm has one cluster, so the effect has no standard error.", left_out)
    if not setting.enough:
        raise Failure("The trials or the target have too few people. Use a wider cohort.", left_out)


def _compare_trials(federation: Federation, setting: Setting) -> Steps[None]:
    if len(setting.trials) > 1:
        yield from federation.ask(WeighAlone)


def _relate(federation: Federation, setting: Setting) -> Steps[None]:
    """Beside the first steps of the weights and the models, whose second steps read it."""
    sides = (side for side in (False, True) if borrows(setting, side))
    yield from together(*(federation.add_up(Relate, setting.permit(Relate, s)) for s in sides))


def _overlap(federation: Federation, setting: Setting) -> Steps[Overlap | None]:
    if setting.recipe.table:
        return None
    tallies = (federation.add_up(Tally, setting.permit(Tally, side)) for side in (False, True))
    return overlap_of(*(yield from together(*tallies)))


def _trials(whole: Carried, found: dict[str, ArmsEstimate]) -> dict[str, TransportedTrial]:
    setting, trials = whole.setting, {}
    figures, (people, *parts) = own_figures(setting), whole.totals.learners
    learners, lone = None, found if len(setting.trials) == 1 else {}
    if setting.recipe.learners and people > 3 * whole.noise.learners[0]:
        shares = (np.array(parts) / people).clip(0, 1)
        shares = (shares / max(shares.sum(), 1)).round(2).tolist()
        learners = dict(zip(setting.recipe.learners, shares, strict=True))
    for name, weight in whole.weights.items():
        alone = figures.get(name)
        sizes = alone.effective if alone else [*whole.effective_arms, whole.effective_size]
        control, treated, size = (min(max(round(each), 0), setting.large[name]) for each in sizes)
        trials[name] = TransportedTrial.of(
            setting.record.roster.standings[name],
            whole.request.rows,
            estimates=own_estimates(whole, alone) if alone else lone,
            effective_size=size,
            weight=weight,
            effective_treated=treated,
            effective_control=control,
            reaches_target=not alone or reaches(setting, name, alone),
            learners=learners,
        )
    return trials


def _membership(setting: Setting) -> dict[str, float]:
    """On the plan's own centres and scales."""
    features, (intercept, *others) = setting.features, membership(setting)
    slopes = others[: len(features.scales)] / features.scales
    values = [intercept - slopes @ features.centres, *slopes]
    return dict(zip(["intercept", *setting.comparison.rows.terms], map(float, values), strict=True))


def _subgroups(parts: Mapping[str, Carried], notes: list[str]) -> dict[str, Subgroup]:
    subgroups = {}
    for name, carried in parts.items():
        try:
            require_overlap(carried, None, {})
        except Failure as failure:
            notes.append(f"The subgroup {name} has no estimate. {failure}")
            continue
        subgroups[name] = Subgroup(
            n=carried.n,
            n_target=round(carried.setting.people[1]),
            effective_size=carried.effective_size,
            estimates=estimates(carried),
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
        values, errors = np.reshape([[each.estimate, each.se] for each in effects], (-1, 2)).T
        if test := agreement(values, errors**2, "subgroups"):
            tests[covariate] = test
    return tests
