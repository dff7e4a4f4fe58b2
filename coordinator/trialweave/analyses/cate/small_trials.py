"""The average effect over all trials, from one masked total in which the smallest count too."""

from trialweave.analyses.federation import Federation
from trialweave.analyses.follow_up import require_follow_up
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Failure, Steps
from trialweave_numerics.derivations import derive
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.permits import Permit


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
