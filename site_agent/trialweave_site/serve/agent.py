"""A deployed site's gate, kept in step with the steward's files."""

import logging
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from trialweave_protocol.charter import MANIFEST
from trialweave_protocol.errors import InputError, message_of
from trialweave_site.membership import UPDATE, in_force, joined, keep_update
from trialweave_site.release.gate import Gate
from trialweave_site.serve.health import CONTACT
from trialweave_site.settings import SETTINGS, Settings
from trialweave_site.site import Site, site_keys
from trialweave_tables.keyfiles import KEYS
from trialweave_tables.logs import log_as_json
from trialweave_tables.stored import stamps

logger = logging.getLogger(__name__)


class Agent:
    """Approvals and revocations are in the ledger, which the gate reads at every message."""

    def __init__(self, folder: Path, state: Path) -> None:
        """`folder` has site.toml, and `state` the keys, the ledger and the manifest."""
        self._folder, self._state = folder, state
        self._load()

    def handle(self, envelope: bytes) -> bytes:
        started = time.monotonic()
        try:
            if self._stamped(self._files) != self._stamps:
                self._load()
                logger.info("The site's files have changed, and were read again.")
            reply = self._gate.handle(envelope)
        except (InputError, OSError) as error:
            # These are about files and the ledger. The gate keeps those about rows to itself.
            logger.error("Nothing was sent. %s", message_of(error))
            raise
        seconds = round(time.monotonic() - started, 3)
        logger.info("Replied to a message.", {"bytes": len(reply), "seconds": seconds})
        return reply

    def _load(self) -> None:
        settings, self.keys = Settings.read(self._folder), site_keys(self._state)
        self.name, data = settings.name, settings.data
        self.charter = joined(self._state, self.name, self.keys)
        files = [self._folder / SETTINGS, self._state / KEYS, self._state / MANIFEST]
        files += [self._folder / source.file for source in (data, data.join) if source]
        # Taken before reading, so that an edit made meanwhile is seen next time.
        before = self._stamped(files)
        try:
            site = Site.open(self._folder, self._state)
        except InputError:
            # The message may quote a row, and a service's log often leaves the site.
            raise InputError(
                f"The data cannot be read as {SETTINGS} describes them. To see why, run: "
                "trialweave-site check PLAN"
            ) from None
        keep = partial(keep_update, self._state, self.charter)
        self._gate = Gate(site, in_force(self._state, self.charter), keep=keep)
        self._files, self._stamps = files, before

    def _stamped(self, files: list[Path]) -> list[tuple[int, ...]]:
        return stamps([*files, *self._state.glob(UPDATE)])


def serve(folder: Path, state: Path, relay: str | None) -> None:
    """Answer over the link, or at a local endpoint for a relay, until stopped."""
    agent, contact = Agent(folder, state), state / CONTACT

    def note_contact() -> None:
        # A full disk is the ledger's to report.
        with suppress(OSError):
            contact.touch()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        # One thread gives the same last digits on every exchange.
        with threadpool_limits(1):
            if relay is None:
                _attach(agent, note_contact)
            else:
                from trialweave_site.serve.endpoint import serve_endpoint

                log_as_json()
                serve_endpoint(relay, agent.handle, note_contact)
    except (SystemExit, KeyboardInterrupt):
        contact.unlink(missing_ok=True)
        logger.info("Stopped.")


def _attach(agent: Agent, note_contact: Callable[[], None]) -> None:
    name, keys, charter = agent.name, agent.keys, agent.charter
    if charter.link is None or name not in charter.nodes:
        raise InputError(
            f"{name!r} is enrolled to exchange files. Use `trialweave-site answer FILE`, or "
            "`serve --relay`, or ask the operator to enrol it for the link."
        )
    from trialweave_site.serve.flower import Attachment, serve_node

    log_as_json()
    address, authority = charter.link.address, charter.link.authority.encode()
    attachment = Attachment(address, authority, keys.node_key, note_contact=note_contact)
    serve_node(attachment, agent.handle)
