"""What both ends of a Flower link agree on. This module does not import Flower."""

import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import StrEnum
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
# All that a site says when it cannot reply.
FAILURE = "the site could not answer"

LARGEST_BODY = 128 * 2**20
# The margin leaves room for Flower's metadata around the payload.
LARGEST_PAYLOAD = LARGEST_BODY - 2**16

# The guard says in this header why it turned a caller away.
REFUSAL_HEADER = "trialweave-refusal"


class Turned(StrEnum):
    CLOSED = "closed"
    NO_TOKEN = "no-token"
    NOT_ENROLLED = "not-enrolled"
    CLOCK = "clock"
    IN_USE = "in-use"
    TOO_LARGE = "too-large"
    TOO_FAST = "too-fast"
    CUT_SHORT = "cut-short"


_REFUSALS: dict[str, str] = {
    Turned.NO_TOKEN: "does not accept this analyst's keys: they were revoked or replaced, or the "
    "link lacks the current manifest. Ask the federation's operator.",
    Turned.NOT_ENROLLED: "does not know this site's key: it was never enrolled, was removed or "
    "has been replaced. Send enrolment.json to the operator.",
    Turned.IN_USE: "already has an agent attached with this site's key. Stop that one first.",
    Turned.TOO_LARGE: "refuses a request of this size.",
}
# By OpenSSL's words for each fault; the last matches any other.
_CERTIFICATE_FAULTS = {
    "has expired": "has expired, or this computer's clock is far ahead. Its operator renews it "
    "with `trialweave federation renew`.",
    "not yet valid": "is not valid yet, so this computer's clock is behind. Set the clock.",
    "mismatch": "is for another address. Ask the operator for the current manifest.",
    "": "is not from the certificate authority in the manifest. Ask the operator for the current "
    "manifest, and have any proxy that inspects TLS pass this address untouched.",
}


def token_digest(token: bytes) -> str:
    """All that the link keeps of the analyst's token."""
    return hashlib.sha256(token).hexdigest()


def refusal_in(address: str, headers: Mapping[str, str]) -> str | None:
    """Why the guard refused, where asking again would not help."""
    reason = headers.get(REFUSAL_HEADER, "")
    if reason == Turned.CLOCK:
        return clock_fault(address, seconds_ahead(headers))
    return f"The link at {address} {_REFUSALS[reason]}" if reason in _REFUSALS else None


def certificate_fault(address: str, failure: str) -> str | None:
    """The cause of a failure to connect, if it lies in the link's certificate."""
    if "CERTIFICATE_VERIFY_FAILED" not in failure:
        return None
    fault = next(text for sign, text in _CERTIFICATE_FAULTS.items() if sign in failure)
    return f"The certificate of the link at {address} {fault}"


def seconds_ahead(headers: Mapping[str, str]) -> float:
    """How far this computer's clock is ahead of the one that dated a response."""
    return (datetime.now(UTC) - parsedate_to_datetime(headers["date"])).total_seconds()


def clock_fault(address: str, ahead: float) -> str:
    return (
        f"This computer's clock is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} "
        f"that of the link at {address}. Set both from a time server."
    )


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
