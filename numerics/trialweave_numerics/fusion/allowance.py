"""How many columns the trials have room for, and whether their sums are better masked."""

from collections import Counter
from typing import NamedTuple

from trialweave_numerics.fusion.designs import Room
from trialweave_protocol.operations.contrasts import MOST_TRIAL_COLUMNS, Contrast
from trialweave_protocol.policies import OVERALL_FIGURES, PEOPLE_PER_FIGURE, Policy
from trialweave_protocol.record import Record

PEOPLE_PER_STRATUM = 40
MOST_STRATA = 10
TYPICAL_LENGTH = 1.5  # of a person's columns, in standard deviations of the noise


class Allowance(NamedTuple):
    masked: bool
    columns: int  # for all of the trials' regressions together
    own: Room  # for a published estimator's


def allowance_of(record: Record) -> Allowance:
    """A masked sum hides a trial only among the other sites' people.

    So where one site has nearly everyone it needs much noise, and the largest trials are better
    asked in the clear. The others then count in the average effect alone.
    """
    roster, permit = record.roster, record.permit(Contrast, masked=True)
    policy, overviews, at_site = roster.policy(permit), roster.answering(permit), Counter[str]()
    sizes = {name: sum(each.analysed(policy.guarded)) for name, each in overviews.items()}
    people, holders = sum(sizes.values()), len(roster.holders(permit))
    large = [size for name, size in sizes.items() if overviews[name].large]
    if len(large) == len(sizes) == 1:
        return _allowance(False, large[0], _columns(large[0], policy), policy)
    for name, size in sizes.items():
        at_site[roster.trials[name].site] += size
    hiding = people - (max(at_site.values()) if len(at_site) > 1 else 0)
    hidden, alone = policy.room(hiding) + OVERALL_FIGURES, _columns(max(sizes.values()), policy)
    columns = min(_columns(people, policy), max(alone, hidden))
    if policy.guarded and large:
        able = [size for size in large if policy.room(size) + OVERALL_FIGURES > alone]
        noises = holders / max(holders - 1, 1) * max(columns / hidden, 1)
        if able and _worth(sum(able), alone, len(able)) > _worth(people, alone, noises):
            return _allowance(False, sum(able), alone, policy)
    return _allowance(True, people, columns, policy)


def _columns(people: int, policy: Policy) -> int:
    columns = people // PEOPLE_PER_FIGURE
    return min(
        int(columns * Contrast.portion) + 2 if policy.guarded else max(columns, 2),
        MOST_TRIAL_COLUMNS,
    )


def _allowance(masked: bool, people: int, columns: int, policy: Policy) -> Allowance:
    own = max(2 * columns // 3, 2) if policy.guarded else columns
    strata = max(min(people // PEOPLE_PER_STRATUM, own // 2, MOST_STRATA), 1)
    return Allowance(masked, columns, Room(own, strata))


def _worth(people: int, columns: int, noises: float) -> float:
    """In people, after so many sites' noise. One person's part is two standard deviations."""
    return people**2 / (people + noises * columns * (2 / TYPICAL_LENGTH) ** 2 + 1e-9)
