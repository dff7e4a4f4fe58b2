"""Each party's keys, and the manifest that names a federation's public ones."""

import hashlib
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import Field

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.wire import Wire

MOST_SITES = 1000
MOST_ANALYSTS = 100
OPERATOR = "the operator"  # or whoever has a copy of the coordinator's keys

Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


def _hashed(parts: Iterable[bytes]) -> bytes:
    """As if they were joined, which would copy a large message."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


class PublicKeys(Wire):
    signing: Key
    sealing: Key
    masking: Key

    def verify(self, signature: bytes, *message: bytes) -> None:
        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.signing))
            key.verify(signature, _hashed(message))
        except InvalidSignature:
            raise Refusal(Code.BAD_MESSAGE, "a signature does not match its sender") from None

    @property
    def sealing_key(self) -> X25519PublicKey:
        return X25519PublicKey.from_public_bytes(bytes.fromhex(self.sealing))


def _derive(secret: str, purpose: str) -> bytes:
    return hashlib.blake2b(purpose.encode(), key=bytes.fromhex(secret), digest_size=32).digest()


class PrivateKeys(Wire):
    """One secret, from which each purpose gets a key of its own.

    Rotation adds a second, for every key that others know the public half of. The first stays,
    since the ledger's hashes and the site's random choices must outlast a rotation.
    """

    format: Literal[1]
    secret: Key = Field(repr=False)
    identity: Key | None = Field(default=None, repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(format=1, secret=secrets.token_hex(32))

    def rotated(self) -> Self:
        return type(self)(format=1, secret=self.secret, identity=secrets.token_hex(32))

    def derive(self, purpose: str) -> bytes:
        """A key that rotation leaves as it is."""
        return _derive(self.secret, purpose)

    def _current(self, purpose: str) -> bytes:
        return _derive(self.identity or self.secret, purpose)

    @property
    def link_token(self) -> str:
        """What a coordinator shows the link."""
        return self._current("link token").hex()

    @property
    def node_key(self) -> ec.EllipticCurvePrivateKey:
        """What a site shows the link. Flower accepts only NIST curves."""
        # Dropping a bit keeps the number below the curve's order.
        return ec.derive_private_key(int.from_bytes(self._current("node")) // 2 + 1, ec.SECP256R1())

    @property
    def public_node_key(self) -> str:
        key = self.node_key.public_key()
        return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()

    @cached_property
    def _signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self._current("signing"))

    @cached_property
    def sealing_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self._current("sealing"))

    @cached_property
    def _masking_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self._current("masking"))

    @cached_property
    def public(self) -> PublicKeys:
        return PublicKeys(
            signing=self._signing_key.public_key().public_bytes_raw().hex(),
            sealing=self.sealing_key.public_key().public_bytes_raw().hex(),
            masking=self._masking_key.public_key().public_bytes_raw().hex(),
        )

    @cached_property
    def _agreed(self) -> dict[str, bytes]:
        return {}

    def sign(self, *message: bytes) -> bytes:
        return self._signing_key.sign(_hashed(message))

    def shared_with(self, peer: PublicKeys) -> bytes:
        if peer.masking not in self._agreed:
            peer_key = X25519PublicKey.from_public_bytes(bytes.fromhex(peer.masking))
            self._agreed[peer.masking] = self._masking_key.exchange(peer_key)
        return self._agreed[peer.masking]


class Manifest(Wire):
    """Who is in a federation."""

    format: Literal[1]
    coordinator: PublicKeys
    sites: dict[str, PublicKeys] = Field(max_length=MOST_SITES)
    analysts: dict[str, PublicKeys] = Field(default={}, max_length=MOST_ANALYSTS)
    revision: int = 0  # rises with each change

    @property
    def askers(self) -> dict[str, PublicKeys]:
        """Everyone whose queries a site reads."""
        return {OPERATOR: self.coordinator, **self.analysts}

    @cached_property
    def marks(self) -> dict[str, str]:
        """A short name for each site's keys, by which two parties see that they hold the same."""
        return {site: keys.digest()[:16] for site, keys in self.sites.items()}

    def keys_of(self, site: str) -> PublicKeys:
        if site not in self.sites:
            raise Refusal(Code.BAD_MESSAGE, f"{site!r} is not in the federation")
        return self.sites[site]
