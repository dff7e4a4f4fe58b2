"""The link of a loopback federation, in a process that lasts no longer than its parent.

The parent sends it a certificate and a roll, and it replies with its address.
"""

import logging
import socket
import threading
from multiprocessing.connection import Connection

from trialweave.exchange.link import Link


def serve(parent: Connection) -> None:
    certificate, roll = parent.recv()
    link = Link(certificate, lambda: roll)
    # The parent reports what matters, and its user has no use for the link's log.
    logging.disable()

    def stop_with_parent() -> None:
        # Nothing more is sent, so the connection turns readable only when it closes.
        parent.poll(timeout=None)
        link.stop()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        parent.send(listener.getsockname())
        link.serve(listener)
