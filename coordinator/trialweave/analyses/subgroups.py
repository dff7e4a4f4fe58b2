"""The subgroup forest plot: a stratified fit at each level, and tests of interaction within trials.

The overall effect is a one-stage analysis, which also gives the levels their start and scales.
"""

from collections.abc import Iterator

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta import one_stage
from trialweave.analyses.meta import result as shared
from trialweave.analyses.meta.result import JointTest, PooledEstimate
from trialweave.analyses.results import grouped
from trialweave.analyses.steps import Failure, Steps, together
from trialweave_numerics.derivations import derive
from trialweave_numerics.derivations.subgroups import levels_at
from trialweave_numerics.meta.evidence import Evidence
from trialweave_numerics.meta_analysis import heterogeneity
from trialweave_numerics.subgroups import interaction_statistic
from trialweave_protocol.bands import band_names
from trialweave_protocol.layout import OVERALL
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.products import Gauge
from trialweave_protocol.operations.regress import Regress
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.operations.subgroups import LevelSums, SubgroupScores
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.subgroups import Subgroups
from trialweave_protocol.wire import Wire

# The last step, in standard errors. It is taken, so the error that remains is far smaller.
_EXACT_STEP, _NOISY_STEP = 1e-4, 0.5
_MOST_NOISY_STEPS = 3  # more would only follow the noise, unless a level is adrift


class Level(Wire):
    moderator: str
    level: str
    n: int
    treated: int
    events_treated: int | None = None
    events_control: int | None = None


class Result(shared.Result):
    """`tests` are of interaction, by moderator."""

    levels: dict[str, Level]  # by the keys of `estimates`, which lacks any that has none
    cuts: dict[str, tuple[float, ...]]
    lacking: dict[str, int]  # people with no value, for each moderator that evidently has some
    one_armed: int = 0  # of `n`, the people in trials with one arm, who are at no level
    blurred: bool  # whether these counts are


def analyse(options: Subgroups, plan: Plan, federation: Federation) -> Steps[Result]:
    if options.uncut(plan):
        yield from federation.ask(Describe)
    overall, step = yield from together(
        one_stage.analyse(options.overall(plan), plan, federation), _gather(options, federation)
    )
    permit = federation.permit(SubgroupScores)
    rows, request = permit.rows, derive(federation, permit, step)
    estimates, levels, tests, lacking = {OVERALL: overall.estimates[OVERALL]}, {}, {}, {}
    evidence = Evidence.of(federation)
    trials, apart = evidence.trials, _heterogeneity(evidence)
    one_armed = round(sum(trials[name].sizes.sum() for name in request.one_armed))
    for grouping, (first, *_), (sums, noise, solved) in zip(
        request.groupings, levels_at(federation, 0), levels_at(federation, step), strict=True
    ):
        name = grouping.moderator
        labels = rows.covariates[name].level_names or band_names(grouping.cuts)
        units = sums.clusters if rows.cluster else sums.people.reshape(2, -1).sum(axis=0)
        # A robust variance is estimated from the level's own people, or its clusters.
        freedom = (units.round() - 2).clip(1) if request.robust else np.zeros(len(units))
        for place, level in enumerate(_levels(name, labels, sums)):
            levels[key := f"{name}[{level.level}]"] = level
            if solved.informed[place] and solved.finite[place]:
                estimates[key] = PooledEstimate.of(
                    solved.effects[place], solved.variances[place], freedom[place] or None
                )
        statistic, df = interaction_statistic(first, noise, request.part, apart)
        if df:
            tests[name] = JointTest.of(statistic, df, freedom.max() if rows.cluster else None)
        gone = overall.n - one_armed - sums.people.sum()
        if gone > max(SURELY_SOMEONE * np.linalg.norm(noise.people), 0.5):
            lacking[name] = round(gone)
    kept = {name: getattr(overall, name) for name in shared.Result.model_fields}
    result = Result(
        **kept | {"method": options.method, "estimates": estimates, "tests": tests},
        levels=levels,
        cuts={each.moderator: each.cuts for each in request.groupings if each.cuts},
        lacking=lacking,
        one_armed=one_armed,
        blurred=federation.roster.policy(permit).guarded,
    )
    warnings = overall.warnings + grouped(_gaps(result, list(rows.modelled), rows.kind.has_events))
    if rows.kind.has_events and not request.counts_events:
        warnings.append(
            "The trials have too few people for the events of so many levels to be released. "
            "With fewer moderators they would be shown"
        )
    unused = dict.fromkeys(["effect_models", "covariance", "between"])
    return result.model_copy(update={"warnings": warnings, **unused})


def _gather(options: Subgroups, federation: Federation) -> Steps[int]:
    """Steps of Newton's method, in the overall model's own rounds. It returns the last."""
    yield from federation.ask(Regress)
    evidence = Evidence.of(federation)
    if evidence.needs_gauge:
        yield from federation.add_up(Gauge)
    request = derive(federation, federation.permit(SubgroupScores))
    if not request.groupings:
        raise Failure(f"{_NO_CUTS}: {', '.join(request.rows.modelled)}.")
    for step in range(options.most_rounds - evidence.needs_gauge):
        yield from federation.add_up(SubgroupScores, step=step)
        solved = [each for *_, each in levels_at(federation, step)]
        moved = max(each.moved for each in solved)
        settled = moved < _EXACT_STEP
        if evidence.guarded:
            enough = moved < _NOISY_STEP or step + 1 >= _MOST_NOISY_STEPS
            settled = enough and not any(each.adrift for each in solved)
        # A robust variance needs residuals and leverages, which the first total gives.
        if settled and step >= request.robust:
            break
    return step


def _heterogeneity(evidence: Evidence) -> float:
    """The rows' Q over its degrees of freedom, and at least 1. A lone trial has none."""
    rows = filter(None, (evidence.effects(name, OVERALL) for name in evidence.comparing))
    own = np.array([[e.values.item(), e.covariance.item()] for e in rows if e.covariance.any()])
    if len(own) < 2:
        return float(len(evidence.comparing) > 1)
    q, df, _ = heterogeneity(own[:, 0], own[:, 1], np.ones((len(own), 1)))
    return max(q / df, 1)


def _levels(moderator: str, labels: list[str], sums: LevelSums) -> Iterator[Level]:
    people = sums.people.reshape(2, -1).round().clip(0).astype(int)
    events = sums.events.reshape(-1, len(labels)).round()
    events = events.clip(0, people[: len(events)]).astype(int)
    for label, sizes, own in zip(labels, people.T.tolist(), events.T.tolist(), strict=True):
        counted = dict(zip(("events_control", "events_treated"), own, strict=False))
        yield Level(moderator=moderator, level=label, n=sum(sizes), treated=sizes[1], **counted)


_NO_CUTS = "No trial is large enough to suggest cuts, or all have one value. Give `cuts` for"


def _gaps(result: Result, moderators: list[str], events: bool) -> Iterator[tuple[str, str]]:
    # Where nearly all have the event, or hardly any, many people still tell little.
    scarce = "people with the event, or without it," if events else "people"
    shown = {level.moderator for level in result.levels.values()}
    for key in result.levels:
        if key not in result.estimates:
            yield key, "Too few people or events in an arm for an estimate at"
    for name in moderators:
        if name not in shown:
            yield name, _NO_CUTS
        elif name not in result.tests:
            yield name, f"No test of interaction, as trials have too few {scarce} at two levels of"
