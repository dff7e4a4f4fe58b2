"""What both ends of a Flower link agree on. This module does not import Flower."""

from typing import Any

# Flower reads these when it is imported, so they go into the environment first.
SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPERGRID_API_URL": "disabled://none",
}

# A message holds one record, which holds one field of bytes.
MESSAGE_TYPE = "query.trialweave"
RECORD = "trialweave"
FIELD = "payload"

LARGEST_BODY = 64 * 2**20
# The margin leaves room for Flower's metadata around the payload.
LARGEST_PAYLOAD = LARGEST_BODY - 2**16


def payload_of(message: Any) -> bytes | None:
    """The bytes in a Flower `Message`, or None if it holds an error or anything else."""
    if not message.has_content():
        return None
    payload = message.content.config_records.get(RECORD, {}).get(FIELD)
    return payload if isinstance(payload, bytes) else None


def inline(encoded: dict[str, Any]) -> dict[str, list[Any]]:
    """The fields of a push request, from protobuf messages keyed by their object ids.

    Flower's own clients upload content as separate objects, at nine requests a round for each
    site. Content left inside the message, with a childless object tree, takes two.
    """
    for object_id, message in encoded.items():
        message.metadata.message_id = object_id
    return {
        "messages_list": list(encoded.values()),
        "message_object_trees": [{"object_id": object_id} for object_id in encoded],
    }
