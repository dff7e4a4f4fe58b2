"""Who answers a regression alone, who answers in the pool, and who is left out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trialweave.analyses.federation import Federation
from trialweave.analyses.pools import Pool, regression_pool
from trialweave.analyses.steps import Failure
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.plan.meta import Regression
from trialweave_protocol.variables import Rows

POOL = "(pool)"


@dataclass
class Seating:
    federation: Federation
    alone: list[str]
    left_out: dict[str, str]
    pool: Pool | None = None
    members: list[str] = field(default_factory=list)  # those of the pool's that have these rows
    withheld: Withheld = field(default_factory=Withheld)  # by the pool's anchor

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        self.alone = [name for name in self.alone if name not in reasons]
        self.left_out = dict(sorted({**self.left_out, **reasons}.items()))

    def lose_pool(self, error: Exception) -> None:
        self.leave_out(dict.fromkeys(self.members, f"its pool failed ({error})"))
        self.pool, self.members = None, []

    def sites(self) -> dict[str, Any]:
        """The fields of a result that name sites."""
        return {
            "sites_used": self.federation.sites_of([*self.alone, *self.members]),
            "sites_pooled": self.federation.sites_of(self.members),
            "sites_left_out": self.left_out,
        }


def seat(options: Regression, rows: Rows, federation: Federation) -> Seating:
    present, absent = federation.taking_part(rows, options.trial_sites)
    require_horizon(rows, present, federation)
    pool = regression_pool(federation)
    if pool is None:
        return Seating(federation, present, absent)
    members = [name for name in present if name in pool.members]
    withheld = federation.standings[pool.anchor].anchors.get(rows.digest())
    if options.small_sites == "pool" and withheld is not None:
        alone = [name for name in present if name not in members]
        return Seating(federation, alone, absent, pool, members, withheld)
    # The plan's other regressions pool these trials, so they cannot answer this one alone.
    seating = Seating(federation, present, absent)
    seating.leave_out({name: Code.TOO_SMALL.meaning for name in members if name != pool.anchor})
    return seating


def require_horizon(rows: Rows, trials: Iterable[str], federation: Federation) -> None:
    digest = rows.digest()
    reaches = {name: federation.standings[name].horizons.get(digest) for name in trials}
    if short := {name: reach for name, reach in reaches.items() if reach is not None}:
        usable = min(short.values())
        shorten = f"Use horizon = {usable:g} or less, or leave" if usable else "Leave"
        raise Failure(
            f"The horizon of {rows.model.horizon:g} is beyond the follow-up of {', '.join(short)}. "
            f"{shorten} these trials out with `sites`."
        )
