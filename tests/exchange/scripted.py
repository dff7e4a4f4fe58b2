"""A node that a test drives one call at a time."""

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.node_pb2 import Node
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from trialweave.exchange.authenticator import Roll
from trialweave.exchange.grid import nodes_of
from trialweave_protocol.flower import FIELD, RECORD, inline, token_digest
from trialweave_protocol.keys import PrivateKeys

TOKEN = "analyst-token"
# The tests' link follows the last of these.
ROLLS = [Roll(token_digest(TOKEN.encode()), {})]


class ScriptedNode:
    def __init__(self, access, enrolled=True):
        keys = PrivateKeys.generate()
        self.key, self.public_key, self.id = keys.node_key, keys.public_node_key.encode(), None
        if enrolled:
            name = f"site {len(ROLLS)}"
            nodes = {**ROLLS[-1].nodes, name: keys.public_node_key}
            ROLLS.append(Roll(ROLLS[-1].token_digest, nodes))
            self.id = nodes_of(access, nodes)[name].id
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
