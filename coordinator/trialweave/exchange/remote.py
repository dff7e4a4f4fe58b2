"""The exchange over a deployed link, which may be down or restarted at any moment."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from trialweave.exchange.flower import FlowerExchange, as_reason
from trialweave.exchange.grid import Access, LinkError, RunLost, connect, nodes_of

RETRY_SECONDS = 1.0


class RemoteExchange:
    """It connects when it first has something to send, and again whenever its run is lost."""

    def __init__(
        self,
        access: Access,
        public_keys: Mapping[str, str],
        wait_seconds: float,
        absence_seconds: float,
    ) -> None:
        self._access, self._public_keys = access, public_keys
        self._wait_seconds, self._absence_seconds = wait_seconds, absence_seconds
        self._connection = ExitStack()
        self._exchange: FlowerExchange | None = None
        self.silences: dict[str, str] = {}

    def deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        waiting, last_contact = dict(messages), time.monotonic()
        deadline = last_contact + self._wait_seconds
        while waiting:
            try:
                exchange = self._exchange or self._connect()
                exchange.wait_seconds = deadline - time.monotonic()
                for site, reply in exchange.deliver(dict(waiting)):
                    del waiting[site]
                    yield site, reply
            except (ConnectionError, RunLost) as error:
                if self._exchange:
                    last_contact = time.monotonic()
                self.close()
                self.silences |= dict.fromkeys(waiting, as_reason(error))
                time.sleep(RETRY_SECONDS)
                if time.monotonic() > min(deadline, last_contact + self._absence_seconds):
                    return
            else:
                late = f"no answer within {self._wait_seconds:g} s"
                self.silences |= {site: exchange.silences.get(site, late) for site in waiting}
                return

    def close(self) -> None:
        self._exchange = None
        self._connection.close()

    def _connect(self) -> FlowerExchange:
        # The run comes first: if the link restarts in between, the run is lost with the ids.
        grid = self._connection.enter_context(connect(self._access))
        nodes = nodes_of(self._access, self._public_keys)
        if unknown := self._public_keys.keys() - nodes.keys():
            raise LinkError(
                f"The link at {self._access.address} does not know {', '.join(sorted(unknown))}. "
                "Copy the current manifest.json into the link's folder."
            )
        node_ids = {site: node.id for site, node in nodes.items()}
        self._exchange = FlowerExchange(grid, node_ids, absence_seconds=self._absence_seconds)
        return self._exchange
