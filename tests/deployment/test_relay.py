"""The relay's two apps and real agents, joined by a Grid in this process.

benchmarks/stock_flower.py runs the same apps with `flwr run` on stock SuperNodes.
"""

import ast
import importlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest

from deployment.institutions import SIZES, Institutions, succeed
from deployment.services import free_port
from trialweave_protocol.errors import InputError
from trialweave_protocol.flower import SWITCHES
from trialweave_site.serve.endpoint import serve_endpoint

os.environ.update(SWITCHES)

from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

APP = Path(__file__).parents[2] / "deploy" / "relay"


class LocalGrid:
    """As on a SuperNode, an exception comes back as an error."""

    def __init__(self, app, node_configs):
        self.app, self.nodes, self.replies = app, dict(enumerate(node_configs, start=2)), {}

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            node, name = message.metadata.dst_node_id, uuid4().hex
            message.metadata.__dict__["_message_id"] = name
            try:
                reply = self.app(message, Context(1, node, self.nodes[node], RecordDict(), {}))
            except Exception as error:
                reply = Message(Error(2, str(error)), reply_to=message)
            self.replies[name] = reply
            yield name

    def pull_messages(self, message_ids):
        return [self.replies.pop(name) for name in message_ids]


def test_results_through_the_relay_are_those_in_process(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(APP)
    client, server = (
        importlib.import_module(f"trialweave_relay.{x}") for x in ("client", "server")
    )
    monkeypatch.setattr(server, "RETRY_SECONDS", 0.2)
    for field in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, field, 1)
    federation = Institutions(tmp_path, by_mail=SIZES)
    plan = federation.plan()
    expected = federation.in_process(plan)
    endpoints = {name: f"127.0.0.1:{free_port()}" for name in federation.sites}
    configs = [{"trialweave-site": n, "trialweave-agent": at} for n, at in endpoints.items()]
    relay = server.Relay(LocalGrid(client.app, [*configs, {}]), federation.mailbox)
    done = threading.Event()

    def carry():
        while not done.wait(0.05):
            relay.step()

    with ExitStack() as stack:
        # The relay starts before the agents listen, so it has to try again.
        carrying = stack.enter_context(ThreadPoolExecutor()).submit(carry)
        stack.callback(done.set)
        for name, endpoint in endpoints.items():
            stack.callback(federation.start_agent(name, "--relay", endpoint).kill)
        ran = federation.run(plan, "--wait", "100")
    carrying.result()
    succeed(ran)
    assert federation.outcome(plan) == expected


def test_the_relay_uses_only_flowers_public_names():
    nodes = [node for path in APP.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    ours = {module for module in modules if module.startswith(("flwr", "trialweave"))}
    assert ours == {"flwr.app", "flwr.clientapp", "flwr.serverapp", "trialweave_relay"}


def test_the_endpoint_is_never_open_to_the_network(monkeypatch):
    monkeypatch.delattr("grpc.server")
    with pytest.raises(InputError, match="must be local"):
        serve_endpoint("0.0.0.0:9", bytes, pytest.fail)
