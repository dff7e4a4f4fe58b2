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

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from trialweave_protocol import flower as agreed
from trialweave_protocol.errors import InputError

os.environ.update(agreed.SWITCHES)

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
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
    """The node's key, whose public half is in the link's manifest."""
    heartbeat_seconds: float = 30.0
    """From 10 to 1800. The link counts the node as offline after twice this much silence."""
    note_contact: Callable[[], None] = lambda: None
    """Called whenever the link has accepted the node or its heartbeat."""


def serve_node(attachment: Attachment, handle: Handler) -> None:
    """Answer messages, one at a time, until interrupted or refused by the link."""
    signer = NodeAuthHttpInterceptor(attachment.key, attachment.key.public_key())
    with FleetHttpClient.from_server_address(
        attachment.address, False, attachment.authority, [signer]
    ) as client:
        node, stopped = Node(), threading.Event()
        heart = threading.Thread(
            target=_beat, args=(client, node, attachment, stopped), daemon=True
        )
        heart.start()
        try:
            _stay_attached(client, node, attachment, handle)
        finally:
            stopped.set()
            heart.join()
            # Analysts then see at once that the site has gone.
            if node.node_id:
                with suppress(httpx.HTTPError):
                    client.DeactivateNode(DeactivateNodeRequest(node_id=node.node_id))


def _stay_attached(
    client: FleetHttpClient, node: Node, attachment: Attachment, handle: Handler
) -> None:
    """Attach afresh after any trouble, since that makes analysts resend what it may have lost."""
    request = ActivateNodeRequest(
        public_key=public_key_to_bytes(attachment.key.public_key()),
        heartbeat_interval=attachment.heartbeat_seconds,
    )
    reported = ""
    while True:
        try:
            node.node_id, reported = client.ActivateNode(request).node_id, ""
            logger.info("Attached to the link at %s.", attachment.address)
            attachment.note_contact()
            while True:
                # The link's guard holds an empty pull open, so this loop does not spin.
                for encoded in client.PullMessages(PullMessagesRequest(node=node)).messages_list:
                    reply = _answer(message_from_proto(encoded), handle)
                    fields = agreed.inline({reply.object_id: message_to_proto(reply)})
                    client.PushMessages(PushMessagesRequest(node=node, **fields))
        except httpx.HTTPError as error:
            trouble = _trouble(error, attachment.address, has_attached=bool(node.node_id))
        # Pausing first keeps the log quiet when the site is being stopped with the link.
        time.sleep(RETRY_SECONDS)
        if trouble != reported:
            logger.warning("%s Trying again.", trouble)
            reported = trouble


def _trouble(error: httpx.HTTPError, address: str, has_attached: bool) -> str:
    """What went wrong. A fault in the set-up ends an agent that is starting, whose steward is
    there to read it; one that has been running waits for the cure, unless it was removed."""
    removed = False
    if isinstance(error, httpx.HTTPStatusError):
        headers = error.response.headers
        fault = agreed.refusal_in(address, headers)
        removed = headers.get(agreed.REFUSAL_HEADER) == agreed.Turned.NOT_ENROLLED
        passing = f"The link at {address} answered with status {error.response.status_code}."
    else:
        fault = agreed.certificate_fault(address, str(error))
        passing = f"The link at {address} is out of reach ({error})."
    if fault and (removed or not has_attached):
        raise InputError(fault)
    return fault or passing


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
        # An exception's text can quote a patient's value, so it is never sent.
        logger.exception("A message could not be answered.")
        error = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, agreed.FAILURE)
        return Message(error, reply_to=message)
    return Message(content, reply_to=message)


def _beat(
    client: FleetHttpClient, node: Node, attachment: Attachment, stopped: threading.Event
) -> None:
    seconds = attachment.heartbeat_seconds
    # Four beats to a lease, so that a lost one does no harm.
    while not stopped.wait(seconds / 2):
        with suppress(httpx.HTTPError):
            request = SendNodeHeartbeatRequest(node=node, heartbeat_interval=seconds)
            if client.SendNodeHeartbeat(request).success:
                attachment.note_contact()
