"""Masked sums: each pair of members adds and subtracts one mask, so only the total can be read.

Numbers are fixed point modulo 2^256 with 96 fractional bits. The total is exact to 2^-96 per
member, and a number of 2^140 or more is refused, so that no total can wrap around. Each share ends
with a 1, so the total ends with the number of members, unless the masks failed to cancel.
"""

import base64
import hashlib
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.wire import Floats

# Limbs of 32 bits are held in 64, so that many can be added before any carry is due.
Limbs = NDArray[np.int64]
_LIMBS = 8
_LIMB = 2.0**32
_PLACES = _LIMB ** (np.arange(_LIMBS) - 3)
_LARGEST = 2.0**140
_BLOCK = 16  # the cipher asks for this many bytes to spare


def mask(
    values: Floats,
    member: str,
    roster: Sequence[str],
    keys: PrivateKeys,
    manifest: Manifest,
    context: str,
) -> str:
    """One site's share. `context` must name the request, so that no mask is used twice."""
    if not (np.abs(values) < _LARGEST).all():
        raise Refusal(Code.NOT_ESTIMABLE, "a sum is too large to mask; rescale the variable")
    values = np.append(values, 1.0)
    above = np.floor(np.abs(values)[:, None] / _PLACES)
    digits = above - np.floor(above / _LIMB) * _LIMB
    limbs = (np.sign(values)[:, None] * digits).astype(np.int64)
    own = roster.index(member)
    zeros, stream = bytes(4 * limbs.size), bytearray(4 * limbs.size + _BLOCK)
    pad = _from_bytes(memoryview(stream)[: len(zeros)])
    for position, peer in enumerate(roster):
        if position != own:
            pair = f"{context} {min(own, position)} {max(own, position)}".encode()
            key = hashlib.sha256(keys.shared_with(manifest.keys_of(peer)) + pair).digest()
            # Each key serves one mask, so the nonce can be fixed. GCM's stream is counter mode's,
            # and OpenSSL makes it twice as fast.
            Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor().update_into(zeros, stream)
            (np.add if own < position else np.subtract)(limbs, pad, out=limbs)
    return base64.b64encode(_carry(limbs).astype("<u4").tobytes()).decode()


def total(shares: Sequence[str]) -> Floats:
    """The sum of every member's values."""
    # One at a time, since a hundred sites' wide shares come to hundreds of megabytes.
    parts = (_from_bytes(base64.b64decode(share)) for share in shares)
    limbs = next(parts).astype(np.int64)
    for part in parts:
        if part.shape != limbs.shape:
            raise ValueError("the shares differ in length")
        limbs += part
    limbs = _carry(limbs)
    sign = np.where(limbs[:, -1] >= 2**31, -1, 1)
    values = sign * (_carry(sign[:, None] * limbs) @ _PLACES)
    if values[-1] != len(shares):
        raise ValueError("the masks of a sum do not cancel, so the sites hold different manifests")
    return values[:-1]


def _from_bytes(raw: bytes | memoryview) -> NDArray[np.uint32]:
    return np.frombuffer(raw, dtype="<u4").reshape(-1, _LIMBS)


def _carry(limbs: Limbs) -> Limbs:
    for place in range(_LIMBS - 1):
        limbs[:, place + 1] += limbs[:, place] >> 32
    return limbs & 0xFFFFFFFF
