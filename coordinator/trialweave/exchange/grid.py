"""The analyst's connection to a link, as a Flower `Grid` that any Python process can hold.

Apart from the link, this is the only module of the coordinator that uses Flower's
non-public names.
"""

import io
import os
import threading
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx

from trialweave_protocol import flower as agreed
from trialweave_protocol.errors import InputError

os.environ.update(agreed.SWITCHES)

from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto, run_from_proto
from flwr.proto.control_pb2 import ListNodesRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    PushAppMessagesRequest,
    PushTaskOutputRequest,
    SendTaskHeartbeatRequest,
)
from flwr.serverapp import Grid
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid

# The link ends a run after a minute without a heartbeat.
HEARTBEAT_SECONDS = 10.0
# Flower judges a message's age by the link's clock, which may be ahead of the analyst's.
CLOCK_MARGIN_SECONDS = 300.0

# A run must have a bundle. This one holds no code, and nothing ever loads what it names.
EMPTY_PROJECT = """\
[project]
name = "trialweave"
version = "1.0.0"

[tool.flwr.app]
publisher = "trialweave"

[tool.flwr.app.components]
serverapp = "unused:server"
clientapp = "unused:client"
"""


class LinkError(InputError):
    """The link refused the analyst, or has stopped. Trying again will not help."""


class RunLost(LinkError):
    """The link no longer knows this run, as after a restart. A new connection will do."""


@dataclass(frozen=True)
class Access:
    """How the analyst reaches a link. It also intercepts each call, to add the token."""

    address: str
    """The link's `host:port`."""
    authority: bytes
    """The PEM certificate that the link's own must chain to."""
    token: str = field(repr=False)

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers["authorization"] = f"Bearer {self.token}"
        try:
            response = call_next(context)
        except httpx.TransportError as error:
            raise unreachable(self.address, error) from error
        if refusal := agreed.refusal_in(self.address, response.headers):
            raise LinkError(refusal)
        if response.is_error:
            raise RunLost(
                f"The link at {self.address} answered {context.request.url.path} with status "
                f"{response.status_code}. If it was restarted, or this process was suspended for "
                "a minute, connect again."
            )
        if abs(ahead := agreed.seconds_ahead(response.headers)) > CLOCK_MARGIN_SECONDS:
            raise LinkError(agreed.clock_fault(self.address, ahead))
        return response


def unreachable(address: str, error: httpx.TransportError) -> LinkError | ConnectionError:
    if fault := agreed.certificate_fault(address, str(error)):
        return LinkError(fault)
    return ConnectionError(f"The link at {address} is out of reach ({error}).")


class Node(NamedTuple):
    id: int
    attached: bool


def nodes_of(access: Access, public_keys: Mapping[str, str]) -> dict[str, Node]:
    """The nodes of those sites whose PEM keys the link knows. A restart changes their ids."""
    with ControlHttpClient.from_server_address(
        access.address, False, access.authority, [access]
    ) as control:
        known = {
            node.public_key.decode(): Node(node.node_id, node.status == "online")
            for node in control.ListNodes(ListNodesRequest()).nodes_info
        }
    return {site: known[key] for site, key in public_keys.items() if key in known}


@contextmanager
def connect(access: Access) -> Iterator[Grid]:
    """Start a run on the link, and take the place of its ServerApp."""
    task_token = _claim_new_run(access)
    # Flower's own client retries for ever and meets a refusal by interrupting its own process.
    interceptors = (access, RuntimeTokenHttpInterceptor(task_token))
    with RuntimeHttpClient.from_server_address(
        access.address, False, access.authority, interceptors
    ) as runtime:
        grid = _InlineGrid(runtime, task_token)
        grid.set_run(run_from_proto(runtime.PullTaskInput(PullTaskInputRequest()).run))
        stopped = threading.Event()
        heart = threading.Thread(target=_beat, args=(runtime, stopped), daemon=True)
        heart.start()
        try:
            yield grid
        finally:
            stopped.set()
            heart.join()
            # A run that cannot be finished lapses by itself.
            with suppress(ConnectionError, LinkError):
                runtime.PushTaskOutput(PushTaskOutputRequest(sub_status="completed"))


def new_message(grid: Grid, node_id: int, payload: bytes, lifetime_seconds: float) -> Message:
    # Flower's usual constructor reads the run from a global, which allows one run to a process.
    metadata = Metadata(
        run_id=grid.run.run_id,
        message_id="",
        src_node_id=SUPERLINK_NODE_ID,
        dst_node_id=node_id,
        reply_to_message_id="",
        group_id="",
        created_at=time.time(),
        ttl=lifetime_seconds,
        message_type=agreed.MESSAGE_TYPE,
    )
    content = RecordDict({agreed.RECORD: ConfigRecord({agreed.FIELD: payload})})
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload]


def is_from_link(reply: Message) -> bool:
    """Whether the link wrote this reply itself, to say that the message or its node is lost."""
    return reply.metadata.src_node_id == SUPERLINK_NODE_ID


class _InlineGrid(HttpGrid):
    def __init__(self, runtime: RuntimeHttpClient, task_token: str) -> None:
        super().__init__(token=task_token)
        self._client = runtime

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        fields = agreed.inline({each.object_id: message_to_proto(each) for each in messages})
        return list(self._runtime_client.PushMessages(PushAppMessagesRequest(**fields)).message_ids)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        pulled = self._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=message_ids))
        return [message_from_proto(encoded) for encoded in pulled.messages_list]


def _claim_new_run(access: Access) -> str:
    bundle = io.BytesIO()
    with zipfile.ZipFile(bundle, "w") as archive:
        archive.writestr("pyproject.toml", EMPTY_PROJECT)
    link = (access.address, False, access.authority, [access])
    with ControlHttpClient.from_server_address(*link) as control:
        control.StartRun(StartRunRequest(fab=Fab(content=bundle.getvalue())))
    # The link hands out the oldest unclaimed run. All are alike, so it need not be this one.
    with RuntimeHttpClient.from_server_address(*link) as runtime:
        request = AcquireTaskRequest(supported_task_types=["flwr-serverapp"])
        return runtime.AcquireTask(request).token


def _beat(runtime: RuntimeHttpClient, stopped: threading.Event) -> None:
    while not stopped.wait(HEARTBEAT_SECONDS):
        # Lasting trouble surfaces in the analyst's next call.
        with suppress(ConnectionError, LinkError):
            runtime.SendTaskHeartbeat(SendTaskHeartbeatRequest())
