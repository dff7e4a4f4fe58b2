"""Answering a request that came as a file. The steward reads the answer before it is sealed."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from trialweave_protocol.charter import Letter
from trialweave_protocol.envelopes import Unreadable, mark_of, seal, unseal, unseal_query
from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.keys import OPERATOR, PrivateKeys
from trialweave_protocol.messages import Reply, Statement
from trialweave_site.membership import in_force, joined, keep_update
from trialweave_site.plans import NEED_APPROVAL
from trialweave_site.release.gate import Gate
from trialweave_site.release.ledger import LedgerTransaction
from trialweave_site.release.review import code_of, decide
from trialweave_site.site import Site
from trialweave_site.views.answers import shown
from trialweave_tables.stored import read_stored

_APPROVE = "With that code as PLAN, run `trialweave-site check PLAN`, then `approve PLAN`."
_CURES = {
    **dict.fromkeys([*NEED_APPROVAL, Code.REVOKED], _APPROVE),
    Code.SPENT: "Raise `budget` or `privacy_budget` in site.toml, or revoke another plan.",
    Code.OTHER_MANIFEST: "Run `trialweave-site join`, or join under Federation, and answer again.",
}
_STALLS = Code.USED_UP, Code.SPENT, Code.OTHER_DATA


class Unanswered(InputError):
    def __init__(self, plan: str, code: Code, letter: Letter) -> None:
        """`letter` is the reply that would tell the analyst why."""
        cure = _CURES.get(code, "Ask the analyst for a fresh request.")
        super().__init__(
            f"Nothing was written for the plan with the code {plan[:12]}: {code.meaning}. {cure}"
        )
        self.plan, self.code, self.letter = plan, code, letter
        self.needs_approval = code in (*NEED_APPROVAL, Code.REVOKED)


class Draft:
    """The gate's answers to one letter, held in the ledger until the steward has read them.

    The gate seals to its coordinator, so the steward stands in for that with a key of the moment.
    """

    def __init__(self, folder: Path, path: Path) -> None:
        letter = read_stored(Letter, path, "a request")
        self._site = site = replace(Site.open(folder, folder), review=True)
        charter = joined(folder, site.name, site.keys)
        manifest = in_force(folder, charter)
        if letter.site != site.name:
            raise InputError(f"{path} is for {letter.site!r}, and this site is {site.name!r}.")
        try:
            self.analyst, self._query = unseal_query(letter.envelope, manifest, site.keys)
        except Refusal as refusal:
            with site.ledger.transaction() as transaction:
                transaction.audit.append("refused", detail=f"{refusal.code}: {refusal.detail}")
            if isinstance(refusal, Unreadable):
                raise InputError(f"{path}: {refusal.detail}.") from None
            raise InputError(
                f"{path} is not a request from this federation's coordinator, or a current "
                "analyst, to this site. Get a fresh copy, and check that you have joined the "
                "current manifest."
            ) from None
        self._asker, self.mark = manifest.askers[self.analyst], mark_of(letter.envelope)
        self._steward = PrivateKeys.generate()
        own = self._steward.public
        stand_in = (
            {"coordinator": own} if self.analyst == OPERATOR else {"analysts": {self.analyst: own}}
        )
        keep = partial(keep_update, folder, charter)
        self._gate = Gate(site, manifest.model_copy(update=stand_in), keep=keep)
        self._reply = self._ask()
        with site.ledger.transaction() as transaction:
            held = transaction.held()
            statements = [_held_for(each, transaction, held) for each in self._reply.statements]
            self.answers = shown(statements, transaction)
        self.codes = [code_of(each) for each in statements if each in held]

    def release(self, by: str, refuse: Collection[str] = ()) -> Letter:
        """The reply, with every held answer but those whose codes are in `refuse`."""
        reply = self._reply
        if self.codes or refuse:
            release = [code for code in self.codes if code not in refuse]
            decide(self._site.ledger, release, list(refuse), by)
            reply = self._ask()
        return self._letter(reply)

    def _letter(self, reply: Reply) -> Letter:
        addressed = reply.model_copy(update={"envelope": self.mark})
        envelope = seal(addressed, self._site.keys, self._asker)
        return Letter(format=1, site=self._site.name, envelope=envelope)

    def _ask(self) -> Reply:
        public = self._site.keys.public
        with threadpool_limits(1):
            sealed = self._gate.handle(seal(self._query, self._steward, public))
        reply = unseal(Reply, sealed, public, self._steward)
        # No answer of a run's is worth reading while the site must first put something right.
        stalled = (each.refusal for each in reply.statements if each.refusal in _STALLS)
        if code := reply.refusal or next(stalled, None):
            why = Reply(envelope=self.mark, refusal=code)
            raise Unanswered(self._query.contract, code, self._letter(why))
        return reply


def _held_for(sent: Statement, transaction: LedgerTransaction, held: list[Statement]) -> Statement:
    """The answer behind a "held". It may have been stored under an earlier plan."""

    def reads(statement: Statement) -> set[str]:
        permits = transaction.contract(statement.contract).permits_of(sent.trial.site)
        return {permit.rows.digest() for permit in permits}

    if sent.refusal != Code.HELD:
        return sent
    alike = [each for each in held if (each.trial, each.request) == (sent.trial, sent.request)]
    # A standing names no request, so every plan's looks alike.
    alike = [each for each in alike if sent.request or reads(each) == reads(sent)]
    return alike[-1] if alike else sent
