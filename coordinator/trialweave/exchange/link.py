"""The link: Flower's SuperLink behind the guard, served over TLS."""

import os
import socket
from pathlib import Path

import uvicorn

from trialweave.exchange.guard import Guard
from trialweave_protocol.flower import SWITCHES

os.environ.update(SWITCHES)

from flwr.superlink.main import create_app


class Link:
    """A SuperLink with no SuperExec beside it, so that nothing submitted to it is ever run.

    Its state is in memory, unless the variable `FLWR_DATABASE` names a SQLite file.
    """

    def __init__(self, certificate: Path, key: Path, analyst_token: str) -> None:
        config = uvicorn.Config(
            Guard(create_app(), analyst_token),
            ssl_certfile=certificate,
            ssl_keyfile=key,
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
