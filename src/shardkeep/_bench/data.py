"""The bytes that a benchmark writes. They are made in the engine's own buffers, so a rank holds none of its state."""

from __future__ import annotations

import secrets
import time
from functools import cache

import numpy as np
import numpy.typing as npt
import xxhash

_ROW = 16 << 10  # words; a row stays in a core's own cache


@cache
def _pool() -> npt.NDArray[np.uint64]:
    return np.frombuffer(secrets.token_bytes(8 * _ROW), np.uint64)


class Data:
    """One rank's bytes for one checkpoint.

    Each row of 128 KiB is a pool of random words, XORed with a key of its own. That is as quick as a copy, and leaves
    no run of bytes that occurs twice for a compressor or a deduplicating store to find.
    """

    def __init__(self) -> None:
        self._seed = secrets.randbits(64)
        self._pool = _pool()
        self._spent: list[float] = []
        self._sizes: list[int] = []

    @property
    def seconds(self) -> float:
        """The CPU time that `fill` took, over all threads."""
        return sum(self._spent)

    @property
    def made(self) -> int:
        return sum(self._sizes)

    def fill(self, name: str, start: int, buffer: memoryview) -> None:
        began = time.thread_time()
        size = len(buffer)
        rows, rest = divmod(size // 8, _ROW)
        spots = range(start, start + 8 * _ROW * (rows + 2), 8 * _ROW)
        keys = np.array([xxhash.xxh3_64_intdigest(f"{name}@{at}".encode(), self._seed) for at in spots], np.uint64)
        words = np.frombuffer(buffer, np.uint64, size // 8)
        if rows:
            np.bitwise_xor(self._pool, keys[:rows, None], out=words[: rows * _ROW].reshape(rows, _ROW))
        if rest:
            np.bitwise_xor(self._pool[:rest], keys[rows], out=words[rows * _ROW :])
        if tail := size % 8:
            buffer[size - tail :] = keys[-1:].tobytes()[:tail]
        self._sizes.append(size)
        self._spent.append(time.thread_time() - began)
