"""Secret randomness that repeats: the same purpose always gets the same draws.

Fresh noise on a repeated question could be averaged away.
"""

import hashlib
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from scipy.special import ndtri

from trialweave_protocol.wire import Floats

Words = NDArray[np.uint64]
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Draws:
    key: bytes

    def about(self, *purpose: object) -> "Draws":
        return Draws(self._hash(repr(purpose), 32))

    @property
    def name(self) -> str:
        """Equal for equal draws, and no help in guessing them."""
        return self._hash("name", 16).hex()

    def words(self, count: int) -> Words:
        stream = Cipher(algorithms.AES(self.key), modes.CTR(bytes(16))).encryptor()
        return np.frombuffer(stream.update(bytes(8 * count)), dtype="<u8")

    def normal(self, count: int) -> Floats:
        return ndtri(uniform(self.words(count)))

    def normal_for(self, name: str) -> float:
        """One draw. A site names thousands, a few at a time, so NumPy would only slow it."""
        return _NORMAL.inv_cdf(((self.word_for(name) >> 12) + 0.5) / 2.0**52)

    def word_for(self, name: str) -> int:
        return int.from_bytes(self._hash(name, 8), "little")

    def scramble(self, first: Words, second: Words) -> Words:
        """A keyed hash of each pair of words."""
        cipher = Cipher(algorithms.AES(self.key), modes.ECB()).encryptor()
        blocks = np.column_stack([first, second]).astype("<u8").tobytes()
        return np.frombuffer(cipher.update(blocks), dtype="<u8")[::2]

    def _hash(self, text: str, size: int) -> bytes:
        return hashlib.blake2b(text.encode(), key=self.key, digest_size=size).digest()


def secret_draws(secret: bytes) -> Draws:
    return Draws(hashlib.sha256(secret).digest())


def uniform(words: Words) -> Floats:
    """Strictly between 0 and 1."""
    return ((words >> np.uint64(12)) + 0.5) / 2.0**52
