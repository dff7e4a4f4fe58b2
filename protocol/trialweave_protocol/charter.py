"""The public files of a deployment: a site's enrolment, the federation's manifest, and letters."""

import re
from typing import Annotated, Literal, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_pem_public_key,
)
from pydantic import AfterValidator, ConfigDict, Field

from trialweave_protocol.errors import InputError, Refusal
from trialweave_protocol.keys import Key, Manifest, PrivateKeys, PublicKeys
from trialweave_protocol.wire import Wire

MANIFEST = "manifest.json"
ENROLMENT = "enrolment.json"
REQUEST, REPLY = ".request", ".reply"


def host_and_port(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([A-Za-z0-9._-]+)|\[([0-9A-Fa-f:]+)\]):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise InputError(f"{address!r} is not an address. Write HOST:PORT, as in 127.0.0.1:9443.")
    return match[1] or match[2], int(match[3])


def _address(address: str) -> str:
    try:
        host_and_port(address)
    except InputError as error:
        raise ValueError(str(error)) from None
    return address


def _node_key(pem: str) -> str:
    try:
        key = load_pem_public_key(pem.encode())
    except UnsupportedAlgorithm:
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("not an elliptic-curve key")
    # The link finds a node by these very bytes.
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def _certificate(pem: str) -> str:
    try:
        return x509.load_pem_x509_certificate(pem.encode()).public_bytes(Encoding.PEM).decode()
    except x509.InvalidVersion:
        raise ValueError("not a certificate") from None


def _usable(keys: PublicKeys) -> PublicKeys:
    """X25519 raises `ValueError` for the few keys, such as zero, with which no secret is shared."""
    for key in (keys.sealing, keys.masking):
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
    return keys


NodeKey = Annotated[str, AfterValidator(_node_key)]


class Compared(Wire):
    """A file whose fingerprint two people compare, by some other way than the file came."""

    @property
    def fingerprint(self) -> str:
        return "-".join(re.findall("....", self.digest(exclude={"signature"})[:32]))

    def has_fingerprint(self, typed: str) -> bool:
        return re.sub(r"[\s-]", "", typed.lower()) == self.fingerprint.replace("-", "")


class Enrolment(Compared):
    """What a site sends to the operator."""

    format: Literal[1]
    name: str = Field(min_length=1)
    keys: Annotated[PublicKeys, AfterValidator(_usable)]
    node: NodeKey

    @classmethod
    def of(cls, name: str, keys: PrivateKeys) -> Self:
        return cls(format=1, name=name, keys=keys.public, node=keys.public_node_key)


class LinkDetails(Wire):
    address: Annotated[str, AfterValidator(_address)]
    authority: Annotated[str, AfterValidator(_certificate)]
    token_digest: Key


class Charter(Compared):
    """What the operator sends to every site, as manifest.json."""

    format: Literal[1]
    members: Manifest
    link: LinkDetails | None = None
    nodes: dict[str, NodeKey] = {}  # a site that has none exchanges files
    tokens: dict[str, Key] = {}  # the digest of what each analyst shows the link
    signature: str = Field(default="", pattern="^([0-9a-f]{128})?$")

    def _signed_text(self) -> bytes:
        return b"manifest" + self.digest(exclude={"signature"}).encode()

    def signed_by(self, keys: PrivateKeys) -> Self:
        return self.model_copy(update={"signature": keys.sign(self._signed_text()).hex()})

    def follows(self, earlier: "Charter") -> bool:
        """Whether it is later, and signed by the operator whom the earlier one names."""
        try:
            earlier.members.coordinator.verify(bytes.fromhex(self.signature), self._signed_text())
        except Refusal:
            return False
        return self.members.revision > earlier.members.revision


class Letter(Wire):
    """A sealed request or reply, as a mailbox file."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1]
    site: str
    envelope: bytes
