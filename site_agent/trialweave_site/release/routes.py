"""Masked sums: who may be in one, and one route for each statistic.

Two sums that differ by a member reveal it, and so does a sum beside its other members' shares.
"""

from typing import Any

from pydantic import TypeAdapter

from trialweave_protocol.envelopes import read_repeated
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest
from trialweave_protocol.messages import Trial
from trialweave_protocol.operations.base import MaskedRequest, Request
from trialweave_protocol.operations.standing import STANDING, Standing, Withheld
from trialweave_protocol.variables import Rows
from trialweave_site.release.ledger import Book
from trialweave_site.release.study import Study

CLEAR = "clear"
_ANCHORED = "anchor of "
_ROSTER = TypeAdapter(tuple[Trial, ...])


def require_roster(request: MaskedRequest, member: Trial, study: Study, keys: Manifest) -> Withheld:
    """The terms that the anchor withholds, once it is known to be fit to hide this member."""
    anchor = request.anchor
    anchor.verify(keys)
    if (anchor.contract, anchor.operation) != (study.digest, STANDING):
        raise Refusal(Code.NOT_PERMITTED, "the anchor's standing is not for this plan")
    if member not in request.roster or anchor.trial not in request.roster:
        raise Refusal(Code.NOT_PERMITTED, "the roster lacks this trial or its anchor")
    read, fewest = contributors(request, study), study.site.smallest_pool
    # A pool of 2 asks only for an anchor, whose share is safe even where it stands alone.
    counted = read if member in read and fewest > 2 else request.roster
    if len(counted) < fewest:
        raise Refusal(Code.NOT_PERMITTED, f"a pool needs {fewest} trials here")
    standing = read_repeated(Standing, anchor.answer)
    if not standing.shelters(study.policy.name):
        raise Refusal(Code.NOT_PERMITTED, "the anchor's policy is looser than this site's")
    withheld = standing.anchors.get(request.rows.digest())
    if withheld is None:
        raise Refusal(Code.NOT_PERMITTED, "the anchor did not offer to anchor these rows")
    return withheld


def contributors(request: MaskedRequest, study: Study) -> tuple[Trial, ...]:
    """The members whose people the plan reads. The others add zeros, which hide nobody."""
    read = [permit.sites for permit in study.permits if permit.rows == request.rows]
    return tuple(each for each in request.roster if any(s.includes(each.site) for s in read))


def anchoring(request: Request[Any], member: Trial) -> bool:
    return isinstance(request, MaskedRequest) and request.anchor.trial == member


def across_plans(family: str, rows: Rows) -> str:
    return f"{family} of {rows.outcome.column.casefold() if rows.outcome else ''}"


def routes(request: Request[Any], member: Trial, study: Study) -> dict[str, str]:
    """The statistics that an answer would release, each with its route."""
    family = request.family
    if family:
        statistics = [f"{family} in {study.digest}", across_plans(family, request.rows)]
    else:
        name = request.statistic or request.operation
        statistics = [f"{name} of {request.rows.digest()} in {study.digest}"]
    if not isinstance(request, MaskedRequest):
        return dict.fromkeys(statistics, CLEAR)
    if not family:
        statistics.append(f"any sum over {request.rows.digest()} in {study.digest}")
    if anchoring(request, member) and study.anchor_holds_back:
        statistics = [_ANCHORED + statistic for statistic in statistics]
    return dict.fromkeys(statistics, _ROSTER.dump_json(request.roster).decode())


def require_same_routes(wanted: dict[str, str], label: str, book: Book) -> None:
    for statistic, route in wanted.items():
        taken = book.route(label, statistic)
        # An anchor that holds people back may answer alone too, but never under a second roster.
        other = book.route(label, _other_role(statistic)) if route != CLEAR else None
        if taken not in (None, route) or other not in (None, CLEAR, route):
            raise Refusal(Code.CONFLICT, "this statistic has left by another route or roster")


def earlier_routes(statistic: str, label: str, book: Book) -> tuple[bool, tuple[Trial, ...]]:
    """Whether a statistic has left in the clear, and the roster under which it has left masked."""
    taken = [book.route(label, each) for each in (statistic, _ANCHORED + statistic)]
    rosters = [_ROSTER.validate_json(route) for route in taken if route and route != CLEAR]
    return CLEAR in taken, rosters[0] if rosters else ()


def _other_role(statistic: str) -> str:
    plain = statistic.removeprefix(_ANCHORED)
    return _ANCHORED + statistic if plain == statistic else plain
