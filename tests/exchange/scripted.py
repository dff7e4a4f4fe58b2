"""A node that a test drives one call at a time."""

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.node_pb2 import Node
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from trialweave.exchange.certificates import new_node_key
from trialweave.exchange.grid import enrol
from trialweave_protocol.flower import FIELD, RECORD, inline


class ScriptedNode:
    def __init__(self, access, enrolled=True):
        pair = new_node_key()
        self.public_key = pair.public
        self.key = load_pem_private_key(pair.private, password=None)
        self.id = enrol(access, {"site": pair.public})["site"] if enrolled else None
        signer = NodeAuthHttpInterceptor(self.key, self.key.public_key())
        self.client = FleetHttpClient.from_server_address(
            access.address, False, access.authority, [signer]
        )

    def attach(self, heartbeat_seconds=30):
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self.public_key, heartbeat_interval=heartbeat_seconds
        )
        return self.client.ActivateNode(request).node_id

    def detach(self):
        self.client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self.id))

    def pull(self):
        pulled = self.client.PullMessages(fleet_pb2.PullMessagesRequest(node=Node(node_id=self.id)))
        return [message_from_proto(encoded) for encoded in pulled.messages_list]

    def reply(self, message, payload):
        reply = Message(RecordDict({RECORD: ConfigRecord({FIELD: payload})}), reply_to=message)
        fields = inline({reply.object_id: message_to_proto(reply)})
        self.client.PushMessages(
            fleet_pb2.PushMessagesRequest(node=Node(node_id=self.id), **fields)
        )
