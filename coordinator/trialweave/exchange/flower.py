"""The exchange over a Flower `Grid`: bounded waits and resends on top of at-most-once delivery."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trialweave.exchange.grid import CLOCK_MARGIN_SECONDS, is_from_link, new_message
from trialweave_protocol.flower import LARGEST_PAYLOAD, payload_of

if TYPE_CHECKING:
    from flwr.app import Message
    from flwr.serverapp import Grid

WAIT_SECONDS = 1800.0
RESEND_SECONDS = 120.0
PAUSE_SECONDS = 0.2
# Flower's metadata for one message is well under this.
OVERHEAD_BYTES = 1024

NOT_ATTACHED = "its agent is not attached to the link"
FAILED = "its agent could not answer; its steward's log says why"


@dataclass
class _Parcel:
    """One site's message in one delivery."""

    site: str
    payload: bytes
    patience: float
    due: float = 0.0
    absent_since: float = math.inf


class FlowerExchange:
    """Carries bytes to enrolled nodes and back.

    Parameters
    ----------
    node_ids
        Each site's node, from `nodes_of`.
    wait_seconds
        How long one delivery waits for its replies.
    absence_seconds
        How long it waits for a site, or a link, that is out of reach.
    resend_seconds
        The silence after which a message is sent again, doubling each time.
    departed
        Names the sites that are known never to answer, so that nobody waits for them.
    """

    def __init__(
        self,
        grid: "Grid",
        node_ids: Mapping[str, int],
        *,
        wait_seconds: float = WAIT_SECONDS,
        absence_seconds: float = math.inf,
        resend_seconds: float = RESEND_SECONDS,
        departed: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._grid = grid
        self._node_ids = node_ids
        self.wait_seconds = wait_seconds
        self.silences: dict[str, str] = {}  # why a site gave no reply, where that is known
        self._absence_seconds = absence_seconds
        self._resend_seconds = resend_seconds
        self._departed = departed
        # Kept between deliveries: the link frees a late or repeated reply only when it is pulled.
        self._in_flight: dict[str, _Parcel] = {}

    def deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        self._check(messages)
        waiting = {site: _Parcel(site, messages[site], self._resend_seconds) for site in messages}
        deadline = time.monotonic() + self.wait_seconds
        self.silences.clear()
        while waiting and time.monotonic() < deadline:
            # Read before the pull, so that a site that answered and then died is still heard.
            departed = set(self._departed())
            try:
                absent = dict.fromkeys(self._send_due(waiting.values()), NOT_ATTACHED)
                replies = self._pull(waiting)
            except ConnectionError as error:
                absent, replies = dict.fromkeys(waiting, as_reason(error)), []
                time.sleep(1)
            given_up = self._note_absences(absent, waiting.values())
            yield from self._settle(replies, waiting)
            for site in departed | given_up:
                waiting.pop(site, None)

    def _note_absences(self, absent: Mapping[str, str], parcels: Collection[_Parcel]) -> set[str]:
        """Return the sites that have been out of reach for too long."""
        now = time.monotonic()
        for parcel in parcels:
            if parcel.site in absent:
                self.silences[parcel.site] = absent[parcel.site]
                parcel.absent_since = min(parcel.absent_since, now)
            else:
                self.silences.pop(parcel.site, None)
                parcel.absent_since = math.inf
        return {each.site for each in parcels if now - each.absent_since > self._absence_seconds}

    def _check(self, messages: Mapping[str, bytes]) -> None:
        for site, payload in messages.items():
            if site not in self._node_ids:
                raise ValueError(f"The site {site!r} is not enrolled with the link.")
            if len(payload) > LARGEST_PAYLOAD:
                raise ValueError(
                    f"The message for {site!r} has {len(payload):,} bytes, "
                    f"and the link carries at most {LARGEST_PAYLOAD:,}."
                )

    def _send_due(self, parcels: Collection[_Parcel]) -> list[str]:
        """Return the sites whose messages are due but cannot be sent."""
        due = [parcel for parcel in parcels if parcel.due <= time.monotonic()]
        if not due:
            return []
        # The link refuses a message for a node that has never attached, and bounces one for a
        # node that is offline.
        online = set(self._grid.get_node_ids())
        lifetime = self.wait_seconds + CLOCK_MARGIN_SECONDS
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
        return [parcel.site for parcel in due if self._node_ids[parcel.site] not in online]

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
            if (payload := payload_of(reply)) is None:
                self.silences[parcel.site] = FAILED
            else:
                yield parcel.site, payload


def as_reason(error: Exception) -> str:
    sentence = str(error)
    return sentence[0].lower() + sentence[1:].removesuffix(".")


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
