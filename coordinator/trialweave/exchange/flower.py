"""The exchange over a Flower `Grid`: bounded waits and resends on top of at-most-once delivery."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trialweave.exchange.grid import is_from_link, new_message
from trialweave_protocol.flower import LARGEST_PAYLOAD, payload_of

if TYPE_CHECKING:
    from flwr.app import Message
    from flwr.serverapp import Grid

WAIT_SECONDS = 1800.0
RESEND_SECONDS = 120.0
PAUSE_SECONDS = 0.2
# Flower judges a message's age by the link's clock, which may be ahead of the analyst's.
CLOCK_MARGIN_SECONDS = 300.0
# Flower's metadata for one message is well under this.
OVERHEAD_BYTES = 1024

logger = logging.getLogger(__name__)


@dataclass
class _Parcel:
    """One site's message in one delivery."""

    site: str
    payload: bytes
    patience: float
    due: float = 0.0


class FlowerExchange:
    """Carries bytes to enrolled nodes and back.

    Parameters
    ----------
    node_ids
        Each site's node, as `enrol` returned it.
    wait_seconds
        How long one delivery waits for its replies.
    resend_seconds
        The silence after which a message is sent again, doubling each time. A message that was
        in a site's hands when it restarted is lost without notice.
    departed
        Names the sites that are known never to answer, so that nobody waits for them.
    """

    def __init__(
        self,
        grid: "Grid",
        node_ids: Mapping[str, int],
        *,
        wait_seconds: float = WAIT_SECONDS,
        resend_seconds: float = RESEND_SECONDS,
        departed: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._grid = grid
        self._node_ids = node_ids
        self._wait_seconds = wait_seconds
        self._resend_seconds = resend_seconds
        self._departed = departed
        # Kept between deliveries: the link frees a late or repeated reply only when it is pulled.
        self._in_flight: dict[str, _Parcel] = {}

    def deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        self._check(messages)
        waiting = {site: _Parcel(site, messages[site], self._resend_seconds) for site in messages}
        deadline = time.monotonic() + self._wait_seconds
        while waiting and time.monotonic() < deadline:
            # Read before the pull, so that a site that answered and then died is still heard.
            departed = set(self._departed())
            try:
                self._send_due(waiting.values())
                replies = self._pull(waiting)
            except ConnectionError as error:
                logger.warning("%s Trying again.", error)
                time.sleep(1)
                continue
            yield from self._settle(replies, waiting)
            for site in departed:
                waiting.pop(site, None)

    def _check(self, messages: Mapping[str, bytes]) -> None:
        for site, payload in messages.items():
            if site not in self._node_ids:
                raise ValueError(f"The site {site!r} is not enrolled with the link.")
            if len(payload) > LARGEST_PAYLOAD:
                raise ValueError(
                    f"The message for {site!r} has {len(payload):,} bytes, "
                    f"and the link carries at most {LARGEST_PAYLOAD:,}."
                )

    def _send_due(self, parcels: Collection[_Parcel]) -> None:
        due = [parcel for parcel in parcels if parcel.due <= time.monotonic()]
        if not due:
            return
        # The link refuses a message for a node that has never attached, and bounces one for a
        # node that is offline.
        online = set(self._grid.get_node_ids())
        lifetime = self._wait_seconds + CLOCK_MARGIN_SECONDS
        for batch in _batches([parcel for parcel in due if self._node_ids[parcel.site] in online]):
            messages = [
                new_message(self._grid, self._node_ids[parcel.site], parcel.payload, lifetime)
                for parcel in batch
            ]
            for parcel, message_id in zip(batch, self._grid.push_messages(messages), strict=True):
                # An empty id means that the link did not store the message.
                if message_id:
                    self._in_flight[message_id] = parcel
                    parcel.due = time.monotonic() + parcel.patience
                    parcel.patience *= 2

    def _pull(self, waiting: Mapping[str, _Parcel]) -> list["Message"]:
        if any(waiting.get(parcel.site) is parcel for parcel in self._in_flight.values()):
            return list(self._grid.pull_messages(list(self._in_flight)))
        # Only a site's arrival can change anything, and that would not end a held pull.
        time.sleep(PAUSE_SECONDS)
        return []

    def _settle(
        self, replies: list["Message"], waiting: dict[str, _Parcel]
    ) -> Iterator[tuple[str, bytes]]:
        for reply in replies:
            parcel = self._in_flight.pop(reply.metadata.reply_to_message_id, None)
            if parcel is None or waiting.get(parcel.site) is not parcel:
                continue
            if is_from_link(reply):
                parcel.due = 0.0
                continue
            # A site that failed on these bytes would fail on them again.
            del waiting[parcel.site]
            if (payload := payload_of(reply)) is not None:
                yield parcel.site, payload


def _batches(parcels: list[_Parcel]) -> Iterator[list[_Parcel]]:
    """Fill each push up to the size limit, since every push wakes every waiting site."""
    batch: list[_Parcel] = []
    size = 0
    for parcel in parcels:
        if batch and size + len(parcel.payload) > LARGEST_PAYLOAD:
            yield batch
            batch, size = [], 0
        batch.append(parcel)
        size += len(parcel.payload) + OVERHEAD_BYTES
    if batch:
        yield batch
