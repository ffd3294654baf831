"""Random inputs from integer arithmetic alone, so that they are the same on every machine and with every NumPy."""

import math
import zlib

import numpy as np

from samebits.check.trial import Array


class Draw:
    """A stream of SplitMix64 integers, for arrays of one shape."""

    def __init__(self, seed: str, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.position = zlib.crc32(seed.encode()) << 32

    def integers(self, low: int, high: int, *, by_row: bool = False) -> Array:
        """From `low` to `high`, inclusive."""
        shape = (*self.shape[:-1], 1) if by_row else self.shape
        x = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(self.position)
        self.position += x.size
        for multiplier, shift in (0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31):
            x *= np.uint64(multiplier)
            x ^= x >> np.uint64(shift)
        return np.broadcast_to((x % np.uint64(high - low + 1)).astype(np.int64).reshape(shape) + low, self.shape)

    def one_in(self, count: int, *, by_row: bool = False) -> Array:
        return np.equal(self.integers(1, count, by_row=by_row), 1)

    def normal(self) -> Array:
        """FP32, close to a normal distribution of variance 1. Every step is exact."""
        total = self.integers(-(2**20), 2**20) + self.integers(-(2**20), 2**20) + self.integers(-(2**20), 2**20)
        return np.asarray(np.ldexp(total.astype(np.float32), -20))
