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
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.wire import Floats

# A noisy figure is one limb, which wraps around by itself. An exact one has limbs of 32 bits that
# are held in 64, so that many can be added before any carry is due.
Limbs = NDArray[np.int64]
_NOISY, _EXACT = np.dtype(("<i8", (1,))), np.dtype(("<u4", (8,)))
_PLACES = 2.0 ** (32 * np.arange(8))
_EXACT_STEP, _LARGEST_EXACT = 2.0**-96, 2.0**140
_MOST_STEPS = 2.0**52  # some 10^14 times a figure's noise; 2,000 members' still fit in 64 bits
_TAG_BYTES = 16  # that the cipher adds to its stream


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
        form, heading, whole = _EXACT, "", np.append(values, 1.0) / _EXACT_STEP
        digits = np.floor(np.abs(whole)[:, None] / _PLACES) % _PLACES[1]
        limbs = (np.sign(whole)[:, None] * digits).astype(np.int64)
    else:
        # Held and not refused, since a refusal would tell of the data.
        whole = np.nan_to_num(values / steps).clip(-_MOST_STEPS, _MOST_STEPS).round()
        packed = base64.b64encode(zlib.compress(steps.astype("<f8").tobytes(), 1)).decode()
        form, heading, limbs = _NOISY, f"{packed} ", np.append(whole, 1).astype(np.int64)[:, None]
    # Hashed once, since it can name a thousand members.
    context = hashlib.sha256(context.encode()).hexdigest()
    own, nonce, zeros = roster.index(member), bytes(12), bytes(len(limbs) * form.itemsize)
    stream = bytearray(len(zeros) + _TAG_BYTES)
    pad = np.frombuffer(stream, form, len(limbs))
    for position, peer in enumerate(roster):
        if position != own:
            pair = f"{context} {min(own, position)} {max(own, position)}".encode()
            key = hashlib.sha256(keys.shared_with(manifest.keys_of(peer)) + pair).digest()
            # Each key serves one mask, so the nonce can be fixed. GCM's stream is counter mode's,
            # and OpenSSL makes it twice as fast.
            AESGCM(key).encrypt_into(nonce, zeros, None, stream)
            (np.add if own < position else np.subtract)(limbs, pad, out=limbs)
    return heading + base64.b64encode(_carry(limbs).astype(form.base).tobytes()).decode()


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
    if heading:
        values = limbs[:, 0] * _steps(heading, len(limbs) - 1)
    else:
        limbs = _carry(limbs)
        sign = np.where(limbs[:, -1] >= 2**31, -1, 1)
        values = sign * (_carry(sign[:, None] * limbs) @ _PLACES) * _EXACT_STEP
    if values[-1] != len(shares):
        raise ValueError("the masks of a sum do not cancel, so the sites hold different manifests")
    return values[:-1]


def figures_in(share: str) -> int:
    """How many figures a share holds, with the 1 at its end."""
    start = share.rfind(" ") + 1
    return (len(share) - start) * 3 // 4 // (_NOISY if start else _EXACT).itemsize


def _limbs(share: str) -> NDArray[np.integer]:
    heading, _, packed = share.rpartition(" ")
    return np.frombuffer(base64.b64decode(packed), _NOISY if heading else _EXACT)


def _steps(heading: str, width: int) -> Floats:
    try:
        raw = zlib.decompressobj().decompress(base64.b64decode(heading), 8 * width + 1)
    except zlib.error as error:
        raise ValueError("a share's steps are damaged") from error
    return np.append(np.frombuffer(raw, dtype="<f8", count=width), 1.0)


def _carry(limbs: Limbs) -> Limbs:
    for place in range(limbs.shape[1] - 1):
        limbs[:, place + 1] += limbs[:, place] >> 32
    return limbs & 0xFFFFFFFF if limbs.shape[1] > 1 else limbs
