"""The way in: whether a request is one that the approved plan allows now."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import Any

from trialweave_numerics.derivations import derive
from trialweave_protocol.envelopes import most_evidence, read_repeated
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest
from trialweave_protocol.messages import Call, Query, Statement, unlisted
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.base import MOST_SUMMED, FixedRequest, Request, SteeredRequest
from trialweave_protocol.operations.standing import STANDING
from trialweave_protocol.permits import Contract, Permit
from trialweave_protocol.record import Record
from trialweave_protocol.roster import Roster, members_digest
from trialweave_protocol.wire import close
from trialweave_site.release.study import Study

_MOST_RECORDS = 8


@dataclass(frozen=True)
class Admitted:
    request: Request[Any]
    permit: Permit
    roster: Roster | None = None  # none for an answer that follows from the plan alone


def admit(call: Call, query: Query, study: Study, manifest: Manifest) -> Admitted:
    """None of these refusals depends on the rows, beyond what the standing has released."""
    if call.operation not in requests():
        raise _forbidden("an unknown operation")
    request, site = read_repeated(requests()[call.operation], call.request), study.site.name
    permits = (each for each in study.permits if each.analysis == call.analysis)
    permit = next((each for each in permits if each.allows(request)), None)
    if permit is None or call.label not in ([""] if request.masked else study.trials):
        raise _forbidden("no permit covers this operation on these rows")
    if isinstance(request, SteeredRequest) and request.width > MOST_SUMMED:
        raise _forbidden(f"a sum has {MOST_SUMMED} figures at most")
    if permit.opens:
        if call.epoch:
            raise _forbidden("an answer that follows from the plan has no epoch")
        return Admitted(request, permit)
    context = _Context(study.contract, manifest)
    roster = _roster(context, query.standings)
    _require_own_standings(roster, study, call.analysis)
    if call.epoch != roster.epoch(call.analysis):
        raise _forbidden("the epoch is not that of the standings")
    checks = site in roster.witnesses(permit) or not permit.masked
    if isinstance(request, FixedRequest) and request.derived and checks:
        record = _record(context, query, call)
        try:
            expected = derive(record, permit, request.step)
        except (ArithmeticError, LookupError, ValueError) as error:
            raise _forbidden(f"no request follows from the signed answers ({error})") from None
        texts = expected.to_bytes(), request.to_bytes()
        if texts[0] != texts[1] and not close(*map(json.loads, texts)):
            raise _forbidden("the request does not follow from the signed answers")
    return Admitted(request, permit, roster)


def _require_own_standings(roster: Roster, study: Study, analysis: str) -> None:
    """The roster has every site that this one expects, and this site's data as they are now."""
    own = {n: t.label for n, t in roster.trials.items() if t.site == study.site.name}
    standings = {label: roster.standings[n] for n, label in own.items() if n in roster.standings}
    members = members_digest(study.contract, analysis, roster.sites_of(roster.trials))
    if not standings or any(members not in each.members for each in standings.values()):
        raise _forbidden("the standings are not those of all the analysis's sites")
    for label, standing in standings.items():
        now = study.trials.get(label, {})
        same = all(r in now and now[r].overview == each for r, each in standing.cohorts.items())
        if not same or standing.policy != study.policy.name:
            raise Refusal(Code.OTHER_DATA)


@dataclass(frozen=True, eq=False)
class _Context:
    """Simulated sites share a process, and so need check the same signatures only once."""

    contract: Contract
    manifest: Manifest

    def __hash__(self) -> int:
        return hash((self.contract.digest(), self.manifest.digest()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Context) and all(
            getattr(self, name).digest() == getattr(other, name).digest() for name in vars(self)
        )

    def verified(self, text: str) -> list[Statement]:
        try:
            statements = unlisted(text)
        except ValueError:
            raise Refusal(Code.BAD_MESSAGE, "not a list of statements") from None
        for each in statements:
            each.verify(self.manifest)
            if each.contract != self.contract.digest():
                raise _forbidden("a statement is for another plan")
        return statements


@lru_cache(maxsize=4)
def _roster(context: _Context, standings: str) -> Roster:
    statements = context.verified(standings)
    final = None, Code.DECLINED, Code.TOO_FEW_SITES
    if any(each.operation != STANDING or each.refusal not in final for each in statements):
        raise _forbidden("the roster holds something other than standings")
    roster, listed = Roster(context.contract, statements), Counter(s.trial.site for s in statements)
    whole = all(listed[roster.trials[n].site] == s.trials for n, s in roster.standings.items())
    if not whole or len(roster.trials) < len(statements):
        raise _forbidden("the roster must have each trial once")
    return roster


# With the length of its evidence. The last used comes last.
_records: dict[tuple[_Context, str, str, bytes | None], tuple[Record, int]] = {}
_keeping = Lock()


def _record(context: _Context, query: Query, call: Call) -> Record:
    """Records take several times their text, so no more are kept than one message can bring."""
    evidence = query.evidence.get(call.evidence, "")
    key = context, query.standings, call.analysis, query.evidence_digests.get(call.evidence)
    with _keeping:
        found = _records.pop(key, None)
        # Before the new one is read, or both would be in memory.
        while _records and (
            len(_records) >= _MOST_RECORDS
            or sum(size for _, size in _records.values()) + len(evidence) > most_evidence()
        ):
            del _records[next(iter(_records))]
        if found is None:
            roster = _roster(context, query.standings)
            found = Record(roster, call.analysis, context.verified(evidence)), len(evidence)
        _records[key] = found
    return found[0]


def _forbidden(detail: str) -> Refusal:
    return Refusal(Code.NOT_PERMITTED, detail)
