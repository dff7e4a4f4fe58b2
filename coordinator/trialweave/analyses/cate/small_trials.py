"""The average effect over all trials, however small, and whether they differ in it."""

from collections.abc import Iterable, Mapping

import numpy as np
from scipy.special import fdtrc

from trialweave.analyses.federation import Federation
from trialweave.analyses.follow_up import require_follow_up
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Failure, Steps
from trialweave_numerics.derivations import derive
from trialweave_numerics.moderated_variances import moderated
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.permits import Permit

_NOISE = 4  # the gate's in an arm's total, as the variance of so many people


def overall_effect(federation: Federation, permit: Permit | None = None) -> Steps[Estimate]:
    """It takes one round, after the survey. Its interval allows for the noise."""
    permit = permit or federation.permit(SumAverage)
    overviews = federation.roster.answering(permit).values()
    if not any(min(each.people) > 0 for each in overviews):
        raise Failure("No trial has people in both arms.")
    (people, effect, variance, *follow_up), noise = yield from federation.add_up(SumAverage, permit)
    require_follow_up(federation, permit, follow_up)
    part, people = derive(federation, permit).part, max(people, 1)
    # A blurred variance may fall near zero or below, and its noise is then the better guess.
    variance = max(variance, noise[2], 1e-24) + noise[1] ** 2
    clusters = sum(sum(each.clusters) - 2 for each in overviews if each.clusters)
    df = max(clusters, 1) if permit.rows.cluster else None
    return Estimate.of(part * effect / people, variance * (part / people) ** 2, df)


def steadied(variances: Mapping[str, float], overviews: Mapping[str, Overview]) -> dict[str, float]:
    """Of trials' own averages. Taken as known, a small trial's would make it seem to differ."""
    names = [name for name, variance in variances.items() if variance > 0]
    arms = np.reshape([overviews[name].everyone() for name in names], (-1, 2)).clip(1)
    bases = np.sum((arms + _NOISE) / arms**2, axis=1)
    blurs = np.minimum(1.5 * _NOISE / (_NOISE + arms.min(axis=1)), 0.8)
    freedoms = 2 / (2 / np.array([freedom(overviews[name]) for name in names]) + blurs**2)
    found = bases * moderated(np.array([variances[name] for name in names]) / bases, freedoms)
    return {**variances, **dict(zip(names, found.tolist(), strict=True))}


def freedom(overview: Overview) -> int:
    """Of a trial's own variance."""
    return max(sum(overview.clusters or overview.everyone()) - 2, 1)


def differ_p(q: float, df: float, overviews: Iterable[Overview]) -> float:
    """For Cochran's Q, whose variances were estimated."""
    return float(fdtrc(df, max(sum(map(freedom, overviews)), 1), q / df))
