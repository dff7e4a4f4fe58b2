"""A run's way to deployed sites: over the link for some, through the mailbox for the others."""

import logging
import math
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trialweave.deployment.folder import link_of, read_coordinator
from trialweave.exchange import require_named_sites
from trialweave.exchange.mailbox import Mailbox
from trialweave.rounds.courier import Carrier, Courier
from trialweave.rounds.journal import Journal
from trialweave_protocol.charter import Charter
from trialweave_protocol.errors import Code, InputError
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.messages import Query, Reply
from trialweave_protocol.plan import Plan

if TYPE_CHECKING:
    from trialweave.exchange.grid import Access
    from trialweave.exchange.remote import RemoteExchange

ABSENCE_SECONDS = 60.0
NOTICE_SECONDS = 10.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Routes:
    courier: Courier | None
    exchange: "RemoteExchange | None"
    mailbox: Mailbox | None
    by_mail: Collection[str]

    def deliver(self, queries: Mapping[str, Query]) -> Iterator[tuple[str, Reply]]:
        letters = {site: query for site, query in queries.items() if site in self.by_mail}
        messages = {site: query for site, query in queries.items() if site not in letters}
        with _naming(set(queries)) as awaited:
            for site, reply in self._replies(letters, messages):
                awaited.discard(site)
                yield site, reply

    def _replies(
        self, letters: Mapping[str, Query], messages: Mapping[str, Query]
    ) -> Iterator[tuple[str, Reply]]:
        # Letters take longest, so they set out first.
        if self.mailbox:
            self.mailbox.post(letters)
        if self.courier:
            yield from self.courier.deliver(messages)
        if self.mailbox:
            yield from self.mailbox.deliver(letters)

    def why_silent(self, site: str) -> str | None:
        if self.mailbox and site in self.by_mail:
            return self.mailbox.why_silent(site)
        assert self.courier
        assert self.exchange
        return self.courier.why_silent(site) or self.exchange.silences.get(site)


@contextmanager
def _naming(awaited: set[str]) -> Iterator[set[str]]:
    """Say who is still awaited, at doubling intervals."""
    done = threading.Event()

    def notify() -> None:
        pause = NOTICE_SECONDS
        while not done.wait(pause):
            logger.warning("Still waiting for %s.", ", ".join(sorted(awaited)))
            pause *= 2

    threading.Thread(target=notify, daemon=True).start()
    try:
        yield awaited
    finally:
        done.set()


@contextmanager
def open_federation(
    folder: Path, mailbox: Path | None, wait: float | None, plan: Plan, journal: Journal
) -> Iterator[Carrier]:
    """Start the journal if it is new, and give the way to the sites that the plan concerns."""
    if wait is not None and not 0 < wait < math.inf:
        raise InputError("The wait must be a number of seconds above zero.")
    charter, keys = read_coordinator(folder)
    sites = _sites_of(plan, charter.members, journal)
    by_mail = [site for site in sites if site not in charter.nodes]
    if by_mail and mailbox is None:
        raise InputError(f"Give --mailbox DIR, for the files of {', '.join(by_mail)}.")
    with ExitStack() as stack:
        courier = exchange = letters = None
        if by_mail and mailbox:
            letters = Mailbox(mailbox, keys, charter.members, wait or 0.0, _signed(charter))
        if nodes := {site: charter.nodes[site] for site in sites if site in charter.nodes}:
            exchange = stack.enter_context(closing(_remote(charter, keys, nodes, wait)))
            courier = Courier(exchange, keys, charter.members, _signed(charter))
        if not journal.started:
            journal.start(plan, charter.members)
        yield _Routes(courier, exchange, letters, by_mail)


def send_manifest(folder: Path, wait: float) -> dict[str, str | None]:
    """Send it to the link's sites. For each site: None if it has the manifest, or else why not."""
    charter, keys = read_coordinator(folder)
    by_mail = "it exchanges files, so the next run's first request brings it"
    outcomes: dict[str, str | None] = dict.fromkeys(charter.members.sites, by_mail)
    if charter.nodes:
        query = Query(contract="", revision=charter.members.revision)
        with closing(_remote(charter, keys, charter.nodes, wait)) as exchange:
            courier = Courier(exchange, keys, charter.members, _signed(charter))
            routes = _Routes(courier, exchange, None, ())
            replies = dict(routes.deliver(dict.fromkeys(charter.nodes, query)))
            outcomes |= {site: routes.why_silent(site) or "no answer" for site in charter.nodes}
        for site, reply in replies.items():
            has_it = reply.refusal in (None, Code.OTHER_MANIFEST)
            outcomes[site] = None if has_it else "it has joined a later manifest than this one"
    return outcomes


def _signed(charter: Charter) -> str:
    return charter.to_bytes().decode() if charter.signature else ""


def access_to(charter: Charter, keys: PrivateKeys) -> "Access":
    from trialweave.exchange.grid import Access

    link = link_of(charter)
    return Access(link.address, link.authority.encode(), keys.link_token)


def _remote(
    charter: Charter, keys: PrivateKeys, nodes: Mapping[str, str], wait: float | None
) -> "RemoteExchange":
    # A run by mailbox alone does not pay for importing Flower.
    from trialweave.exchange.flower import WAIT_SECONDS
    from trialweave.exchange.remote import RemoteExchange

    access = access_to(charter, keys)
    return RemoteExchange(access, nodes, wait or WAIT_SECONDS, wait or ABSENCE_SECONDS)


def _sites_of(plan: Plan, manifest: Manifest, journal: Journal) -> list[str]:
    """A run keeps the sites that it started with, whoever has joined since."""
    started = journal.manifest() if journal.started else manifest
    contract = journal.contract() if journal.started else plan.contract()
    if not started.sites:
        raise InputError("The federation has no sites yet. Run: trialweave federation add")
    require_named_sites(plan, started.sites)
    sites = [site for site in started.sites if contract.permits_of(site)]
    if changed := [site for site in sites if manifest.sites.get(site) != started.sites[site]]:
        raise InputError(
            f"{journal.folder.parent} holds a run with {', '.join(changed)}, since removed from "
            "this federation or given other keys. Use a new output folder."
        )
    return sites
