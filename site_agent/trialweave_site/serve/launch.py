"""Run simulated sites as Flower nodes, each in a process of its own.

Where processes can be forked, libraries are imported once, here, and not once for each site.

    from the parent   the modules to preload, a handler factory for each site, and a start method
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
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from trialweave_protocol.keys import PrivateKeys
from trialweave_site.serve.flower import Attachment, Handler, serve_node

# The longest that Flower allows. Compiled code can keep a site's heartbeat thread from running
# for minutes, and a dead site is reported from here, so nothing is gained by a short lease.
HEARTBEAT_SECONDS = 1800.0
# Dozens of busy sites must not starve the link that they share.
NICENESS = 5


def serve(parent: Connection) -> None:
    preload, factories, method = parent.recv()
    for module in preload:
        importlib.import_module(module)
    parent.send(None)
    address, authority, keys = parent.recv()

    # Otherwise each site's first collection would copy every page that it shares with the others.
    gc.freeze()
    running: dict[int, BaseProcess] = {}
    context: Any = multiprocessing.get_context(method)
    inherited = parent if method == "fork" else None
    try:
        for site, factory in factories.items():
            arguments = inherited, address, authority, keys[site], factory
            process = context.Process(target=_run_site, args=arguments, name=site)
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


def _run_site(
    inherited: Connection | None,
    address: str,
    authority: bytes,
    keys: PrivateKeys,
    factory: Callable[[], Handler],
) -> None:
    if inherited:
        # A copy left open here would hide the launcher's death from the parent.
        inherited.close()
    if sys.platform != "win32":
        os.nice(NICENESS)
    serve_node(Attachment(address, authority, keys.node_key, HEARTBEAT_SECONDS), factory())


def _report_exits(parent: Connection, running: dict[int, BaseProcess]) -> None:
    while True:
        for ready in wait([parent, *running]):
            if not isinstance(ready, int):
                return
            process = running.pop(ready)
            process.join()
            parent.send(process.name)
