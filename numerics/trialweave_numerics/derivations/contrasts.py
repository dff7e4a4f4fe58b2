"""Which regressions each source of a fusion answers, and on what scales."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from trialweave_numerics.derivations.describe import (
    outcome_centre,
    outcome_sd,
    smaller_arm,
    weighting,
)
from trialweave_numerics.derivations.observational import sources_of
from trialweave_numerics.follow_up import judged_together
from trialweave_numerics.fusion.allowance import TYPICAL_LENGTH, Allowance, allowance_of
from trialweave_numerics.fusion.designs import Comparison, Design, comparison_of, design_of
from trialweave_numerics.fusion.sources import Source, Sources, Unsupported
from trialweave_protocol.bases import Combination
from trialweave_protocol.operations.contrasts import (
    MOST_OBSERVATIONAL_COLUMNS,
    Contrast,
    Loss,
    Regression,
    Scales,
)
from trialweave_protocol.operations.observational import FitObservational
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.record import Record
from trialweave_protocol.regressors import Regressors

FAR_OUT = 0.99  # the quantile of a column's size that is one person's part in it
PEOPLE_PER_SLOPE = 40  # in a typical trial, for how the trials' slopes differ
LONGEST_RESIDUAL = 10.0  # in the outcome's SDs, at least
# The same where only the other site has given an SD, which may then be far too small.
LONGEST_IF_BORROWED = 3.0


@dataclass(frozen=True)
class Schedule:
    sources: Sources
    allowance: Allowance
    designs: dict[str, Design]
    unsupported: dict[str, str]  # why each other estimator has none
    at_observational: list[tuple[str, Regression]]  # by estimator
    own: Regression | None  # at the trials, of an estimator that runs by itself

    @cached_property
    def comparison(self) -> Comparison:
        room = self.allowance.columns + 1  # the constant has no sums
        if self.own and self.sources.trials.policy.guarded:
            room -= len(self.own.scored)
        return comparison_of(self.sources, max(room, 1))


def schedule_of(record: Record) -> Schedule:
    if "schedule" not in record.memory:
        record.memory["schedule"] = _schedule(record)
    return cast(Schedule, record.memory["schedule"])


def contrast(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    schedule = schedule_of(record)
    sources, trials = schedule.sources, schedule.sources.trials
    if permit.rows.observational:
        regressions = [regression for _, regression in schedule.at_observational]
        return _fields(sources, sources.observational, regressions)
    small = {"small": judged_together(record, permit) * permit.masked}
    if permit.masked != schedule.allowance.masked:
        if not permit.masked or len(trials.sizes) == 1:
            raise ValueError("the trials' regressions take the other route")
        return _fields(sources, trials, []) | small
    compared = _regression("within", schedule.comparison.frame.columns, trials)
    return _fields(sources, trials, [compared, *filter(None, [schedule.own])]) | small


def contrast_briefly(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    schedule = schedule_of(record)
    trials, (frame, tested, _) = schedule.sources.trials, schedule.comparison
    sizes = [size for name, size in trials.sizes.items() if trials.overviews[name].large]
    if len(trials.sizes) == 1:
        raise ValueError("one trial differs from no other")
    typical = int(np.median(sizes or 0)) // PEOPLE_PER_SLOPE
    slopes = min(tested, typical, trials.policy.room(min(sizes, default=0)) + 1)
    first = frame.columns.model_copy(update={"loadings": frame.columns.loadings[:, : 1 + slopes]})
    return _fields(schedule.sources, trials, [_regression("within", first, trials)])


def _schedule(record: Record) -> Schedule:
    sources, allowance = sources_of(record), allowance_of(record)
    trials, site = sources.trials, sources.observational
    settings = cast(dict[str, Any], record.permit(Contrast).settings)
    left = int(site.policy.room(site.people) * (1 - FitObservational.portion)) + OVERALL_FIGURES - 1
    left = min(left, MOST_OBSERVATIONAL_COLUMNS)
    room = allowance.own._replace(strata=max(min(allowance.own.strata, left // 3), 1))
    designs, unsupported, asked, own = {}, {}, [], None
    for name in settings["estimators"]:
        try:
            most = room.columns if name == "kallus" else max(min(room.columns, left), 1)
            design = design_of(
                name, sources, room._replace(columns=most), settings["bias_varies_with"]
            )
            wanted = [_regression(loss, design.columns, site) for loss in design.at_observational]
            if (width := sum(len(each.scored) for each in wanted)) > left:
                raise Unsupported(f'{sources.name} has too few people. Use estimator = "auto".')
            if settings["alone"]:
                own = _regression(design.at_trials, design.columns, trials)
        except Unsupported as reason:
            unsupported[name] = str(reason)
        else:
            designs[name], left = design, left - width
            asked += [(name, each) for each in wanted]
    return Schedule(sources, allowance, designs, unsupported, asked, own)


def _regression(loss: Loss, columns: Regressors, source: Source) -> Regression:
    """A column's noise is what someone far out in it adds, and more where there are many."""
    values = np.abs(columns.evaluate(source.reference.rows))
    reach = np.ones(columns.width)
    if columns.link in ("line", "tanh"):
        typical = np.sqrt(np.mean(values**2, axis=0) * columns.width) / TYPICAL_LENGTH
        reach = np.maximum(np.quantile(values, FAR_OUT, axis=0), typical).clip(0.01)
    return Regression(loss=loss, columns=columns, reach=tuple(reach.tolist()))


def _fields(sources: Sources, source: Source, regressions: list[Regression]) -> dict[str, Any]:
    models, own = sources.models, source.rows.observational
    relayed = filter(None, [models.prognosis, models.difference])
    adjusting = filter(None, [models.prognosis, models.propensity] if own else [])
    return {
        "axes": source.axes,
        "scales": _scales(sources, source),
        "regressions": regressions,
        "predictors": [
            Combination(terms=each.basis.terms, coefficients=tuple(each.coefficients.tolist()))
            for each in relayed
        ],
        "adjusters": list(dict.fromkeys(t for each in adjusting for t in each.basis.terms if t)),
    }


def _scales(sources: Sources, source: Source) -> Scales:
    """The trials' come from the trials, where any is large enough to have released one."""
    own = [each for each in source.overviews.values() if each.large]
    told = own or list(sources.observational.overviews.values())
    rows, weight = source.rows, weighting(source.overviews.values())
    sd = outcome_sd(rows, own) or max(rows.kind.levels(rows, told[0]).sds) or 1.0
    if part := rows.scale.part:
        # A weighted residual can be longer than the outcome's whole range.
        weighted = rows.model.horizon or any(e.weighting() > 1 for e in source.overviews.values())
        longest = LONGEST_RESIDUAL if weighted else LONGEST_IF_BORROWED
    else:
        part = 2 * float(np.clip(sources.models.residuals.sds[0] or sd, sd / 2 if own else sd, sd))
        longest = (
            max(LONGEST_RESIDUAL, math.sqrt(source.people) / 3) if own else LONGEST_IF_BORROWED
        )
    clusters = sum(sum(each.clusters) for each in source.overviews.values())
    return Scales(
        centre=outcome_centre(rows, told),
        sd=sd,
        part=part * weight,
        smaller_arm=smaller_arm(source.overviews.values()),
        cluster_size=max(source.people / clusters, 1) if clusters > 0 else 1,
        limit=longest * sd / part if source.policy.guarded else None,
    )
