"""Masked sums, and the pool in which small trials take part in a plan's regressions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Failure, Steps, ask
from trialweave_protocol.layout import pooled_rows
from trialweave_protocol.masks import total
from trialweave_protocol.operations.base import MaskedRequest
from trialweave_protocol.operations.standing import Standing
from trialweave_protocol.permits import Sites
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class Pool:
    members: Sequence[str]
    anchor: str


def masked_sum(
    kind: type[MaskedRequest], pool: Pool, federation: Federation, **fields: Any
) -> Steps[Floats]:
    """The total of the members' shares. Without every one of them there is none."""
    request = kind(
        roster=tuple(federation.trials[name] for name in pool.members),
        anchor=federation.signed[pool.anchor],
        **fields,
    )
    shares = yield from ask(dict.fromkeys(pool.members, request))
    for name, reason in shares.reasons.items():
        raise Failure(f"a masked sum lacks the share of {name}: {reason}")
    return total([share.masked for share in shares.given.values()])


def widest_pool(federation: Federation, rows: Rows, present: Sequence[str]) -> Pool | None:
    """Every trial that will join. The anchor may hold a few people back, so it is a small one."""
    standings = federation.standings
    return sheltering_pool(federation, rows, present, present, lambda name, _: standings[name].size)


def sheltering_pool(
    federation: Federation,
    rows: Rows,
    needy: Sequence[str],
    candidates: Sequence[str],
    cost: Callable[[str, Sequence[str]], Any],
) -> Pool | None:
    """As many of the `needy` as will join, under one of the `candidates` as anchor.

    Of the candidates that shelter most, it is the one with the least `cost(anchor, sheltered)`.
    """
    standings, digest = federation.standings, rows.digest()
    anchors = [name for name in candidates if digest in standings[name].anchors]
    while anchors and needy:
        # Whom an anchor shelters depends on its policy alone.
        by_policy = {standings[name].policy: standings[name] for name in anchors}
        sheltered = {
            policy: [name for name in needy if standing.shelters(standings[name].policy)]
            for policy, standing in by_policy.items()
        }
        most = max(sheltered.values(), key=len)
        widest = (name for name in anchors if len(sheltered[standings[name].policy]) == len(most))
        anchor = min(widest, key=lambda name: cost(name, most))
        members = most if anchor in most else sorted([*most, anchor])
        shy = {name for name in members if standings[name].smallest_pool > len(members)}
        if not shy:
            return Pool(members, anchor)
        needy, anchors = ([name for name in each if name not in shy] for each in (needy, anchors))
    return None


def regression_pool(federation: Federation) -> Pool | None:
    """The plan's one pool. A second, with other members, could be subtracted from it."""
    pooled = pooled_rows(federation.contract.permits)
    willing = {
        name: standing
        for name, standing in federation.standings.items()
        if pooled.keys() - standing.absent.keys()
    }
    for standing in willing.values():
        if standing.earlier_pool:
            members = [name for name in willing if federation.trials[name] in standing.earlier_pool]
            # Only the earlier anchor can have answered alone, and only an anchor may have.
            alone = [name for name in members if willing[name].role == "alone"]
            anchor = _best_anchor({name: willing[name] for name in alone or members}, pooled)
            if anchor and len(members) == len(standing.earlier_pool):
                return Pool(members, anchor)
    return _new_pool({name: s for name, s in willing.items() if not s.earlier_pool}, pooled)


def too_few_named(pool: Pool, sites: Sites, federation: Federation) -> bool:
    """Whether an analysis's `sites` leave fewer members than one of them demands of a sum.

    The others would add zeros, which hide nobody. An anchor that serves several lists of sites
    holds people back from its shares, so it may answer this analysis alone.
    """
    named = [name for name in pool.members if sites.includes(federation.trials[name].site)]
    demanded = max((federation.standings[name].smallest_pool for name in named), default=0)
    # In an earlier plan it may have held nobody back. Then a share is all that it can still give.
    bound = named == [pool.anchor] and federation.standings[pool.anchor].earlier_pool
    return len(named) < demanded and not (bound and demanded == 2)


def _new_pool(willing: Mapping[str, Standing], pooled: Mapping[str, Rows]) -> Pool | None:
    anchor = _best_anchor(willing, pooled)
    if anchor is None:
        return None
    # A trial that could answer alone gains from the pool only if the anchor has its moderators.
    whole = not _lost_moderators(willing[anchor], pooled)
    roles = ("pooled", "either") if whole else ("pooled",)
    # A regression that the anchor does not cover is no reason to pool a trial in the others.
    covered = willing[anchor].anchors
    members = [
        name
        for name, standing in willing.items()
        if name == anchor
        or (
            any(standing.needs.get(rows) in roles for rows in covered)
            and willing[anchor].shelters(standing.policy)
        )
    ]
    if len(members) < 2:
        return None
    if shy := [name for name in members if willing[name].smallest_pool > len(members)]:
        return _new_pool({name: s for name, s in willing.items() if name not in shy}, pooled)
    return Pool(members, anchor)


def _best_anchor(candidates: Mapping[str, Standing], pooled: Mapping[str, Rows]) -> str | None:
    """The one that covers most, and then the smallest, since it stops counting as its own trial."""
    needy = {each.policy for each in candidates.values() if each.role != "alone"}

    def cost(name: str) -> tuple[int, ...]:
        standing = candidates[name]
        offers = [standing.anchors[rows] for rows in pooled if rows in standing.anchors]
        withheld = sum(len(offer.main) + len(offer.interactions) for offer in offers)
        unsheltered = sum(not standing.shelters(policy) for policy in needy)
        lost = _lost_moderators(standing, pooled)
        return -len(offers), unsheltered, lost, withheld, standing.size

    offering = [name for name, s in candidates.items() if pooled.keys() & s.anchors.keys()]
    return min(offering, key=cost, default=None)


def _lost_moderators(anchor: Standing, pooled: Mapping[str, Rows]) -> int:
    return sum(
        len(anchor.anchors[digest].lost_moderators(rows))
        for digest, rows in pooled.items()
        if digest in anchor.anchors
    )
