"""Masked sums: each pair of members adds and subtracts one mask, so only the total can be read.

A share is whole multiples of public steps, and ends with a 1. So the total ends with the number of
members, unless the masks failed to cancel. Figures with noise have steps of their own and take 64
bits. Exact ones have steps of 2^-96 and take 256; one of 2^140 or more is refused, so that no total
can wrap around.
"""

import base64
import hashlib
import zlib
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.wire import Floats

# Limbs of 32 bits are held in 64, so that many can be added before any carry is due.
Limbs = NDArray[np.int64]
_LIMB = 2.0**32
_NOISY_LIMBS, _EXACT_LIMBS = 2, 8
_EXACT_STEP, _LARGEST_EXACT = 2.0**-96, 2.0**140
_MOST_STEPS = 2.0**52  # some 10^14 times a figure's noise; 2,000 members' still fit in 64 bits
_BLOCK = 16  # the cipher asks for this many bytes to spare


def mask(
    values: Floats,
    member: str,
    roster: Sequence[str],
    keys: PrivateKeys,
    manifest: Manifest,
    context: str,
    steps: Floats | None = None,
) -> str:
    """One site's share. `context` must name the request, so that no mask is used twice."""
    if steps is None:
        if not (np.abs(values) < _LARGEST_EXACT).all():
            raise Refusal(Code.NOT_ESTIMABLE, "a sum is too large to mask; rescale the variable")
        count, heading, whole = _EXACT_LIMBS, "", np.append(values, 1.0) / _EXACT_STEP
    else:
        # Held and not refused, since a refusal would tell of the data.
        whole = np.nan_to_num(values / steps).clip(-_MOST_STEPS, _MOST_STEPS).round()
        packed = base64.b64encode(zlib.compress(steps.astype("<f8").tobytes(), 1)).decode()
        count, heading, whole = _NOISY_LIMBS, f"{packed} ", np.append(whole, 1.0)
    above = np.floor(np.abs(whole)[:, None] / _LIMB ** np.arange(count))
    digits = above - np.floor(above / _LIMB) * _LIMB
    limbs = (np.sign(whole)[:, None] * digits).astype(np.int64)
    own = roster.index(member)
    zeros, stream = bytes(4 * limbs.size), bytearray(4 * limbs.size + _BLOCK)
    pad = _from_bytes(memoryview(stream)[: len(zeros)], count)
    for position, peer in enumerate(roster):
        if position != own:
            pair = f"{context} {min(own, position)} {max(own, position)}".encode()
            key = hashlib.sha256(keys.shared_with(manifest.keys_of(peer)) + pair).digest()
            # Each key serves one mask, so the nonce can be fixed. GCM's stream is counter mode's,
            # and OpenSSL makes it twice as fast.
            Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor().update_into(zeros, stream)
            (np.add if own < position else np.subtract)(limbs, pad, out=limbs)
    return heading + base64.b64encode(_carry(limbs).astype("<u4").tobytes()).decode()


def total(shares: Sequence[str]) -> Floats:
    """The sum of every member's values."""
    heading = shares[0].rpartition(" ")[0]
    # One at a time, since a hundred sites' wide shares come to hundreds of megabytes.
    parts = map(_limbs, shares)
    limbs = next(parts).astype(np.int64)
    for part in parts:
        if part.shape != limbs.shape:
            raise ValueError("the shares differ in length")
        limbs += part
    limbs = _carry(limbs)
    sign = np.where(limbs[:, -1] >= 2**31, -1, 1)
    whole = sign * (_carry(sign[:, None] * limbs) @ _LIMB ** np.arange(limbs.shape[1]))
    values = whole * (_steps(heading, len(whole) - 1) if heading else _EXACT_STEP)
    if values[-1] != len(shares):
        raise ValueError("the masks of a sum do not cancel, so the sites hold different manifests")
    return values[:-1]


def figures_in(share: str) -> int:
    """How many figures a share holds, with the 1 at its end."""
    return len(_limbs(share))


def _limbs(share: str) -> NDArray[np.uint32]:
    heading, _, packed = share.rpartition(" ")
    return _from_bytes(base64.b64decode(packed), _NOISY_LIMBS if heading else _EXACT_LIMBS)


def _steps(heading: str, width: int) -> Floats:
    try:
        raw = zlib.decompressobj().decompress(base64.b64decode(heading), 8 * width + 1)
    except zlib.error as error:
        raise ValueError("a share's steps are damaged") from error
    return np.append(np.frombuffer(raw, dtype="<f8", count=width), 1.0)


def _from_bytes(raw: bytes | memoryview, count: int) -> NDArray[np.uint32]:
    return np.frombuffer(raw, dtype="<u4").reshape(-1, count)


def _carry(limbs: Limbs) -> Limbs:
    for place in range(limbs.shape[1] - 1):
        limbs[:, place + 1] += limbs[:, place] >> 32
    return limbs & 0xFFFFFFFF
