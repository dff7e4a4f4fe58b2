"""Messages signed by their sender and sealed to their recipient."""

import hashlib
from functools import lru_cache
from typing import TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite
from pydantic import ValidationError

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import PrivateKeys, PublicKeys
from trialweave_protocol.wire import Wire

MOST_BYTES = 60_000_000
_FORMAT = b"trialweave/1\n"
_SIGNATURE_BYTES = 64
_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)

Message = TypeVar("Message", bound=Wire)


def _context(sender: PublicKeys, recipient: PublicKeys) -> bytes:
    return _FORMAT + f"{sender.signing}>{recipient.signing}".encode()


def seal(message: Wire, sender: PrivateKeys, recipient: PublicKeys) -> bytes:
    context, body = _context(sender.public, recipient), message.to_bytes()
    signed = sender.sign(context + body) + body
    return _FORMAT + _SUITE.encrypt(signed, recipient.sealing_key, info=context)


def unseal(
    kind: type[Message], envelope: bytes, sender: PublicKeys, recipient: PrivateKeys
) -> Message:
    if len(envelope) > MOST_BYTES:
        raise Refusal(Code.BAD_MESSAGE, f"the envelope is larger than {MOST_BYTES:,} bytes")
    if not envelope.startswith(_FORMAT):
        raise Refusal(Code.BAD_MESSAGE, "the envelope's format is unknown")
    context = _context(sender, recipient.public)
    try:
        signed = _SUITE.decrypt(envelope[len(_FORMAT) :], recipient.sealing_key, info=context)
    except (InvalidTag, ValueError):
        raise Refusal(Code.BAD_MESSAGE, "the envelope was altered or is another's") from None
    signature, body = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
    sender.verify(signature, context + body)
    return read(kind, body)


def read(kind: type[Message], text: bytes | str) -> Message:
    """Parse what another party wrote."""
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise Refusal(Code.BAD_MESSAGE, f"not a valid {kind.__name__}: {problem}") from None


@lru_cache(maxsize=16)
def read_repeated(kind: type[Message], text: str) -> Message:
    """`read`, for a text that every trial in the process is sent. Callers share the result."""
    return read(kind, text)


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
