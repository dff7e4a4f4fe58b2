"""Seals queries, has an exchange carry them, and checks what comes back."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from trialweave.exchange import Exchange
from trialweave_protocol.envelopes import fingerprint, seal, unseal
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.messages import Query, Reply

_ATTEMPTS = 3


@dataclass(frozen=True)
class Courier:
    exchange: Exchange
    keys: PrivateKeys
    manifest: Manifest

    def deliver(self, queries: Mapping[str, Query]) -> Iterator[tuple[str, Reply]]:
        """Yield each site's reply as it arrives. A silent site is never yielded."""
        for _ in range(_ATTEMPTS):
            if not queries:
                return
            sites = self.manifest.sites
            envelopes = {
                site: seal(query, self.keys, sites[site]) for site, query in queries.items()
            }
            again = {}
            for site, sealed in self.exchange.deliver(envelopes):
                # A site refuses an envelope that came twice or damaged, so it gets a fresh one.
                again[site] = queries[site]
                with suppress(Refusal):
                    reply = self._verified(site, sealed, envelopes[site], queries[site])
                    if reply.refusal not in (Code.REPLAYED, Code.BAD_MESSAGE):
                        del again[site]
                        yield site, reply
            queries = again

    def _verified(self, site: str, sealed: bytes, envelope: bytes, query: Query) -> Reply:
        reply = unseal(Reply, sealed, self.manifest.sites[site], self.keys)
        if reply.envelope != fingerprint(envelope):
            raise Refusal(Code.BAD_MESSAGE, "the reply is to another envelope")
        for statement in reply.statements:
            if (statement.trial.site, statement.contract) != (site, query.contract):
                raise Refusal(Code.BAD_MESSAGE, "a statement is of another site or plan")
            statement.verify(self.manifest)
        return reply
