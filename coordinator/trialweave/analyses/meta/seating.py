"""Who answers a regression alone, who answers in the pool, and who is left out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialweave.analyses.federation import Federation
from trialweave.analyses.pools import Pool, regression_pool, too_few_named
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Failure
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.plan.meta import Regression
from trialweave_protocol.variables import Rows

POOL = "(pool)"


def name_of_sum(members: Sequence[str]) -> str:
    """Where the others have nobody to add, the sum is the anchor's own answer."""
    return members[0] if len(members) == 1 else POOL


@dataclass
class Seating:
    federation: Federation
    alone: list[str]
    left_out: dict[str, str]
    pool: Pool | None = None
    members: list[str] = field(default_factory=list)  # those of the pool's that have these rows
    withheld: Withheld = field(default_factory=Withheld)  # by the pool's anchor

    @property
    def pool_name(self) -> str:
        return name_of_sum(self.members)

    @property
    def pooled(self) -> dict[str, str]:
        """The name under which each trial that shares a sum with another is found."""
        return dict.fromkeys(self.members, POOL) if self.pool_name == POOL else {}

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        self.alone = [name for name in self.alone if name not in reasons]
        self.left_out = dict(sorted({**self.left_out, **reasons}.items()))

    def lose_pool(self, error: Exception) -> None:
        self.leave_out(dict.fromkeys(self.members, f"its pool failed ({error})"))
        self.pool, self.members = None, []

    def require_own_members(self, trials: int) -> None:
        if trials > len(self.members):
            raise Failure("the sum holds trials that are not in this analysis")

    def nobody_left(self) -> Failure:
        advice = "Fewer variables, a wider cohort or a commoner outcome may let trials take part."
        return nobody_left(
            self.left_out, advice * (Code.TOO_SMALL.meaning in self.left_out.values())
        )

    def sites(self) -> dict[str, Any]:
        """The fields of a result that name sites."""
        return {
            "sites_used": self.federation.sites_of([*self.alone, *self.members]),
            "sites_pooled": self.federation.sites_of(self.pooled),
            "sites_left_out": self.left_out,
        }


def seat(options: Regression, rows: Rows, federation: Federation) -> Seating:
    present, absent = federation.taking_part(rows, options.trial_sites)
    require_horizon(rows, present, federation)
    if POOL in present:
        raise Failure(f"The name {POOL} is kept for the small trials' pool. Rename that trial.")
    pool = regression_pool(federation)
    members = [name for name in present if pool and name in pool.members]
    if pool is None or not members:
        return Seating(federation, present, absent)
    withheld = federation.standings[pool.anchor].anchors.get(rows.digest())
    apart = options.small_sites == "leave-out" or too_few_named(
        pool, options.trial_sites, federation
    )
    if not apart and withheld is not None:
        alone = [name for name in present if name not in members]
        return Seating(federation, alone, absent, pool, members, withheld)
    # The plan's other regressions pool these trials, so they cannot answer this one alone.
    seating = Seating(federation, present, absent)
    # Only beside an analysis that takes no sum does the anchor keep its share apart.
    exempt = pool.anchor if apart else None
    seating.leave_out({name: Code.TOO_SMALL.meaning for name in members if name != exempt})
    return seating


def require_horizon(rows: Rows, trials: Iterable[str], federation: Federation) -> None:
    digest = rows.digest()
    reaches = {name: federation.standings[name].horizons.get(digest) for name in trials}
    if short := {name: reach for name, reach in reaches.items() if reach is not None}:
        usable = min(short.values())
        shorten = (
            f"Shorten it (horizon = {usable:g} is sure to do), or leave" if usable else "Leave"
        )
        raise Failure(
            f"The horizon of {rows.model.horizon:g} is beyond the follow-up of {', '.join(short)}. "
            f"{shorten} these trials out with `sites`."
        )
