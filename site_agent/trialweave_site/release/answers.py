"""From an admitted request to wire data: run the operation, and pass what it returns to an exit."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest
from trialweave_protocol.masks import mask
from trialweave_protocol.messages import Trial
from trialweave_protocol.noise import SumRequest, noise_per_site, own_noise
from trialweave_protocol.operations.base import (
    FixedRequest,
    Request,
    SteeredRequest,
    Sum,
    TotalRequest,
)
from trialweave_protocol.operations.describe import OnAxes
from trialweave_protocol.policies import OVERALL_FIGURES, Policy
from trialweave_protocol.wire import Floats, Wire
from trialweave_site.cohort.cohort import Cohort, SiteCohort
from trialweave_site.operations import computation
from trialweave_site.release.admission import Admitted
from trialweave_site.release.blur import Blur, EveryoneBlur, SiteBlur
from trialweave_site.release.draws import Draws
from trialweave_site.release.exit import Exit, Unsafe
from trialweave_site.release.few_events import errors_in_few_events, hiding, moved_by_an_event
from trialweave_site.release.few_people import noise_for_rare_levels
from trialweave_site.release.heavy_weights import errors_in_heavy_events, is_weighted
from trialweave_site.release.standouts import Standout, far_people, heavy_people, noise_for
from trialweave_site.release.study import Study
from trialweave_site.release.sums import (
    SumDraws,
    fixed_sum,
    lacking_noise,
    steered_sum,
    steps_of,
    with_noise,
)


def in_the_clear(admitted: Admitted, study: Study, label: str) -> Wire:
    request, policy = admitted.request, study.policy
    if refusal := study.absent[label].get(request.rows.digest()):
        raise refusal
    population = study.trials[label][request.rows.digest()]
    if not population.overview.may_answer(request.one_arm_answers, policy.guarded):
        raise Refusal(Code.TOO_SMALL, f"an arm has fewer than {policy.smallest_arm} people")
    if isinstance(request, SumRequest):
        _require_room(request, policy, sum(population.overview.analysed(policy.guarded)))
        values = _sum(admitted, study, label, policy)
        if policy.guarded:
            draws = noise_of(admitted, study, label)
            values = with_noise(values, own_noise(request, policy), request, draws)
        return Sum(values=tuple(values.tolist()))
    if not isinstance(request, FixedRequest):
        raise Unsafe("a request is fixed or steered")
    cohort, blur = _read_by(request, _cohort(admitted, study, label)), population.blur_for(request)
    if request.whole_site:
        cohort, blur = _whole_site(admitted, study, cohort)
    exit_ = Exit(blur, policy, request, cohort.room)
    return exit_.answer(computation(request.operation)(request, cohort))


def masked_share(admitted: Admitted, study: Study, manifest: Manifest, once: str) -> Sum:
    """A site's trials, and its part of the noise. `once` names the call, and so the masks."""
    request, permit, roster = admitted.request, admitted.permit, admitted.roster
    if roster is None or not isinstance(request, SumRequest):
        raise Unsafe("only a sum can be masked")
    policy, site = roster.policy(permit), study.site
    people = roster.people_in(permit)
    if policy.guarded and people < permit.rows.arms * policy.smallest_arm:
        raise Refusal(Code.TOO_SMALL, f"all the trials together have only {people} people")
    _require_room(request, policy, people)
    values, holders = part_of_sum(admitted, study), roster.holders(permit)
    steps = steps_of(noise_per_site(request, permit, roster)) if policy.guarded else None
    context = f"{once} {holders}"
    return Sum(masked=mask(values, site.name, holders, site.keys, manifest, context, steps))


def part_of_sum(admitted: Admitted, study: Study) -> Floats:
    """What a site's mask hides."""
    request, permit, roster = admitted.request, admitted.permit, admitted.roster
    assert roster
    assert isinstance(request, SumRequest)
    policy, deviations = roster.policy(permit), noise_per_site(request, permit, roster)
    values = np.zeros(len(deviations))
    for label in adding(admitted, study):
        values += _sum(admitted, study, label, policy)
    if not policy.guarded:
        return values
    return with_noise(values, deviations, request, noise_of(admitted, study, ""))


def adding(admitted: Admitted, study: Study) -> list[str]:
    """The labels of this site's trials whose people a request reads."""
    assert admitted.roster
    roster, answering = admitted.roster, admitted.roster.answering(admitted.permit)
    return [roster.trials[n].label for n in roster.at_site[study.site.name] if n in answering]


def noise_of(admitted: Admitted, study: Study, label: str) -> SumDraws:
    """A sum's noise is keyed by the data that are in it."""
    rows, masked = admitted.request.rows.digest(), admitted.request.masked
    labels = adding(admitted, study) if masked else [label]
    own = [study.trials[each][rows] for each in labels]
    totals = [(p.cohort.sizes.tolist(), [f"{t:.9e}" for t in p.cohort.totals]) for p in own]
    if masked and admitted.roster:
        epoch = study.secret.about("masked", admitted.roster.epoch(admitted.permit.analysis))
    else:
        epoch = study.secret.about("clear", label, own[0].overview.version)
    # A request has numbers for a trial by its name, which changes if another site takes its label.
    if admitted.roster and any(labels):
        names = admitted.roster.names
        epoch = epoch.about([names[Trial(site=study.site.name, label=each)] for each in labels])
    return SumDraws(epoch, study.secret.about("totals", masked, totals))


