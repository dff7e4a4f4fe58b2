"""Who may call the link, and how often."""

import hmac
import logging
import time
from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Protocol

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from trialweave_protocol.flower import Turned, token_digest

# A round takes a site two calls.
CALLS_PER_SECOND = 50.0
BURST = 200.0
# Flower's own window for the age of a node's signed timestamp.
LEAST_AGE_SECONDS, MOST_AGE_SECONDS = -5.0, 305.0
LOG_PAUSE_SECONDS = 60.0

_STATUS = {
    Turned.CLOSED: HTTPStatus.NOT_FOUND,
    Turned.NO_TOKEN: HTTPStatus.UNAUTHORIZED,
    Turned.NOT_ENROLLED: HTTPStatus.UNAUTHORIZED,
    Turned.CLOCK: HTTPStatus.UNAUTHORIZED,
    Turned.IN_USE: HTTPStatus.CONFLICT,
    Turned.TOO_LARGE: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    Turned.TOO_FAST: HTTPStatus.TOO_MANY_REQUESTS,
    Turned.CUT_SHORT: HTTPStatus.BAD_REQUEST,
}

Headers = Mapping[bytes, bytes]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Roll:
    token_digest: str
    nodes: Mapping[str, str]  # each site's public key, as PEM
    analysts: Collection[str] = ()  # their tokens' digests


class Nodes(Protocol):
    def register(self, key: bytes) -> None: ...
    def detach(self, key: bytes) -> None: ...


class Refused(Exception):
    def __init__(self, reason: Turned, site: str | None = None) -> None:
        self.reason, self.site = reason, site


@dataclass
class _Allowance:
    calls: float = field(default_factory=lambda: BURST)
    counted_at: float = field(default_factory=time.monotonic)

    def spend(self) -> bool:
        now = time.monotonic()
        self.calls = min(BURST, self.calls + (now - self.counted_at) * CALLS_PER_SECOND)
        self.counted_at = now
        allowed = self.calls >= 1
        self.calls -= allowed
        return allowed


class Authenticator:
    def __init__(self, roll: Callable[[], Roll], nodes: Nodes) -> None:
        self._read_roll, self._nodes = roll, nodes
        self.roll = Roll("", {})
        self._sites: dict[bytes, str] = {}
        # Strangers share one allowance, under None, so that they cannot grow these tables.
        self._allowances: dict[str | None, _Allowance] = defaultdict(_Allowance)
        self._quiet_until: dict[tuple[Turned, str | None], float] = defaultdict(float)

    def admit_analyst(self, headers: Headers) -> None:
        self._refresh()
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        shown, accepted = token_digest(token), (self.roll.token_digest, *self.roll.analysts)
        known = any(hmac.compare_digest(shown, each) for each in accepted)
        if scheme != b"Bearer" or not known:
            raise Refused(Turned.NO_TOKEN)

    def admit_site(self, headers: Headers) -> str:
        """Flower checks the signature too, but after reading the body, and it names no cause."""
        self._refresh()
        try:
            key, stamp = b64decode(headers[b"flwr-public-key"]), headers[b"flwr-timestamp"]
            site, verifier = self._sites[key], load_pem_public_key(key)
            assert isinstance(verifier, ec.EllipticCurvePublicKey)
            verifier.verify(b64decode(headers[b"flwr-signature"]), stamp, ec.ECDSA(hashes.SHA256()))
            age = (datetime.now(UTC) - datetime.fromisoformat(stamp.decode())).total_seconds()
        except (KeyError, ValueError, TypeError, InvalidSignature):
            raise Refused(Turned.NOT_ENROLLED) from None
        if not self._allowances[site].spend():
            raise Refused(Turned.TOO_FAST, site)
        if not LEAST_AGE_SECONDS < age < MOST_AGE_SECONDS:
            raise Refused(Turned.CLOCK, site)
        return site

    def make_room_for(self, site: str) -> None:
        """End the lease of the site's last agent, which Flower would otherwise sit out."""
        logger.info("The site %(site)s is attaching.", {"site": site})
        self._nodes.detach(self.roll.nodes[site].encode())

    def turn_away(self, refusal: Refused) -> tuple[HTTPStatus, Turned]:
        reason, site = refusal.reason, refusal.site
        if site is None and not self._allowances[None].spend():
            reason = Turned.TOO_FAST
        if time.monotonic() >= self._quiet_until[reason, site]:
            self._quiet_until[reason, site] = time.monotonic() + LOG_PAUSE_SECONDS
            logger.warning("A call was refused: %(reason)s.", {"reason": reason, "site": site})
        return _STATUS[reason], reason

    def _refresh(self) -> None:
        roll = self._read_roll()
        if roll is self.roll:
            return
        sites = {key.encode(): site for site, key in roll.nodes.items()}
        for key in sites:
            self._nodes.register(key)
        for key in self._sites.keys() - sites.keys():
            self._nodes.detach(key)
        self.roll, self._sites = roll, sites
