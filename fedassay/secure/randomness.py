"""The only source of noise, samples and masks: AES-256 in counter mode."""

import hashlib
import json
import math
import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from scipy.special import ndtri

KEY_BYTES = 32
_ZEROS = memoryview(bytes(1 << 18))
_SMALL = 1 << 13


class Stream:
    """A cryptographic generator. One key gives one sequence, so never use a key twice."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def ring(self, shape: tuple[int, ...]) -> NDArray[np.int64]:
        """Uniform elements of the integers modulo 2^64."""
        count = math.prod(shape)
        words = np.empty(count + 2, dtype="<i8")  # The cipher asks for one spare block.
        target = words.data.cast("B")
        for start in range(0, 8 * count, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: 8 * count - start], target[start:])
        return words[:count].reshape(shape)

    def uniform(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Uniform on 2^52 points strictly between 0 and 1, symmetric about one half."""
        return ((self.ring(shape).view(np.uint64) >> np.uint64(12)) + 0.5) * 2.0**-52

    def normal(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Standard normal draws.

        A single floating-point draw can only take certain values, which lets an observer test
        guesses of the number it was added to. Each draw here is half the sum of four, the defence
        of Opacus's secure mode.
        """
        if math.prod(shape) <= _SMALL:  # The same draws, in fewer calls and more memory.
            return np.asarray(ndtri(self.uniform((4, *shape))).sum(axis=0) / 2)
        total = np.zeros(shape)
        for _ in range(4):
            total += ndtri(self.uniform(shape))
        return total / 2


def stream(seed: int | None, *context: str | int) -> Stream:
    """A stream keyed by the operating system or, given a seed, by the seed and the context.

    The context names the party, the purpose and the request, so that a change to one setting
    leaves every other draw alone. Whoever knows a seed can remove its noise.
    """
    if seed is None:
        return Stream(secrets.token_bytes(KEY_BYTES))
    return Stream(hashlib.sha256(json.dumps([seed, *context]).encode()).digest())
