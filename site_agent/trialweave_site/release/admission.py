"""The way in: whether a request is one that the approved plan allows now."""

import json
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import RLock
from typing import Any, TypeVar, cast

from trialweave_numerics.derivations import derive
from trialweave_protocol.envelopes import most_evidence, read_repeated
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest
from trialweave_protocol.messages import Call, Query, Statement, statements_in
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.base import MOST_SUMMED, FixedRequest, Request, SteeredRequest
from trialweave_protocol.operations.standing import STANDING
from trialweave_protocol.permits import Contract, Permit
from trialweave_protocol.record import Record
from trialweave_protocol.roster import Roster
from trialweave_protocol.wire import close
from trialweave_site.release.study import Study

_MOST_KEPT = 12

Checked = TypeVar("Checked")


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
    enclosures = _Enclosures(study.contract, manifest, query)
    roster = enclosures.roster()
    _require_own_standings(roster, study, call.analysis)
    if call.epoch != roster.epoch(call.analysis):
        raise _forbidden("the epoch is not that of the standings")
    checks = site in roster.witnesses(permit) or not permit.masked
    if isinstance(request, FixedRequest) and request.derived and checks:
        record = enclosures.record(call)
        try:
            expected = derive(record, permit, request.step)
        except (ArithmeticError, LookupError, ValueError) as error:
            raise _forbidden(f"no request follows from the signed answers ({error})") from None
        parsed = (json.loads(each.to_bytes()) for each in (expected, request))
        if expected.digest() != request.digest() and not close(*parsed):
            raise _forbidden("the request does not follow from the signed answers")
    return Admitted(request, permit, roster)


def _require_own_standings(roster: Roster, study: Study, analysis: str) -> None:
    """The roster has every site that this one expects, and this site's data as they are now."""
    own = {name: roster.trials[name].label for name in roster.at_site.get(study.site.name, ())}
    standings = {label: roster.standings[n] for n, label in own.items() if n in roster.standings}
    members = roster.members(analysis)
    if not standings or any(members not in each.members for each in standings.values()):
        raise _forbidden("the standings are not those of all the analysis's sites")
    for label, standing in standings.items():
        now = study.trials.get(label, {})
        same = all(r in now and now[r].overview == each for r, each in standing.cohorts.items())
        if not same or standing.policy != study.policy.name:
            raise Refusal(Code.OTHER_DATA)


@dataclass(frozen=True)
class _Enclosures:
    """The signed statements that came with a query."""

    contract: Contract
    manifest: Manifest
    query: Query

    def roster(self) -> Roster:
        return self._once("", (), self._roster)

    def record(self, call: Call) -> Record:
        def read() -> Record:
            return Record(self.roster(), call.analysis, self._verified(*call.evidence))

        return self._once(call.analysis, call.evidence, read)

    def _roster(self) -> Roster:
        statements = self._verified(*filter(None, [self.query.standings]))
        final = None, Code.DECLINED, Code.TOO_FEW_SITES
        if any(each.operation != STANDING or each.refusal not in final for each in statements):
            raise _forbidden("the roster holds something other than standings")
        roster = Roster(self.contract, statements)
        listed = Counter(each.trial.site for each in statements)
        whole = all(listed[roster.trials[n].site] == s.trials for n, s in roster.standings.items())
        if not whole or len(roster.trials) < len(statements):
            raise _forbidden("the roster must have each trial once")
        return roster

    def _verified(self, *names: str) -> list[Statement]:
        try:
            lists = [statements_in(self.query.enclosures[name]) for name in dict.fromkeys(names)]
        except ValueError:
            raise Refusal(Code.BAD_MESSAGE, "not a list of statements") from None
        statements = [statement for each in lists for statement in each]
        for each in statements:
            each.verify(self.manifest)
            if each.contract != self.contract.digest():
                raise _forbidden("a statement is for another plan")
        return statements

    def _once(
        self, analysis: str, evidence: tuple[str, ...], read: Callable[[], Checked]
    ) -> Checked:
        """Calls share their enclosures, and so do the simulated sites of a process.

        What is read takes several times its text, so no more is kept than one message can bring.
        """
        context = self.contract.digest(), self.manifest.digest(), self.query.standings
        key = context, read.__name__, analysis, evidence
        with _keeping:
            if (found := _kept.pop(key, None)) is None:
                size = sum(len(self.query.enclosures[name]) for name in set(evidence))
                # Before the new one is read, or both would be in memory.
                while _kept and (
                    len(_kept) >= _MOST_KEPT
                    or sum(each for _, each in _kept.values()) + size > most_evidence()
                ):
                    del _kept[next(iter(_kept))]
                found = read(), size
            _kept[key] = found
        return cast(Checked, found[0])


_kept: dict[Hashable, tuple[object, int]] = {}  # with its length as text; the last used comes last
_keeping = RLock()


def _forbidden(detail: str) -> Refusal:
    return Refusal(Code.NOT_PERMITTED, detail)
