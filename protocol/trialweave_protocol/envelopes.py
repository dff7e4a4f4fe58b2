"""Messages signed by their sender and sealed to their recipient."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import TypeVar, cast

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite
from pydantic import ValidationError

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys, PublicKeys
from trialweave_protocol.messages import MOST_CALLS, Query, fingerprint
from trialweave_protocol.wire import Wire

MOST_BYTES = 120_000_000
_FORMAT = b"trialweave/1\n"
_ANY_FORMAT = re.compile(rb"trialweave/\d+\n")
_LATER = "the message is from a later version; upgrade trialweave"
_SIGNATURE_BYTES = 64
_MARKED_BYTES = 2**16
_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)

Message = TypeVar("Message", bound=Wire)


class Unreadable(Refusal):
    """A message that a fresh copy would not mend. The detail gives the cure."""

    def __init__(self, detail: str) -> None:
        super().__init__(Code.BAD_MESSAGE, detail)


def require_size(envelope: bytes) -> None:
    if len(envelope) > MOST_BYTES:
        raise Unreadable(
            f"the message is larger than the limit of {MOST_BYTES // 10**6} MB; "
            "give the analyses fewer covariates or sites"
        )


def most_evidence() -> int:
    """In one message, which leaves room for its calls and the standings."""
    return MOST_BYTES * 7 // 8


def first_part(items: Iterable[Message]) -> list[Message]:
    """The calls or statements that go in one message. The rest are not drawn from `items`.

    A site with many trials can need several messages in a round.
    """
    part, size = [], 0
    for item in islice(items, MOST_CALLS):
        part.append(item)
        size += len(item.to_bytes())
        # The other half is room for the item that crosses the line.
        if size > MOST_BYTES // 2:
            break
    return part


def _context(sender: PublicKeys, recipient: PublicKeys) -> bytes:
    return _FORMAT + f"{sender.signing}>{recipient.signing}".encode()


def seal(message: Wire, sender: PrivateKeys, recipient: PublicKeys) -> bytes:
    """The signature covers a query's enclosures through their fingerprints, which are in its text.

    Each follows on a line of its own, since JSON is written with no line breaks.
    """
    # One name for each stage, so that a large message is never in memory more than twice.
    context, text = _context(sender.public, recipient), message.to_bytes()
    enclosures = message.enclosures.values() if isinstance(message, Query) else ()
    text = b"\n".join([sender.sign(context, text) + text, *enclosures])
    text = _SUITE.encrypt(text, recipient.sealing_key, info=context)
    return _FORMAT + text


class _Anothers(Refusal):
    def __init__(self) -> None:
        super().__init__(Code.BAD_MESSAGE, "the envelope was altered or is another's")


def unseal_query(envelope: bytes, manifest: Manifest, site: PrivateKeys) -> tuple[str, Query]:
    """With its sender's name. An envelope names nobody, and opens only for the right pair."""
    for name, sender in manifest.askers.items():
        with suppress(_Anothers):
            return name, unseal(Query, envelope, sender, site)
    raise _Anothers


def unseal(
    kind: type[Message], envelope: bytes, sender: PublicKeys, recipient: PrivateKeys
) -> Message:
    require_size(envelope)
    if not envelope.startswith(_FORMAT):
        if _ANY_FORMAT.match(envelope):
            raise Unreadable(_LATER)
        raise Refusal(Code.BAD_MESSAGE, "the envelope's format is unknown")
    context = _context(sender, recipient.public)
    try:
        signed = _SUITE.decrypt(
            memoryview(envelope)[len(_FORMAT) :], recipient.sealing_key, info=context
        )
    except (InvalidTag, ValueError):
        raise _Anothers from None
    lines = _lines(signed, _SIGNATURE_BYTES)
    sender.verify(signed[:_SIGNATURE_BYTES], context, text := bytes(next(lines)))
    message = read(kind, text)
    if not isinstance(message, Query):
        return message
    enclosures = {fingerprint(each): each for each in islice(lines, MOST_CALLS)}
    named = {name for call in message.calls for name in call.evidence}
    if not named.union(filter(None, [message.standings])) <= enclosures.keys():
        raise Refusal(Code.BAD_MESSAGE, "an enclosure is not the one that was signed")
    return message.model_copy(update={"enclosures": enclosures})


def _lines(text: bytes, start: int) -> Iterator[memoryview]:
    """Without copying them."""
    while (end := text.find(b"\n", start)) >= 0:
        yield memoryview(text)[start:end]
        start = end + 1
    yield memoryview(text)[start:]


def mark_of(envelope: bytes) -> str:
    """Names an envelope. It starts with a key drawn for it alone, under which no other opens."""
    return fingerprint(envelope[:_MARKED_BYTES])


def read(kind: type[Message], text: bytes | str) -> Message:
    """Parse what another party wrote."""
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"not a valid {kind.__name__}: {first['msg']}"
        if first["type"] in ("extra_forbidden", "enum"):
            raise Unreadable(f"{_LATER} ({problem})") from None
        raise Refusal(Code.BAD_MESSAGE, problem) from None


# Every trial's model may be relayed at once, but an agent should not keep many long texts.
_read_short, _read_long = lru_cache(256)(read), lru_cache(16)(read)
_SHORT = 100_000


def read_repeated(kind: type[Message], text: str) -> Message:
    """`read`, for a text that several trials or analyses get. Callers share the result."""
    return cast(Message, (_read_short if len(text) < _SHORT else _read_long)(kind, text))
