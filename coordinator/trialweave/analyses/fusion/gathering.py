"""Fusion's two rounds: what each source finds by itself, and then its sums on shared columns."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from trialweave.analyses.cate.survey import take_survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.follow_up import require_follow_up
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Failure, Steps, together
from trialweave_numerics.derivations import derive
from trialweave_numerics.derivations.contrasts import Schedule, schedule_of
from trialweave_numerics.fusion.sources import Sources, Unsupported
from trialweave_numerics.fusion.sums import Answered, Average, Sums, answered
from trialweave_protocol.errors import Code
from trialweave_protocol.noise import own_noise
from trialweave_protocol.operations.contrasts import Contrast, ContrastBriefly
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.observational import FitObservational, ProposeModifiers
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.fusion import Fusion
from trialweave_protocol.policies import POLICIES


@dataclass(frozen=True)
class Gathered:
    options: Fusion
    federation: Federation
    schedule: Schedule
    left_out: dict[str, str]
    average: Average  # over all the trials
    noise: float  # their residual variance
    parts: list[Answered]  # the trials' regressions: one masked total, or each one that has room
    in_average_only: list[str]  # the trials that are in none of those
    own: dict[str, Answered]  # of the trials that are large enough for an estimate of their own
    observational: dict[str, list[Sums]]  # by estimator

    @property
    def sources(self) -> Sources:
        return self.schedule.sources

    def total(self, regression: int) -> Sums:
        """The first is the comparison's, and any second is the estimator's own."""
        return reduce(add, (part.regressions[regression] for part in self.parts))


def gather(options: Fusion, plan: Plan, federation: Federation) -> Steps[Gathered]:
    rows, own_rows = options.rows(plan), options.observational_rows(plan)
    roster, pooling = federation.roster, federation.permit(Contrast, masked=True)
    name, left_out = _observational_name(options, federation), _left_out(federation, pooling)
    for each in (rows, own_rows):
        yield from take_survey(federation, federation.permit(Describe, each))
    fitted, _ = yield from together(
        federation.ask(FitObservational), federation.ask(ProposeModifiers)
    )
    for reason in fitted.reasons.values():
        raise _unusable(name, reason)
    schedule = schedule_of(federation)
    if options.estimator in schedule.unsupported:
        raise Unsupported(schedule.unsupported[options.estimator])

    def clear(permit: Permit, wanted: bool) -> Steps[dict[str, Answered]]:
        return _in_the_clear(federation, permit, wanted)

    masked, several = schedule.allowance.masked, len(roster.answering(pooling)) > 1
    total, wide, brief, there = yield from together(
        _masked(federation, pooling, masked or several),
        clear(federation.permit(Contrast, rows, masked=False), not masked),
        clear(federation.permit(ContrastBriefly), several),
        clear(federation.permit(Contrast, own_rows), bool(schedule.at_observational)),
    )
    parts = [total] if masked else list(wide.values())
    if not parts:
        raise nobody_left(
            left_out | dict.fromkeys(roster.answering(pooling), Code.SITE_FAULT.meaning)
        )
    if schedule.at_observational and not there:
        raise _unusable(name, Code.SITE_FAULT.meaning)
    observational: dict[str, list[Sums]] = {estimator: [] for estimator in schedule.designs}
    for place, (estimator, _) in enumerate(schedule.at_observational):
        observational[estimator].append(there[name].regressions[place])
    average, noise, _ = total or parts[0]
    return Gathered(
        options,
        federation,
        schedule,
        left_out,
        average,
        noise,
        parts,
        [trial for trial in roster.answering(pooling) if not masked and trial not in wide],
        brief if several else wide,
        observational,
    )


def _in_the_clear(
    federation: Federation, permit: Permit, wanted: bool
) -> Steps[dict[str, Answered]]:
    """By trial. One that has no room for so many figures refuses, and is left out."""
    if not wanted or not federation.roster.answering(permit):
        return {}
    assert issubclass(permit.kind, Contrast)
    answers = yield from federation.ask(permit.kind, permit)
    request, roster = derive(federation, permit), federation.roster
    return {
        name: answered(
            request,
            np.array(answer.values),
            own_noise(request, POLICIES[roster.standings[name].policy]),
            roster.everyone(permit.rows, [name]),
        )
        for name, answer in answers.given.items()
    }


def _masked(federation: Federation, permit: Permit, wanted: bool) -> Steps[Answered | None]:
    if not wanted:
        require_follow_up(federation, permit)
        return None
    summed = yield from federation.add_up(Contrast, permit)
    people = federation.roster.everyone(permit.rows, federation.roster.answering(permit))
    request = derive(federation, permit)
    figures, follow_up = np.split(np.array(summed), [sum(map(len, request.layout()))], axis=1)
    require_follow_up(federation, permit, follow_up[0])
    return answered(request, figures[0], figures[1], people)


def _left_out(federation: Federation, pooling: Permit) -> dict[str, str]:
    roster = federation.roster
    answering, present = roster.answering(pooling), roster.overviews(pooling.rows, pooling.sites)
    reasons = roster.absent(pooling.rows, pooling.sites)
    reasons |= {name: Code.TOO_SMALL.meaning for name in present if name not in answering}
    if not any(min(each.people) > 0 for each in answering.values()):
        reasons |= dict.fromkeys(answering, "it has one arm only")
        raise nobody_left(reasons, "Fusion needs a randomised trial beside the observational site.")
    return reasons


def _observational_name(options: Fusion, federation: Federation) -> str:
    roster, permit = federation.roster, federation.permit(FitObservational)
    present = roster.overviews(permit.rows, permit.sites)
    if len(present) > 1:
        raise Failure(
            f"{options.observational} holds several cohorts ({', '.join(present)}). Have its "
            "steward remove `trial` from site.toml."
        )
    if not roster.answering(permit):
        reason = (Code.TOO_SMALL if present else Code.NOT_A_TRIAL).meaning
        reasons = roster.absent(permit.rows, permit.sites).values()
        raise _unusable(options.observational, next(iter(reasons), reason))
    return next(iter(present))


def _unusable(site: str, reason: str) -> Failure:
    return Failure(
        f"The observational site {site} cannot take part: {reason}. Its steward's `trialweave-site "
        'check` gives the cure. For the trials alone, use method = "cate".',
        {site: reason},
    )
