"""Asking for curves. They never fail their analysis: where any are lacking, a note says why."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import TypeVar

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import AnalysisResult
from trialweave.analyses.steps import Failure, Steps, alongside
from trialweave.analyses.survival import estimation
from trialweave.analyses.survival.result import ArmCurves, Comparison, SurvivalCurves
from trialweave_numerics.derivations import derive
from trialweave_numerics.derivations.curves import Grid, grid_of
from trialweave_numerics.life_tables import FEWEST_FOR_A_CURVE
from trialweave_protocol.operations.curves import LifeTable, LifeTableTotal
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan import Plan
from trialweave_protocol.public_times import chosen_times

Options = TypeVar("Options")
Result = TypeVar("Result", bound=AnalysisResult)
Analysis = Callable[[Options, Plan, Federation], Steps[Result]]


def with_curves(analyse: Analysis[Options, Result]) -> Analysis[Options, Result]:
    """Asks for them in one of the analysis's own rounds, and fills in its result's `survival`."""

    @wraps(analyse)
    def both(options: Options, plan: Plan, federation: Federation) -> Steps[Result]:
        steps = analyse(options, plan, federation)
        for permit in federation.permits:
            if issubclass(kind := permit.kind, LifeTableTotal):
                curves = _ask(federation, permit)
                result, (found, notes) = yield from alongside(steps, curves, kind.goes_with)
                fields = {"survival": found, "warnings": [*result.warnings, *notes]}
                return result.model_copy(update=fields)
        return (yield from steps)

    return both


def _ask(federation: Federation, permit: Permit) -> Steps[tuple[SurvivalCurves | None, list[str]]]:
    """The curves, and any notes on them."""
    grid = grid_of(federation, permit)
    if not grid.times:
        return None, [f"There are no survival curves: {_why_none(grid)}"]
    try:
        summed = yield from federation.add_up(LifeTableTotal, permit)
    except Failure as failure:
        return None, [f"There are no survival curves. {failure}"]
    request = derive(federation, permit)
    table, noise = map(request.read, summed)
    tiny = any(each.min() < FEWEST_FOR_A_CURVE for each in grid.sizes.values())
    if not (count := estimation.followed(table, noise, tiny)):
        return None, ["There are no survival curves: too few were followed to the first time"]
    return _curves(grid, request, table, noise, count), [*_notes(grid, count)]


def _curves(
    grid: Grid, request: LifeTableTotal, table: LifeTable, noise: LifeTable, count: int
) -> SurvivalCurves:
    rows, competing = request.rows, request.causes > 1
    assert rows.treatment
    assert rows.outcome
    names, arms, comparisons = list(rows.treatment.named), {}, {}
    found = [estimation.chances(table, noise, arm, count) for arm in range(len(request.arms))]
    for place, (arm, own) in enumerate(zip(request.arms, found, strict=True)):
        n = round(grid.people[place])
        at_risk = np.minimum.accumulate(table.at_risk[place, :count].round().clip(0, n))
        arms[names[arm]] = ArmCurves(
            n=n,
            at_risk=at_risk.astype(int).tolist(),
            survival=own.curve(0),
            incidence=own.curve(1) if competing else None,
            competing=own.curve(2) if competing else None,
        )
        if not place:
            continue
        periods = []
        if request.log_ratios:
            scores = table.hazards[place - 1], noise.hazards[place - 1]
            at, widening = request.log_ratios[place - 1], estimation.design_effect(table, noise)
            periods = [*estimation.periods_of(*scores, request.cuts, np.array(at), widening)]
        comparisons[names[arm]] = Comparison(
            survival_difference=own.less(found[0], 0),
            cumulative_incidence_difference=own.less(found[0], 1) if competing else [],
            periods=periods if len(periods) > 1 else [],
            proportional_hazards=estimation.proportional_hazards(periods),
        )
    return SurvivalCurves(
        times=list(request.times[:count]),
        unit=rows.outcome.unit,
        trials=len(grid.sizes),
        blurred=grid.guarded,
        arms=arms,
        comparisons=comparisons,
    )


def _why_none(grid: Grid) -> str:
    if not (grid.sizes and grid.most):
        return "the trials have too few people or events to release them safely"
    return "no trial is large enough to say how long it followed people. Give `times`"


def _notes(grid: Grid, count: int) -> Iterator[str]:
    rows, reached = grid.permit.rows, chosen_times(grid.permit)
    asked = np.array(grid.permit.settings["chosen"], dtype=float).tolist()
    reasons = {
        "they end at the horizon": [time for time in asked if time not in reached],
        "fewer times keep any one event from being dated": [
            time for time in reached if time not in grid.times
        ],
        "too few people were followed so long": [t for t in grid.times[count:] if t in reached],
    }
    unit = f" {rows.outcome.unit}" if rows.outcome and rows.outcome.unit else ""
    for reason, times in reasons.items():
        if times:
            listed = ", ".join(f"{time:g}" for time in times)
            yield f"Survival curves are not given at {listed}{unit}: {reason}"
