"""Stock Flower on loopback: a round's time beside trialweave's, and a plan through the relay.

python benchmarks/stock_flower.py speed|relay
"""

import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from deployment.institutions import BINARY, LEARNER, SIZES, Institutions, succeed  # noqa: E402
from deployment.services import PROGRAMS, eventually, free_port  # noqa: E402
from exchange.handlers import obedient  # noqa: E402
from trialweave.exchange.certificates import new_authority, new_link_certificate  # noqa: E402
from trialweave.exchange.loopback import loopback_federation  # noqa: E402
from trialweave_protocol.flower import SWITCHES  # noqa: E402
from trialweave_protocol.keys import PrivateKeys  # noqa: E402

SITES, ROUNDS = 10, 3
# The least that a stock app can do. It polls faster than Flower's own `send_and_receive`.
ECHO = f"""\
import time
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@client.query()
def echo(message, context):
    return Message(message.content, reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < {SITES}:
        time.sleep(1)
    for _ in range({ROUNDS}):
        started, content = time.monotonic(), RecordDict(dict(r=ConfigRecord(dict(p=bytes(64)))))
        waiting = set(grid.push_messages([Message(content, node, "query") for node in nodes]))
        while waiting:
            time.sleep(0.25)
            for reply in grid.pull_messages(waiting):
                assert not reply.has_error()
                waiting.remove(reply.metadata.reply_to_message_id)
        print("ROUND", time.monotonic() - started, flush=True)
"""


@contextmanager
def stock_federation(folder: Path, node_configs: list[str]) -> Iterator[Callable[..., str]]:
    """A SuperLink with TLS and authenticated SuperNodes. Yields a way to call `flwr`."""
    authority, port = new_authority(), free_port()
    ca, pem = folder / "authority.crt", folder / "link.pem"
    ca.write_bytes(authority.public)
    pem.write_bytes(new_link_certificate("127.0.0.1", timedelta(days=1), authority.private))
    (folder / "config.toml").write_text(
        f"[superlink]\ndefault = 'stock'\n[superlink.stock]\naddress = '127.0.0.1:{port}'\n"
        f"root-certificates = '{ca}'\n"
    )
    path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | SWITCHES | {"FLWR_HOME": str(folder), "PATH": path}
    environment |= {"UV_OFFLINE": "1", "no_proxy": "127.0.0.1"}

    def flwr(*arguments: object) -> str:
        command = ["flwr", *map(str, arguments)]
        return subprocess.check_output(command, env=environment, text=True, timeout=900)

    def start(log: Path, *command: object) -> None:
        output = stack.enter_context(log.open("w"))
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=environment, process_group=0
        )
        stack.callback(_stop, process)

    with ExitStack() as stack:
        start(
            folder / "link.log",
            *("flower-superlink", "--host", "127.0.0.1", "--port", port, "--enable-supernode-auth"),
            *("--ssl-ca-certfile", ca, "--ssl-certfile", pem, "--ssl-keyfile", pem),
            "--disable-runtime-dependency-installation",
        )
        eventually(lambda: "Uvicorn running" in (folder / "link.log").read_text())
        for number, config in enumerate(node_configs):
            key, private = PrivateKeys.generate().node_key, folder / f"node{number}"
            public = private.with_suffix(".pub")
            private.write_bytes(
                key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
            )
            public.write_bytes(
                key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
            )
            flwr("supernode", "register", public, "stock")
            start(
                private.with_suffix(".log"),
                *("flower-supernode", "--superlink", f"127.0.0.1:{port}"),
                *("--root-certificates", ca, "--auth-supernode-private-key", private),
                *("--host", "127.0.0.1", "--port", free_port(), "--node-config", config),
            )
        yield flwr


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def speed(folder: Path) -> None:
    app = folder / "echo"
    app.mkdir()
    (app / "echo.py").write_text(ECHO)
    (app / "pyproject.toml").write_text(
        '[project]\nname = "echo"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "trialweave"\n'
        '[tool.flwr.app.components]\nserverapp = "echo:server"\nclientapp = "echo:client"\n'
    )
    with stock_federation(folder, [f"number={number}" for number in range(SITES)]) as flwr:
        printed = flwr("run", app, "stock", "--stream")
    stock = [float(seconds) for seconds in re.findall(r"ROUND (\S+)", printed)]
    assert len(stock) == ROUNDS, printed + (folder / "link.log").read_text()[-2000:]
    print(f"Load after the stock rounds: {os.getloadavg()[0]:.1f}")
    names, ours = list(map(str, range(SITES))), []
    with loopback_federation({name: partial(obedient, name) for name in names}) as exchange:
        for _ in range(10 * ROUNDS):
            started = time.monotonic()
            assert len(dict(exchange.deliver(dict.fromkeys(names, bytes(64))))) == SITES
            ours.append(time.monotonic() - started)
    # Each side's first round pays for its start.
    slow, fast = statistics.median(stock[1:]), statistics.median(ours[1:])
    print(f"Stock {slow:.1f} s a round, trialweave {fast:.3f} s: {slow / fast:.0f} times faster")


def relay(folder: Path) -> None:
    federation = Institutions(folder, by_mail=SIZES)
    plan = federation.plan(BINARY + LEARNER)
    expected = federation.in_process(plan)
    endpoints = {name: f"unix:{folder}/{number}.socket" for number, name in enumerate(SIZES)}
    configs = []
    for number, (name, endpoint) in enumerate(endpoints.items()):
        config = folder / f"node{number}.toml"
        config.write_text(f'trialweave-site = "{name}"\ntrialweave-agent = "{endpoint}"\n')
        configs.append(str(config))
    with stock_federation(folder, configs) as flwr, ExitStack() as stack:
        for name, endpoint in endpoints.items():
            stack.callback(federation.start_agent(name, "--relay", endpoint).kill)
        flwr("run", ROOT / "deploy/relay", "stock", "-c", f"mailbox='{federation.mailbox}'")
        started = time.monotonic()
        succeed(federation.run(plan, "--wait", "200"))
    assert federation.outcome(plan) == expected
    rounds, seconds = expected[0]["rounds"], time.monotonic() - started
    print(f"The same results and releases as in process: {rounds} rounds in {seconds:.0f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        {"speed": speed, "relay": relay}[sys.argv[1]](Path(scratch))
