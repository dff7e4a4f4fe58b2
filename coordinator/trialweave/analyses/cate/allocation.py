"""Groups in which the chance of treatment differed, and those that had only one arm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialweave.analyses.cate.descriptions import describe
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.survey import Survey, take_survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import grouped, nobody_left
from trialweave.analyses.steps import Steps, together
from trialweave_numerics.average_effect import LEAST_CHANCE
from trialweave_numerics.derivations.describe import outcome_sd
from trialweave_numerics.hierarchical.population import Population
from trialweave_numerics.hierarchical.working_model import Function
from trialweave_protocol.bases import Basis, Factor, Ramp
from trialweave_protocol.errors import Code
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.allocation import (
    FEWEST_EXPECTED,
    Chances,
    FitAllocation,
    SumAllocation,
)
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.wire import Floats

MADE_UP = 500
ELSEWHERE = 0.15  # with less of a group randomised in any trial, there is nothing to borrow


class OneArmed(NamedTuple):
    group: Factor
    arm: int  # that its people were in
    trials: tuple[str, ...]  # none if it was so in all


@dataclass(frozen=True)
class Allocation:
    chances: dict[str, Chances]
    one_armed: list[OneArmed]

    @property
    def shift(self) -> Function:
        """Takes the chance of treatment to 0 or 1 where no trial had both arms."""
        everywhere = [each for each in self.one_armed if not each.trials]
        return Function(
            [(e.group,) for e in everywhere], 2.0 * np.array([e.arm for e in everywhere]) - 1
        )


def ask_allocation(federation: Federation) -> Steps[tuple[Survey, Allocation]]:
    """It takes one round. The aggregation, which is advanced after it, finds it in memory."""
    survey = yield from take_survey(federation)
    if not survey.described and not survey.rows.scale.part:
        small = dict.fromkeys(survey.overviews, Code.TOO_SMALL.meaning)
        advice = "One trial must be large enough to give the outcome's standard deviation."
        raise nobody_left(survey.absent | small, advice)
    answers, summed = yield from together(
        federation.ask(FitAllocation), federation.add_up(SumAllocation)
    )
    groups = SumAllocation(rows=survey.rows, axes=survey.axes).groups()
    whole, *counts = summed.values.reshape(-1, 2).clip(0)
    found = [
        OneArmed(group, int(arms.argmax()), ())
        for group, arms in zip(groups, counts, strict=True)
        if arms.min() < (SURELY_SOMEONE - 1 if summed.noise.any() else 0.5)
        and arms.sum() * whole[arms.argmin()] >= FEWEST_EXPECTED * whole.sum() > 0
    ]
    found += [
        each
        for each in _in_trials(survey, answers.given)
        if each.group not in [f.group for f in found]
    ]
    federation.memory[Allocation] = Allocation(answers.given, found)
    return survey, federation.memory[Allocation]


def _in_trials(survey: Survey, chances: dict[str, Chances]) -> Iterator[OneArmed]:
    if not any(each.treated for each in chances.values()):
        return
    population, trials = Population(survey.library), dict[tuple[Factor, int], list[str]]()
    people = {name: population.people(MADE_UP, survey.described.get(name)) for name in chances}
    sizes = {name: sum(survey.overviews[name].everyone()) / MADE_UP for name in chances}
    lacking = {name: np.zeros(MADE_UP, dtype=bool) for name in chances}
    for name, each in chances.items():
        if each.treated is None:
            continue
        chance = each.treated.effect(people[name])
        for group in (side for (g,) in each.treated.basis.terms[1:] for side in _sides(survey, g)):
            inside = _members(group, people[name]) > 0
            count, treated = inside.sum() * sizes[name], chance[inside].sum() * sizes[name]
            fewer = min(treated, count - treated)
            if count > FEWEST_EXPECTED and fewer < max(SURELY_SOMEONE - 1, LEAST_CHANCE * count):
                trials.setdefault((group, int(treated > count / 2)), []).append(name)
                lacking[name] |= inside
    for (group, arm), names in trials.items():
        members = {name: _members(group, people[name]) * sizes[name] for name in chances}
        both = sum(each[~lacking[name]].sum() for name, each in members.items())
        anywhere = both > ELSEWHERE * sum(each.sum() for each in members.values())
        yield OneArmed(group, arm, tuple(names) if anywhere else ())


def _sides(survey: Survey, group: Factor) -> list[Factor]:
    if isinstance(group, Ramp):
        return [group, group.model_copy(update={"falling": True})]
    return list(dict.fromkeys([group, survey.library.shapes[group.covariate].complement(group)]))


def _members(group: Factor, people: Floats) -> Floats:
    return group.evaluate(people[:, group.covariate])


def with_allocation(result: Result, survey: Survey, allocation: Allocation) -> Result:
    """Say what was adjusted for. A group with one arm is named, and its intervals are made wide."""
    names, notes = list(survey.rows.covariates), []
    for trial, each in allocation.chances.items():
        if model := each.beyond_strata if survey.rows.strata else each.treated:
            used = dict.fromkeys(names[group.covariate] for (group,) in model.basis.terms[1:])
            note = f"The share treated differs with {' and '.join(used)}, which is allowed for, in"
            notes.append((trial, note))
    warnings = []
    for group, arm, trials in allocation.one_armed:
        where = f"in {', '.join(trials)}" if trials else "in any trial"
        warnings.append(
            f"Nobody, or hardly anybody, was {'a control' if arm else 'treated'} where "
            f"{describe((group,), survey.rows)}, {where}. The effect in that group is not known "
            "there: its intervals are wide, and the overall effect says nothing of it."
        )
    # As wide as the outcome itself varies, which for a risk difference is all of its range.
    sd = 2 * (outcome_sd(survey.rows, survey.overviews.values()) or 1.0)

    def widened(model: PortableModel, trial: str | None = None) -> PortableModel:
        groups = [e.group for e in allocation.one_armed if not e.trials or trial in e.trials]
        return _widened(model, groups, sd, survey.reference.rows) if groups else model

    return result.but(
        warnings=[*warnings, *grouped(notes), *result.warnings],
        models={name: widened(model, name) for name, model in result.models.items()},
        new_setting=[widened(model) for model in result.new_setting],
        shared=result.shared and widened(result.shared),
    )


def _widened(
    model: PortableModel, groups: Sequence[Factor], sd: float, people: Floats
) -> PortableModel:
    """Each group gets a term whose coefficient is 0, give or take `sd`."""
    basis = Basis(
        terms=(*model.basis.terms, *((g,) for g in groups)), log_odds=model.basis.log_odds
    )
    relative = Basis(terms=((),), log_odds=basis.log_odds).evaluate(people).mean()
    root = np.pad(model.covariance_root, (0, len(groups)))
    root[-len(groups) :, -len(groups) :] = np.eye(len(groups)) * sd / relative
    coefficients = np.pad(model.coefficients, (0, len(groups)))
    changes = {"basis": basis, "coefficients": coefficients, "covariance_root": root}
    return model.model_copy(update=changes)
