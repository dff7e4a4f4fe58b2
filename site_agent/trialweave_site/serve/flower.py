"""A site as a Flower node that carries bytes and never fetches or runs an app bundle.

This is the only module of the site that uses Flower's non-public names.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from trialweave_protocol import flower as agreed

os.environ.update(agreed.SWITCHES)

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import HEARTBEAT_PATIENCE, ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    DeactivateNodeRequest,
    PullMessagesRequest,
    PushMessagesRequest,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

Handler = Callable[[bytes], bytes]
Request = TypeVar("Request")
Response = TypeVar("Response")

FAILURE = "the site could not answer"
RETRY_SECONDS = 1.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attachment:
    """Where a node attaches, and as whom."""

    address: str
    """The link's `host:port`."""
    authority: bytes
    """The PEM certificate that the link's own must chain to."""
    key: EllipticCurvePrivateKey = field(repr=False)
    """The node's key, whose public half the analyst has enrolled."""
    heartbeat_seconds: float = 30.0
    """From 10 to 1800. The link counts the node as offline after twice this much silence."""


def serve_node(attachment: Attachment, handle: Handler) -> None:
    """Answer messages, one at a time, until interrupted or refused by the link."""
    signer = NodeAuthHttpInterceptor(attachment.key, attachment.key.public_key())
    with FleetHttpClient.from_server_address(
        attachment.address, False, attachment.authority, [signer]
    ) as client:
        node = _activate(client, attachment)
        stopped = threading.Event()
        heart = threading.Thread(
            target=_beat, args=(client, node, attachment.heartbeat_seconds, stopped), daemon=True
        )
        heart.start()
        try:
            while True:
                # The link's guard holds an empty pull open, so this loop does not spin.
                pulled = _persist(client.PullMessages, PullMessagesRequest(node=node))
                for encoded in pulled.messages_list:
                    _push(client, node, _answer(message_from_proto(encoded), handle))
        finally:
            stopped.set()
            heart.join()
            # Giving up the lease lets a restarted node attach at once.
            with suppress(httpx.HTTPError):
                client.DeactivateNode(DeactivateNodeRequest(node_id=node.node_id))


def _answer(message: Message, handle: Handler) -> Message:
    try:
        payload = agreed.payload_of(message)
        if payload is None:
            raise ValueError("the message holds no payload")
        reply = handle(payload)
        if len(reply) > agreed.LARGEST_PAYLOAD:
            raise ValueError(f"a reply of {len(reply)} bytes is more than the link carries")
        content = RecordDict({agreed.RECORD: ConfigRecord({agreed.FIELD: reply})})
    except Exception:
        # An exception's text can quote a patient's value, so it stays in the site's log.
        logger.exception("A message could not be answered.")
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, FAILURE), reply_to=message)
    return Message(content, reply_to=message)


def _push(client: FleetHttpClient, node: Node, reply: Message) -> None:
    fields = agreed.inline({reply.object_id: message_to_proto(reply)})
    try:
        _persist(client.PushMessages, PushMessagesRequest(node=node, **fields))
    except httpx.HTTPStatusError as error:
        # Usually the analyst has left. One who is still waiting will ask again.
        logger.warning("The link refused a reply with status %d.", error.response.status_code)


def _activate(client: FleetHttpClient, attachment: Attachment) -> Node:
    request = ActivateNodeRequest(
        public_key=public_key_to_bytes(attachment.key.public_key()),
        heartbeat_interval=attachment.heartbeat_seconds,
    )
    # The link refuses an unknown key just as it does a key whose last process still holds the
    # lease. Only outlasting the lease tells them apart.
    lease_ends = time.monotonic() + HEARTBEAT_PATIENCE * attachment.heartbeat_seconds
    while True:
        lapsed = time.monotonic() > lease_ends
        try:
            return Node(node_id=_persist(client.ActivateNode, request).node_id)
        except httpx.HTTPStatusError as error:
            if lapsed:
                raise PermissionError(
                    f"The link at {attachment.address} refuses this site. Check that its key is "
                    "enrolled, that no other agent uses the key, and that its clock is right."
                ) from error
        time.sleep(RETRY_SECONDS)


def _beat(client: FleetHttpClient, node: Node, seconds: float, stopped: threading.Event) -> None:
    request = SendNodeHeartbeatRequest(node=node, heartbeat_interval=seconds)
    # Four beats to a lease, so that a lost one does no harm.
    while not stopped.wait(seconds / 2):
        with suppress(httpx.HTTPError):
            client.SendNodeHeartbeat(request)


def _persist(call: Callable[[Request], Response], request: Request) -> Response:
    """Make a call, waiting for as long as the link is out of reach."""
    reported = False
    while True:
        try:
            return call(request)
        except httpx.TransportError as error:
            # Pausing first keeps the log quiet when the site is being stopped with the link.
            time.sleep(RETRY_SECONDS)
            if not reported:
                logger.warning("The link is out of reach (%s). Trying again.", error)
                reported = True
