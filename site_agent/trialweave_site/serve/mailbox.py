"""Answering a request that came as a file. The steward reads the answer before it is sealed."""

from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from trialweave_protocol.charter import Letter
from trialweave_protocol.envelopes import Unreadable, fingerprint, seal, unseal
from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.keys import PrivateKeys
from trialweave_protocol.messages import Query, Reply, Statement
from trialweave_site.membership import joined
from trialweave_site.release.gate import Gate
from trialweave_site.release.review import code_of, decide
from trialweave_site.site import Site
from trialweave_tables.stored import read_stored

_APPROVE = "Run `trialweave-site check PLAN`, then `approve PLAN`, and answer again."
_CURES = {
    **dict.fromkeys([Code.NOT_APPROVED, Code.EXPIRED, Code.REVOKED, Code.DATA_CHANGED], _APPROVE),
    Code.SPENT: "Raise `budget` or `privacy_budget` in site.toml, or revoke another plan.",
    Code.OTHER_MANIFEST: "Get it from the operator, run `trialweave-site join`, and answer again.",
}


class Draft:
    """The gate's answers to one letter, held in the ledger until the steward has read them.

    The gate seals to its coordinator, so the steward stands in for that with a key of the moment.
    """

    def __init__(self, folder: Path, path: Path) -> None:
        letter = read_stored(Letter, path, "a request")
        self._site = site = replace(Site.open(folder, folder), review=True)
        manifest = joined(folder, site.name, site.keys).members
        if letter.site != site.name:
            raise InputError(f"{path} is for {letter.site!r}, and this site is {site.name!r}.")
        try:
            self._query = unseal(Query, letter.envelope, manifest.coordinator, site.keys)
        except Refusal as refusal:
            with site.ledger.transaction() as book:
                book.audit.append("refused", detail=f"{refusal.code}: {refusal.detail}")
            if isinstance(refusal, Unreadable):
                raise InputError(f"{path}: {refusal.detail}.") from None
            raise InputError(
                f"{path} is not a request from this federation's coordinator to this site. Get a "
                "fresh copy, and check that you have joined the current manifest."
            ) from None
        self._coordinator, self._mark = manifest.coordinator, fingerprint(letter.envelope)
        self._steward = PrivateKeys.generate()
        self._gate = Gate(site, manifest.model_copy(update={"coordinator": self._steward.public}))
        self._reply = self._ask()
        with site.ledger.transaction() as book:
            self.title = book.approvals()[self._query.contract].title
            held = {_place(statement): statement for statement in book.held()}
        self.statements = [held.get(_place(each), each) for each in self._reply.statements]
        self._codes = [code_of(each) for each in self.statements if _place(each) in held]

    def release(self, by: str) -> Letter:
        reply = self._reply
        if self._codes:
            decide(self._site.ledger, self._codes, [], by)
            reply = self._ask()
        addressed = reply.model_copy(update={"envelope": self._mark})
        envelope = seal(addressed, self._site.keys, self._coordinator)
        return Letter(format=1, site=self._site.name, envelope=envelope)

    def _ask(self) -> Reply:
        public = self._site.keys.public
        with threadpool_limits(1):
            sealed = self._gate.handle(seal(self._query, self._steward, public))
        reply = unseal(Reply, sealed, public, self._steward)
        if code := reply.refusal:
            cure = _CURES.get(code, "Ask the analyst for a fresh request.")
            raise InputError(
                f"Nothing was written for the plan with the code {self._query.contract[:12]}: "
                f"{code.meaning}. {cure}"
            )
        return reply


def _place(statement: Statement) -> tuple[str, str]:
    return statement.trial.label, statement.request
