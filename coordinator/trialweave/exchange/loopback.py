"""A whole federation on this machine: a real link over TLS, and a process for each site."""

import multiprocessing
import os
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, Listener
from pathlib import Path

from trialweave.exchange import Exchange
from trialweave.exchange.authenticator import Roll
from trialweave.exchange.certificates import new_authority, new_link_certificate
from trialweave.exchange.flower import WAIT_SECONDS, FlowerExchange
from trialweave.exchange.grid import Access, LinkError, connect, nodes_of
from trialweave.exchange.workers import child_settings
from trialweave_protocol.flower import token_digest
from trialweave_protocol.keys import PrivateKeys

# The lower-case name overrides the upper-case one.
NO_PROXY = "no_proxy"


@contextmanager
def loopback_federation(
    sites: Mapping[str, Callable[[], Callable[[bytes], bytes]]],
    *,
    wait_seconds: float = WAIT_SECONDS,
    preload: Sequence[str] = (),
) -> Iterator[Exchange]:
    """Start a link and the sites, with throwaway keys, and stop them all on the way out.

    Parameters
    ----------
    sites
        For each site, a picklable factory from an importable module. It is called once, in the
        site's own process, and returns the function that answers a message.
    wait_seconds
        How long one delivery waits. Nobody waits for a site whose process has ended.
    preload
        Modules that the handlers import only on first use. They are imported once, before the
        sites' processes are forked, and not once in each. Windows has to start each afresh.
    """
    keys = {site: PrivateKeys.generate() for site in sites}
    public_keys = {site: each.public_node_key for site, each in keys.items()}
    with ExitStack() as stack:
        with _without_proxies():
            link = stack.enter_context(_process("trialweave.exchange.loopback_link"))
            launcher = stack.enter_context(_process("trialweave_site.serve.launch"))
            # The sites load while the link starts.
            with _starting("sites"):
                launcher.send((list(preload), dict(sites), _start_method()))
            with _starting("link"):
                access = _start_link(link, public_keys)
            node_ids = {site: node.id for site, node in nodes_of(access, public_keys).items()}
            grid = stack.enter_context(connect(access))
        with _starting("sites"):
            launcher.recv()
            launcher.send((access.address, access.authority, keys))
        ended: set[str] = set()

        def departed() -> set[str]:
            # The link sends nothing after its address, so readable means closed.
            if link.poll():
                raise LinkError("The link's process has ended unexpectedly.")
            try:
                while launcher.poll():
                    ended.add(launcher.recv())
            except EOFError:
                # With the launcher gone, no site's death would be noticed.
                ended.update(sites)
            return ended

        yield FlowerExchange(grid, node_ids, wait_seconds=wait_seconds, departed=departed)


def _start_method() -> str:
    return "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"


def _start_link(link: Connection, public_keys: Mapping[str, str]) -> Access:
    authority, token = new_authority(), PrivateKeys.generate().link_token
    # TLS keys can be loaded only from files. This one goes as soon as the link has read it.
    with tempfile.TemporaryDirectory(prefix="trialweave-link-") as folder:
        pem = Path(folder, "link.pem")
        pem.write_bytes(new_link_certificate("127.0.0.1", timedelta(days=30), authority.private))
        link.send((pem, Roll(token_digest(token.encode()), public_keys)))
        host, port = link.recv()
    return Access(f"{host}:{port}", authority.public, token)


@contextmanager
def _process(module: str) -> Iterator[Connection]:
    """Run a module that ends when its connection closes, as it does if this process is killed."""
    # The user's own Flower settings, such as a database, are not meant for a throwaway link.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("FLWR_")
    }
    environment |= child_settings() | {"FLWR_LOG_LEVEL": "CRITICAL"}
    # Unlike multiprocessing's start methods, this never imports the user's script again.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "trialweave_site.serve.child", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        # A group of its own keeps Ctrl-C from reaching it before this process can react.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    with process, _connection_to(process) as ours:
        try:
            yield ours
        finally:
            if sys.platform != "win32":
                # macOS gives a permission error when all that is left of a group has exited.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGTERM)


def _connection_to(process: "subprocess.Popen[bytes]") -> Connection:
    """A socket, since Windows passes no descriptor to a child. Only the child has its key."""
    key = secrets.token_bytes(32)
    assert process.stdin
    assert process.stdout
    with Listener(("127.0.0.1", 0), authkey=key) as listener, _starting("processes"):
        with process.stdin:
            pickle.dump((listener.address, key), process.stdin)
        if not process.stdout.readline():
            raise EOFError
        return listener.accept()


@contextmanager
def _starting(what: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise RuntimeError(f"The {what} could not start. Standard error says why.") from None


@contextmanager
def _without_proxies() -> Iterator[None]:
    """Flower's clients take proxies from the environment when they are made, and only then."""
    previous = os.environ.get(NO_PROXY)
    os.environ[NO_PROXY] = "*"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[NO_PROXY]
        else:
            os.environ[NO_PROXY] = previous
