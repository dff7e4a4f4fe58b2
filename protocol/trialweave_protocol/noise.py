"""How much noise a sum carries. It is public, so that intervals can allow for it."""

import math

import numpy as np

from trialweave_protocol.operations.base import SteeredRequest, TotalRequest
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import OVERALL_FIGURES, Policy
from trialweave_protocol.roster import Roster
from trialweave_protocol.wire import Floats

SumRequest = TotalRequest | SteeredRequest


def mu_of(request: SteeredRequest, policy: Policy) -> float:
    return policy.mu * math.sqrt(request.share)


def own_noise(request: SumRequest, policy: Policy) -> Floats:
    """The standard deviation that each figure needs, and has when a trial sends it in the clear."""
    if isinstance(request, SteeredRequest):
        return np.full(request.width, request.length / mu_of(request, policy))
    return request.parts() * policy.guarded


def noise_per_site(request: SumRequest, permit: Permit, roster: Roster) -> Floats:
    """What each site adds to a masked sum: enough in all, even if one takes its own back out."""
    policy, others = roster.policy(permit), max(len(roster.holders(permit)) - 1, 1)
    needed = own_noise(request, policy)
    if isinstance(request, TotalRequest) and request.about_outcome():
        # That member then reads the others' figures, who may be too few for so many.
        room = policy.room(roster.without_largest_site(permit)) + OVERALL_FIGURES
        needed *= math.sqrt(max(request.about_outcome() / room, 1))
    return needed / math.sqrt(others)


def total_noise(request: SumRequest, permit: Permit, roster: Roster) -> Floats:
    """The standard deviation of each figure of a masked sum."""
    return noise_per_site(request, permit, roster) * math.sqrt(len(roster.holders(permit)))
