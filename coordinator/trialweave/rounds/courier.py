"""Seals queries, has an exchange carry them, and checks what comes back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from trialweave.exchange import Exchange
from trialweave_protocol.envelopes import Unreadable, mark_of, require_size, seal, unseal
from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.messages import Query, Reply

_ATTEMPTS = 5
_PASSING = Code.HELD, Code.SPENT, Code.USED_UP, Code.OTHER_DATA


class Carrier(Protocol):
    def deliver(self, queries: Mapping[str, Query]) -> Iterator[tuple[str, Reply]]:
        """Yield each site's verified reply as it arrives. A silent site is never yielded."""
        ...

    def why_silent(self, site: str) -> str | None: ...


@dataclass(frozen=True)
class Courier:
    exchange: Exchange
    keys: PrivateKeys
    manifest: Manifest
    signed: str = ""  # the manifest as the operator signed it
    _rejections: dict[str, str] = field(default_factory=dict)

    def deliver(self, queries: Mapping[str, Query]) -> Iterator[tuple[str, Reply]]:
        for _ in range(_ATTEMPTS):
            if not queries:
                return
            envelopes = _Envelopes(self, queries)
            for site in queries:
                self._rejections.pop(site, None)
            again = {}
            for site, sealed in self.exchange.deliver(envelopes):
                mark = envelopes.answered(site)
                try:
                    reply = verified(site, sealed, queries[site], self.keys, self.manifest)
                    if reply.envelope != mark:
                        raise Refusal(Code.BAD_MESSAGE, "its reply is to another envelope")
                    if reply.refusal in (Code.REPLAYED, Code.BAD_MESSAGE):
                        raise Refusal(reply.refusal)
                except Unreadable as refusal:
                    self._rejections[site] = refusal.detail
                except Refusal as refusal:
                    # A site refuses an envelope that came twice or damaged, so it gets a fresh one.
                    again[site], self._rejections[site] = queries[site], refusal.detail
                else:
                    yield site, reply
            queries = again

    def why_silent(self, site: str) -> str | None:
        return self._rejections.get(site)


class _Envelopes(Mapping[str, bytes]):
    """Each is sealed when it is wanted, and let go once answered. All at once can be gigabytes."""

    def __init__(self, courier: Courier, queries: Mapping[str, Query]) -> None:
        self._sender, self._queries = (courier.keys, courier.manifest, courier.signed), queries
        self._sealed: dict[str, bytes] = {}
        self._marks: dict[str, str] = {}

    def __getitem__(self, site: str) -> bytes:
        if site not in self._sealed:
            self._sealed[site] = envelope = addressed(site, self._queries[site], *self._sender)
            self._marks[site] = mark_of(envelope)
        return self._sealed[site]

    def __contains__(self, site: object) -> bool:
        return site in self._queries

    def __iter__(self) -> Iterator[str]:
        return iter(self._queries)

    def __len__(self) -> int:
        return len(self._queries)

    def answered(self, site: str) -> str | None:
        """The mark of its envelope."""
        self._sealed.pop(site, None)
        return self._marks.get(site)


def addressed(
    site: str, query: Query, keys: PrivateKeys, manifest: Manifest, signed: str = ""
) -> bytes:
    """The query in an envelope that the site will accept. A run's first brings the manifest."""
    if signed and not query.calls:
        query = query.model_copy(update={"manifest": signed})
    envelope = seal(query, keys, manifest.sites[site])
    try:
        require_size(envelope)
    except Unreadable as refusal:
        raise InputError(f"Nothing can be sent to {site}: {refusal.detail}.") from None
    return envelope


def verified(
    site: str, sealed: bytes, query: Query, keys: PrivateKeys, manifest: Manifest
) -> Reply:
    """The site's reply to this query. A refusal's detail tells the analyst what is wrong."""
    try:
        reply = unseal(Reply, sealed, manifest.sites[site], keys)
    except Unreadable:
        raise
    except Refusal:
        problem = "its reply is damaged, or it has not joined the current manifest"
        if keys.public != manifest.coordinator:
            problem += ", or the operator has revoked this analyst"
        raise Refusal(Code.BAD_MESSAGE, problem) from None
    if not _fits(reply, query, site):
        raise Refusal(Code.BAD_MESSAGE, "its reply is to another request")
    for statement in reply.statements:
        try:
            statement.verify(manifest)
        except Refusal:
            raise Refusal(Code.BAD_MESSAGE, "an answer in its reply is not signed by it") from None
    return reply


def _fits(reply: Reply, query: Query, site: str) -> bool:
    """Whether it refuses the query, gives standings first, or answers the first calls in order."""
    statements = reply.statements
    if not query.contract:
        return not statements
    # A site that said nothing would otherwise drop out of the results unseen.
    if bool(reply.refusal) == bool(statements):
        return False
    if any((each.trial.site, each.contract) != (site, query.contract) for each in statements):
        return False
    if not query.calls:
        return not statements or not statements[0].request
    asked = [(call.label, call.fingerprint) for call in query.calls[: len(statements)]]
    return asked == [(each.trial.label, each.request) for each in statements]


def hindrance(reply: Reply) -> Code | None:
    """What the site must put right, or its steward decide, before it is asked again."""
    codes = (statement.refusal for statement in reply.statements)
    return next((code for code in codes if code in _PASSING), reply.refusal)
