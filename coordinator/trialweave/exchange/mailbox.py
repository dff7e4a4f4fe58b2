"""Requests and replies as files in a folder, for sites that are not attached to the link."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from trialweave.rounds.courier import addressed, hindrance, verified
from trialweave_protocol.charter import REPLY, REQUEST, Letter
from trialweave_protocol.errors import InputError, Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.messages import Query, Reply, fingerprint
from trialweave_tables.stored import read_stored, write_public

PAUSE_SECONDS = 0.2


class Mailbox:
    """A file's name follows from its query, so a later process finds the reply to an earlier one's.

    A reply counts if it answers the query, whichever envelope that came in: a journey can take
    days, and should not be wasted because the request was written again meanwhile.
    """

    def __init__(
        self,
        folder: Path,
        keys: PrivateKeys,
        manifest: Manifest,
        wait_seconds: float,
        signed: str = "",
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._keys, self._manifest = folder, keys, manifest
        self._wait_seconds, self._signed = wait_seconds, signed
        self._silences: dict[str, str] = {}

    def post(self, queries: Mapping[str, Query]) -> dict[str, Path]:
        """Write each request that is not there already."""
        requests = {site: self._path(site, query) for site, query in queries.items()}
        for site, request in requests.items():
            self._silences[site] = f"take {request} to it, and put its reply beside that file"
            if not request.exists():
                self._write(site, queries[site], request)
        return requests

    def deliver(self, queries: Mapping[str, Query]) -> Iterator[tuple[str, Reply]]:
        waiting, deadline = self.post(queries), time.monotonic() + self._wait_seconds
        while True:
            for site, request in list(waiting.items()):
                if reply := self._collect(site, queries[site], request):
                    yield site, reply
                    # The journal has the answers by now.
                    del waiting[site]
                    request.unlink(missing_ok=True)
                    request.with_suffix(REPLY).unlink(missing_ok=True)
            if not waiting or time.monotonic() >= deadline:
                return
            time.sleep(PAUSE_SECONDS)

    def why_silent(self, site: str) -> str | None:
        return self._silences.get(site)

    def _collect(self, site: str, query: Query, request: Path) -> Reply | None:
        path = request.with_suffix(REPLY)
        if not path.exists():
            return None
        try:
            letter = read_stored(Letter, path, "a reply")
            reply = verified(site, letter.envelope, query, self._keys, self._manifest)
        except InputError as error:
            self._silences[site] = str(error).removesuffix(".")
            return None
        except Refusal as refusal:
            self._silences[site] = f"{path}: {refusal.detail}"
            return None
        if code := hindrance(reply):
            self._silences[site] = f"{code.meaning}; {request} asks again"
            self._write(site, query, request)
            path.unlink(missing_ok=True)
            return None
        return reply

    def _write(self, site: str, query: Query, request: Path) -> None:
        envelope = addressed(site, query, self._keys, self._manifest, self._signed)
        write_public(request, Letter(format=1, site=site, envelope=envelope))

    def _path(self, site: str, query: Query) -> Path:
        # Keyed, so that a file's name does not let its carrier guess at the query.
        secret = self._keys.shared_with(self._manifest.sites[site])
        mark = fingerprint(secret + query.to_bytes())[:12]
        return self._folder / f"{quote(site, safe='')[:100]}-{mark}{REQUEST}"
