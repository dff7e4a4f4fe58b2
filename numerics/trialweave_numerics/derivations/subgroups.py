"""Each request for the subgroups' scores. Its start and its scales are the overall model's."""

from typing import Any

import numpy as np

from trialweave_numerics.derivations import derive
from trialweave_numerics.derivations.describe import public_axes
from trialweave_numerics.derivations.products import models
from trialweave_numerics.meta.evidence import Trial
from trialweave_numerics.meta.units import Units
from trialweave_numerics.subgroups import LevelEffects, level_effects, round_cuts
from trialweave_protocol.layout import OVERALL
from trialweave_protocol.noise import total_noise
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.operations.subgroups import (
    Grouping,
    LevelSums,
    SubgroupScores,
    figures_about_outcome,
)
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.record import Record

# With fewer for each trial and level, their intercepts would bias an odds ratio by over 2%.
_PEOPLE_PER_STRATUM = 50
# A member may lie. So no level's effect is further from the overall one than this, in one person's
# parts of a score, and none is so ill informed that a person's leverage nears 1.
_FARTHEST, _LEAST_INFORMATION = 20.0, 2.0
_LOPSIDED = 5  # times as many people in one arm


def subgroup_scores(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    if not step:
        return _first(record, permit)
    last, groupings = derive(record, permit, step - 1), []
    guarded = record.roster.policy(permit).guarded
    reach = _FARTHEST * last.part if guarded else np.inf
    for grouping, (sums, _, solved) in zip(
        last.groupings, levels_at(record, step - 1), strict=True
    ):
        effects = solved.effects.clip(last.overall - reach, last.overall + reach)
        information = sums.information.clip(_LEAST_INFORMATION * guarded) * solved.informed
        changes = {"effects": tuple(effects.tolist()), "information": tuple(information.tolist())}
        groupings.append(grouping.model_copy(update=changes))
    return {name: getattr(last, name) for name in last.derived} | {"groupings": groupings}


def levels_at(record: Record, step: int) -> list[tuple[LevelSums, LevelSums, LevelEffects]]:
    """For each grouping: its part of a step's total, the noise in that, and what they give."""
    permit = record.permit(SubgroupScores)
    request = derive(record, permit, step)
    totals = request.unpack(record.total(permit, step))
    noises = request.unpack(total_noise(request, permit, record.roster))
    linear = permit.rows.family == "linear"
    return [
        (sums, noise, level_effects(np.array(grouping.effects), sums, noise, linear))
        for grouping, sums, noise in zip(request.groupings, totals, noises, strict=True)
    ]


def _first(record: Record, permit: Permit) -> dict[str, Any]:
    rows, model, groupings = permit.rows, models(record)[OVERALL], []
    evidence, units, planned = model.evidence, Units(model), permit.settings["cuts"]
    assert isinstance(planned, dict)
    overall = float(units.point(model.start).coefficients[0])
    for place, (name, covariate) in enumerate(rows.modelled.items()):
        cuts: Any = () if covariate.levels else planned.get(name)
        cuts = round_cuts(public_axes(record)[place]) if cuts is None else cuts
        if (count := len(covariate.levels) or len(cuts) + 1) > 1:
            crowded = evidence.people >= _PEOPLE_PER_STRATUM * count * len(evidence.trials)
            groupings.append(
                Grouping(
                    moderator=name,
                    cuts=cuts,
                    effects=(overall,) * count,
                    information=(0.0,) * count,
                    sparse=model.stack.form.few or not (crowded or len(evidence.trials) == 1),
                )
            )
    room = record.roster.policy(permit).room(evidence.people) + OVERALL_FIGURES
    wanted = figures_about_outcome([len(each.effects) for each in groupings], counts_events=True)
    part = units.reach(model.start).parts[:, 0].max() * model.start.residual_variance
    if rows.kind.has_events or rows.kind.is_whole:
        # That is a person in each arm at once. Here the other figures make up for the second.
        arms = np.sum([each.sizes for each in evidence.trials.values()], axis=0)
        part *= arms.max() / np.linalg.norm(arms)
    return {
        "groupings": groupings,
        "overall": overall,
        "overdispersion": units.overdispersion or 0.0,
        "part": part,
        "counts_events": rows.kind.has_events and wanted <= room,
        "one_armed": [name for name, each in evidence.trials.items() if _one_armed(each)],
    }


def _one_armed(trial: Trial) -> bool:
    """Under a filter the sizes are blurred, so an empty arm shows only beside a far larger one."""
    if trial.exact or trial.overview.exact:
        return not trial.compares
    return bool(trial.sizes.min() < SURELY_SOMEONE <= trial.sizes.max() / _LOPSIDED)
