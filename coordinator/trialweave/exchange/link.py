"""The link: Flower's SuperLink behind the guard, served over TLS."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn

from trialweave.exchange.authenticator import Authenticator, Roll
from trialweave.exchange.guard import Guard
from trialweave_protocol.flower import SWITCHES

os.environ.update(SWITCHES)

from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.superlink.main import create_app


class _Nodes:
    """The door's hand in the SuperLink's state."""

    def __init__(self, state: InMemoryLinkState) -> None:
        self._state = state

    def register(self, key: bytes) -> None:
        if self._state.get_node_id_by_public_key(key) is None:
            owner = NOOP_FLWR_AID, NOOP_ACCOUNT_NAME
            self._state.create_node(*owner, key, HEARTBEAT_DEFAULT_INTERVAL)

    def detach(self, key: bytes) -> None:
        node_id = self._state.get_node_id_by_public_key(key)
        assert node_id is not None
        with self._state.lock:
            self._state.deactivate_node(node_id)
            # Flower tells an analyst that a deleted message is lost, so it is sent again at once.
            messages = self._state.message_ins_store.items()
            lost = {name for name, each in messages if each.metadata.dst_node_id == node_id}
            self._state.delete_messages(lost)


class Link:
    """A SuperLink with no SuperExec beside it, so that nothing submitted to it is ever run.

    It keeps nothing on disk: after a restart, sites attach again and analysts send again.
    `certificate` is a PEM file that also holds the key, and `roll` is asked at every call.
    """

    def __init__(self, certificate: Path, roll: Callable[[], Roll]) -> None:
        os.environ.pop("FLWR_DATABASE", None)
        superlink = create_app()
        authenticator = Authenticator(roll, _Nodes(superlink.state.linkstate_factory.state()))
        config = uvicorn.Config(
            Guard(superlink, authenticator),
            ssl_certfile=certificate,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            # Longer than any client keeps an idle connection, so none is closed as it is reused.
            timeout_keep_alive=75,
            # Held pulls would otherwise delay a shutdown by their whole length.
            timeout_graceful_shutdown=1,
        )
        # Loading now reports a bad certificate before anyone is told that the link is up.
        config.load()
        self._server = uvicorn.Server(config)

    def serve(self, listener: socket.socket) -> None:
        """Serve until SIGINT, SIGTERM or `stop`."""
        # Without this, a response's body waits some 40 ms for its header to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server.run([listener])

    def stop(self) -> None:
        """Make `serve` return. Any thread may call this."""
        self._server.should_exit = True
