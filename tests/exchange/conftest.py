import os
import socket
import threading
from datetime import timedelta

import pytest

from trialweave_protocol.flower import SWITCHES

# Some tests import Flower directly, before any of the project's modules.
os.environ.update(SWITCHES)


@pytest.fixture(scope="session")
def access(tmp_path_factory):
    """The analyst's access to a real link, served from a thread of this process."""
    from exchange.scripted import ROLLS, TOKEN
    from trialweave.exchange.certificates import new_authority, new_link_certificate
    from trialweave.exchange.grid import Access
    from trialweave.exchange.link import Link

    authority, pem = new_authority(), tmp_path_factory.mktemp("link") / "link.pem"
    pem.write_bytes(new_link_certificate("127.0.0.1", timedelta(days=1), authority.private))
    link = Link(pem, lambda: ROLLS[-1])
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        access = Access(f"127.0.0.1:{listener.getsockname()[1]}", authority.public, TOKEN)
        server = threading.Thread(target=link.serve, args=(listener,), daemon=True)
        server.start()
        yield access
        link.stop()
        server.join()


@pytest.fixture
def grid(access):
    from trialweave.exchange.grid import connect

    with connect(access) as grid:
        yield grid


@pytest.fixture
def node(access):
    """An enrolled node that has not attached yet."""
    from exchange.scripted import ScriptedNode

    node = ScriptedNode(access)
    with node.client:
        yield node
