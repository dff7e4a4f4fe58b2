"""Run simulated sites as Flower nodes, each in a process forked from this one.

Started as `python -m trialweave_site.serve.launch DESCRIPTOR`, where the descriptor is a private
connection to the parent. Libraries are imported once, here, and not once for each site.

    from the parent   the modules to preload, and a handler factory for each site
    to the parent     None, once those have loaded
    from the parent   the link's address and authority, and keys for each site
    to the parent     the name of each site whose process ends

When the connection closes, however the parent ended, every site is killed.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from trialweave_site.serve.flower import Attachment, Handler, serve_node

# The longest that Flower allows. Compiled code can keep a site's heartbeat thread from running
# for minutes, and a dead site is reported from here, so nothing is gained by a short lease.
HEARTBEAT_SECONDS = 1800.0
# Dozens of busy sites must not starve the link that they share.
NICENESS = 5


def launch(parent: Connection) -> None:
    preload, factories = parent.recv()
    for module in preload:
        importlib.import_module(module)
    parent.send(None)
    address, authority, keys = parent.recv()

    # Otherwise each site's first collection would copy every page that it shares with the others.
    gc.freeze()
    running: dict[int, BaseProcess] = {}
    try:
        for site, factory in factories.items():
            attachment = Attachment(address, authority, keys[site].node_key, HEARTBEAT_SECONDS)
            process = multiprocessing.get_context("fork").Process(
                target=_run_site, args=(parent, attachment, factory), name=site
            )
            process.start()
            running[process.sentinel] = process
        # The parent signals the whole group. This process stays to collect the others.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _report_exits(parent, running)
    finally:
        for survivor in running.values():
            survivor.kill()
        for survivor in running.values():
            survivor.join()


def _run_site(parent: Connection, attachment: Attachment, factory: Callable[[], Handler]) -> None:
    # A copy left open here would hide the launcher's death from the parent.
    parent.close()
    os.nice(NICENESS)
    serve_node(attachment, factory())


def _report_exits(parent: Connection, running: dict[int, BaseProcess]) -> None:
    while True:
        for ready in wait([parent, *running]):
            if not isinstance(ready, int):
                return
            process = running.pop(ready)
            process.join()
            parent.send(process.name)


if __name__ == "__main__":
    # Either error means that the parent has gone, which is the signal to stop.
    with suppress(EOFError, ConnectionError):
        launch(Connection(int(sys.argv[1])))
