"""On a SuperNode: hand each envelope to the site's agent, and return what that seals."""

import grpc
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from trialweave_relay import RECORD

METHOD = "/trialweave.Agent/Answer"
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]

app = ClientApp()


@app.query("site")
def site(message: Message, context: Context) -> Message:
    """A node that serves no trialweave site gives an empty name."""
    name = context.node_config.get("trialweave-site", "")
    return Message(RecordDict({RECORD: ConfigRecord({"site": name})}), reply_to=message)


@app.query("relay")
def relay(message: Message, context: Context) -> Message:
    envelope = message.content.config_records[RECORD]["envelope"]
    with grpc.insecure_channel(context.node_config["trialweave-agent"], OPTIONS) as channel:
        sealed = channel.unary_unary(METHOD)(envelope)
    return Message(RecordDict({RECORD: ConfigRecord({"envelope": sealed})}), reply_to=message)
