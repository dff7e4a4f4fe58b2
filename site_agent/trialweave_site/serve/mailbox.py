"""Answering a request that came as a file. The steward reads the answer before it is sealed."""

from collections.abc import Collection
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
from trialweave_site.release.ledger import Book
from trialweave_site.release.review import code_of, decide
from trialweave_site.site import Site
from trialweave_site.views.answers import shown
from trialweave_tables.stored import read_stored

_APPROVE = "With that code as PLAN, run `trialweave-site check PLAN`, then `approve PLAN`."
_CURES = {
    **dict.fromkeys([Code.NOT_APPROVED, Code.EXPIRED, Code.REVOKED, Code.DATA_CHANGED], _APPROVE),
    Code.SPENT: "Raise `budget` or `privacy_budget` in site.toml, or revoke another plan.",
    Code.OTHER_MANIFEST: "Get it from the operator, run `trialweave-site join`, and answer again.",
}


class Unanswered(InputError):
    def __init__(self, plan: str, code: Code) -> None:
        cure = _CURES.get(code, "Ask the analyst for a fresh request.")
        super().__init__(
            f"Nothing was written for the plan with the code {plan[:12]}: {code.meaning}. {cure}"
        )
        self.plan, self.needs_approval = plan, cure == _APPROVE or code == Code.SPENT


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
        self._coordinator, self.mark = manifest.coordinator, fingerprint(letter.envelope)
        self._steward = PrivateKeys.generate()
        self._gate = Gate(site, manifest.model_copy(update={"coordinator": self._steward.public}))
        self._reply = self._ask()
        with site.ledger.transaction() as book:
            held = book.held()
            statements = [_held_for(each, book, held) for each in self._reply.statements]
            self.answers = shown(statements, book)
        self.codes = [code_of(each) for each in statements if each in held]

    def release(self, by: str, refuse: Collection[str] = ()) -> Letter:
        """The reply, with every held answer but those whose codes are in `refuse`."""
        reply = self._reply
        if self.codes or refuse:
            release = [code for code in self.codes if code not in refuse]
            decide(self._site.ledger, release, list(refuse), by)
            reply = self._ask()
        addressed = reply.model_copy(update={"envelope": self.mark})
        envelope = seal(addressed, self._site.keys, self._coordinator)
        return Letter(format=1, site=self._site.name, envelope=envelope)

    def _ask(self) -> Reply:
        public = self._site.keys.public
        with threadpool_limits(1):
            sealed = self._gate.handle(seal(self._query, self._steward, public))
        reply = unseal(Reply, sealed, public, self._steward)
        if code := reply.refusal:
            raise Unanswered(self._query.contract, code)
        return reply


def _held_for(sent: Statement, book: Book, held: list[Statement]) -> Statement:
    """The answer behind a "held". It may have been stored under an earlier plan."""

    def reads(statement: Statement) -> set[str]:
        permits = book.contract(statement.contract).permits_of(sent.trial.site)
        return {permit.rows.digest() for permit in permits}

    if sent.refusal != Code.HELD:
        return sent
    alike = [each for each in held if (each.trial, each.request) == (sent.trial, sent.request)]
    # A standing names no request, so every plan's looks alike.
    alike = [each for each in alike if sent.request or reads(each) == reads(sent)]
    return alike[-1] if alike else sent