def _require_room(request: SumRequest, policy: Policy, people: int) -> None:
    room = policy.room(people) + OVERALL_FIGURES
    if isinstance(request, TotalRequest) and request.about_outcome() > room:
        raise Refusal(Code.TOO_SMALL, f"{people} people leave room for {room} figures")


def _sum(admitted: Admitted, study: Study, label: str, policy: Policy) -> Floats:
    request, cohort = admitted.request, _cohort(admitted, study, label)
    if isinstance(request, SteeredRequest):
        # An overflow in one person's vector must not show, so such a vector counts as zero.
        with np.errstate(all="ignore"):
            return steered_sum(
                request, _read_by(request, cohort), computation(request.operation), policy.guarded
            )
    assert isinstance(request, TotalRequest)
    if not len(cohort):
        return np.zeros(len(request.parts()))
    blur = study.trials[label][request.rows.digest()].blur
    return trial_total(admitted, cohort, blur, policy, study.secret)


def trial_total(
    admitted: Admitted, cohort: Cohort, blur: Blur, policy: Policy, secret: Draws
) -> Floats:
    """A trial's figures for a fixed sum, with what they need beyond the sum's own noise."""
    request = admitted.request
    assert isinstance(request, TotalRequest)
    operation = computation(request.operation)
    exit_ = Exit(EveryoneBlur(blur, cohort) if request.of_everyone else blur, policy, request)

    def statistic(people: Cohort) -> Any:
        return exit_.settled(operation(request, _read_by(request, people)))

    def total(people: Cohort) -> Floats:
        return fixed_sum(request, statistic(people))

    values = exact = fixed_sum(request, returned := statistic(cohort))
    if policy.guarded and request.about_outcome():
        where = admitted.permit, admitted.roster, cohort.trial, secret
        errors = [(among, error, 1.0) for among, error in errors_in_few_events(blur, *where)]
        errors += errors_in_heavy_events(cohort, blur)
        for among, error, weight in errors:
            parts = request.parts() * weight**2
            values = values + error * moved_by_an_event(cohort, among, total, exact, parts)
        # What a reader knows of each other trial's figures has that trial's noise.
        hidden = request.parts() * np.sqrt(hiding(*where[:3]) or 1)
        for each in _standouts(request, cohort, exit_):
            draws = blur, blur.fresh("standouts", request.planned)
            further, variances = noise_for(
                each, cohort, lambda c: total(c) - exact, hidden, request.residual_part(), draws
            )
            values = values + further
            # Roughly, since the exact size of a move can follow from everyone's outcomes.
            variances *= np.exp(draws[1].about("variance", each.name).normal(len(exact)) / 5)
            for figure, variance in returned.variances:
                values[variance] += variances[figure]
    if policy.guarded and not hiding(admitted.permit, admitted.roster, cohort.trial):
        moved = noise_for_rare_levels(cohort, blur, lambda c: total(c) - exact, request.parts())
        values = values + moved
    if policy.guarded:
        lacking = lacking_noise(exact, request.parts(), len(cohort))
        values = values + lacking * blur.fresh("lacking", request.digest()).normal(len(exact))
    return values


def _standouts(request: TotalRequest, cohort: Cohort, exit_: Exit) -> list[Standout]:
    if not is_weighted(request):
        return cohort.remember(far_people)
    chance = None
    if isinstance(request, OnAxes) and not request.rows.observational:
        # Only these requests pay for the import. They weight by the groups that predict the arm.
        from trialweave_site.operations.allocation import chances

        chance = exit_.settled(chances(request, cohort))
    return cohort.remember(far_people) + heavy_people(cohort, cast(Floats | None, chance))


def _whole_site(admitted: Admitted, study: Study, own: Cohort) -> tuple[Cohort, Blur]:
    """Its large trials together. The first has the room of all, for one model of them all."""
    labels, rows = adding(admitted, study), admitted.request.rows.digest()
    cohorts = [_cohort(admitted, study, label).everyone() for label in labels]
    room = sum(each.room for each in cohorts) if own.trial == cohorts[0].trial else own.room
    memory = cohorts[0].memory.setdefault(SiteCohort, {})
    shared = {"trial": own.trial, "room": room, "weighting": max(c.weighting for c in cohorts)}
    site = SiteCohort.of({c.trial: c for c in cohorts}, memory=memory, **shared)
    blurs = [study.trials[each][rows].blur_for(admitted.request) for each in labels]
    return site, SiteBlur(site, study.secret, blurs)


def _read_by(request: Request[Any], cohort: Cohort) -> Cohort:
    return cohort.everyone() if request.of_everyone else cohort


def _cohort(admitted: Admitted, study: Study, label: str) -> Cohort:
    request, roster, policy = admitted.request, admitted.roster, study.policy
    population = study.trials[label][request.rows.digest()]
    room = policy.room(sum(population.overview.analysed(policy.guarded)))
    portion = request.portion if isinstance(request, FixedRequest) else 0
    name = roster.names[Trial(site=study.site.name, label=label)] if roster else ""
    if roster and request.masked:
        policy = roster.policy(admitted.permit)
    return replace(population.cohort_for(request, policy), room=int(room * portion), trial=name)
