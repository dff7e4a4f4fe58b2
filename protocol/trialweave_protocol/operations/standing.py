"""What a trial says once its steward has approved a plan. The plan's other sites see it too."""

import math
from collections.abc import Iterable

from trialweave_protocol.errors import Code
from trialweave_protocol.harmonisation import Harmonisation
from trialweave_protocol.policies import PolicyName
from trialweave_protocol.wire import Wire

STANDING = "standing"
BRIEFLY = "Each arm's size and its events or mean, and which variables you convert or lack"
DISCLOSES = (
    "The policy in force; which variables the site renames, recodes or converts, with any factor "
    "but none of its own names or codes; which variables it lacks. For each analysis, the number "
    "of people in each arm, which is exact for a whole trial and blurred for a subgroup; blurred "
    "numbers lost, with no visit of a repeated outcome, and in any strata; "
    "and, if each arm is large enough, its blurred number of "
    "events, or mean and standard deviation, and for a count the mean time at risk and the spread "
    "of people's rates. Of a time to an event, the blurred number of any competing events; and "
    "whether follow-up reaches the horizon, plainly ends before it or leaves that in doubt, or "
    "with none about how long it lasted, which are judged on blurred counts."
)
# A blurred count of nobody reaches this about once in 5,000 times.
SURELY_SOMEONE = 4
FEWEST_TO_STAND_IN = 3  # people with the outcome, for those of their arm who lack it


class Overview(Wire):
    """One trial's cohort, by arm. A blurred count can be negative, so that their sums are fair."""

    version: str  # changes with the cohort's data, and tells nothing of them
    people: tuple[int, ...]  # who have the outcome
    exact: bool  # whether `people` and `clusters` are, as they are without a cohort filter
    incomplete: tuple[int, ...] = ()  # of those people, the ones who lack a needed covariate
    lost: tuple[int, ...] = ()  # randomised, but with no outcome
    unobserved: tuple[int, ...] | None = None  # of those, the ones that can be used, if not all
    unmodelled: tuple[int, ...] = ()  # of the lost, whom a mixed model of visits cannot use either
    clusters: tuple[int, ...] = ()
    strata: tuple[tuple[int, ...], ...] = ()  # in no meaningful order, and only the larger ones
    large: bool = False  # whether it may answer in the clear. If not, what follows is empty
    shown: tuple[int, ...] = ()  # in a network, the arms that are large enough to be compared
    events: tuple[int, ...] = ()  # these three are 0 for an observational site's small arm
    means: tuple[float, ...] = ()
    sds: tuple[float, ...] = ()
    exposures: tuple[float, ...] = ()  # of a count, the mean time at risk
    rate_sds: tuple[float, ...] = ()  # and how far people's own rates differ
    competing: tuple[int, ...] = ()  # events, where the outcome has them
    reach: float | None = None  # a round time to which a tenth were followed, by blurred counts
    few_followed: bool = False  # to the horizon, in an arm, though it does not plainly end early
    follow_up: tuple[int, ...] = ()  # only under `open`: the counts behind that, for `falls_short`
    published: bool = False  # if so, `events` or `means` are exact, and of all the `people`

    def may_answer(self, one_arm_answers: bool, guarded: bool) -> bool:
        """In the clear."""
        return self.large or (one_arm_answers and not guarded and any(self.analysed(guarded)))

    def analysed(self, guarded: bool = True) -> tuple[int, ...]:
        """By arm. So few exclusions that they may be mere noise count as none."""
        least = SURELY_SOMEONE if guarded else 0
        gone = self.incomplete or (0,) * len(self.people)
        return tuple(max(n - m * (m >= least), 0) for n, m in zip(self.people, gone, strict=True))

    def restored(self, guarded: bool = True) -> tuple[int, ...]:
        """The arms in which people who lack the outcome are given a pseudo-outcome."""
        enough = (arm for arm, n in enumerate(self.analysed(guarded)) if n >= FEWEST_TO_STAND_IN)
        return tuple(enough) if self.lost and self.unobserved != () else ()

    def stood_in_for(self, guarded: bool = True) -> tuple[int, ...]:
        """By arm, how many such people there are."""
        counts, restored = self.unobserved or self.lost, self.restored(guarded)
        return tuple(counts[arm] if arm in restored else 0 for arm in range(len(self.people)))

    def everyone(self, guarded: bool = True) -> tuple[int, ...]:
        """By arm, the people who have an outcome or a pseudo-outcome."""
        more = self.stood_in_for(guarded)
        any_ = evident(more, guarded) > 0
        return tuple(
            n + max(m, 0) * any_ for n, m in zip(self.analysed(guarded), more, strict=True)
        )

    def weighting(self, guarded: bool = True) -> float:
        """How many of them a person with an outcome stands for, on average over those stood for.

        A plain mean would be too low for an arm that lost most of its people.
        """
        arms = list(zip(self.everyone(guarded), self.analysed(guarded), strict=True))
        squares = sum(whole**2 / max(seen, 1) for whole, seen in arms)
        return max(squares / max(sum(whole for whole, _ in arms), 1), 1)


def evident(counts: Iterable[int], guarded: bool = True) -> int:
    """The total of blurred counts, most of which may be zero, without what is mere noise."""
    counts = list(counts)
    if not guarded or sum(counts) >= SURELY_SOMEONE * math.sqrt(len(counts)):
        return sum(counts)
    return sum(count for count in counts if count >= SURELY_SOMEONE)


class Standing(Wire):
    policy: PolicyName
    members: tuple[str, ...]  # a digest of each analysis's sites, as this site's manifest has them
    trials: int  # at its site
    # These three are keyed by the digest of the rows.
    cohorts: dict[str, Overview] = {}
    absent: dict[str, Code] = {}
    uncollected: dict[str, tuple[str, ...]] = {}  # the variables that nobody in the trial has
    smallest_pool: int = 2
    harmonised: dict[str, Harmonisation] = {}  # by variable
