"""What is inside the envelopes: one query and one reply per site per round."""

import hashlib
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any, Self

from pydantic import Field, TypeAdapter

from trialweave_protocol.errors import Code
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.wire import Wire

MOST_CALLS = 10_000

# Lists of signed statements as JSON, by their fingerprints. Many sites get the same long ones, so
# they travel beside a query's text, and are written and hashed once for all of them.
Enclosures = dict[str, bytes | memoryview]


class Trial(Wire):
    """The unit that answers. A site whose file has no trial column is one trial, with no label."""

    site: str
    label: str = ""

    def __str__(self) -> str:
        return f"{self.site}/{self.label}" if self.label else self.site


class Call(Wire):
    label: str = Field(max_length=1000)  # empty in a masked sum, where the site adds its trials up
    operation: str = Field(min_length=1, max_length=100)
    request: str  # as JSON text, so that a repeat is the same bytes
    analysis: str = ""  # whose permits and allowance it uses
    epoch: str = ""  # what the analysis's trials and their data are; empty if no matter
    evidence: tuple[str, ...] = ()  # among the query's enclosures

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.operation} {self.request}{self.epoch}".encode()).hexdigest()


class Query(Wire):
    """With no calls, it asks how each trial stands, and for what follows from the plan alone.

    With no contract either, it only brings a manifest.
    """

    contract: str
    calls: tuple[Call, ...] = Field(default=(), max_length=MOST_CALLS)
    members: dict[str, str] = {}  # the coordinator's marks of the plan's sites' keys
    revision: int = 0  # of the manifest that they are from
    manifest: str = ""  # the operator's latest, signed, as JSON
    plan: str = ""  # as JSON, with the first query, so that a steward needs no file
    standings: str = ""  # among the enclosures
    enclosures: dict[str, Any] = Field(default={}, exclude=True, repr=False)


class Statement(Wire):
    """A trial's answer or refusal, signed by itself so that it can be kept and passed on."""

    contract: str
    trial: Trial
    operation: str
    request: str  # the fingerprint of the call; empty in a standing
    rows: str = ""  # the digest of the request's rows
    permit: str = ""  # its key
    step: int = 0
    answer: str = ""
    refusal: Code | None = None
    signature: str = Field(default="", pattern="^([0-9a-f]{128})?$")

    def _signed_text(self) -> bytes:
        return b"statement" + self.model_copy(update={"signature": ""}).to_bytes()

    def signed_by(self, keys: PrivateKeys) -> Self:
        return self.model_copy(update={"signature": keys.sign(self._signed_text()).hex()})

    def verify(self, manifest: Manifest) -> None:
        manifest.keys_of(self.trial.site).verify(bytes.fromhex(self.signature), self._signed_text())


def fingerprint(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def enclosed(statements: Iterable[Statement]) -> Enclosures:
    text = _statements().dump_json(list(statements), exclude_defaults=True)
    return {fingerprint(text): text}


def statements_in(enclosure: bytes | memoryview) -> list[Statement]:
    return _statements().validate_json(bytes(enclosure))


@cache
def _statements() -> TypeAdapter[list[Statement]]:
    return TypeAdapter(list[Statement])


class Reply(Wire):
    envelope: str  # the mark of the envelope that it answers
    refusal: Code | None = None  # of the whole query
    statements: tuple[Statement, ...] = ()
