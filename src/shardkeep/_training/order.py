"""The arithmetic of a blend. Any stretch of the stream is computed from its position alone, with no replay.

Sample k of a dataset with rate r is due at time (k + 1/2) / r. The stream is all samples by time, the lower dataset
first at a tie. Saved positions depend on every bit of this file's results, so these must never change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_Words = NDArray[np.uint64]

LONGEST = 2**48  # samples in a stream; float64 tells their times apart with room to spare
_ROUNDS = 8
_STRIDE = 0x9E3779B97F4A7C15


class Merge:
    """Datasets interleaved at fixed rates, of which at least one is positive."""

    def __init__(self, rates: Sequence[float]) -> None:
        exponent = math.frexp(max(rates))[1]
        scaled = np.array([math.ldexp(rate, -exponent) for rate in rates])  # exact, so ties stay ties
        self._width = len(rates)
        self._live = np.flatnonzero(scaled > 2.0**-100)  # the others' first sample is never due
        self._rates = scaled[self._live]

    def stretch(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """For each position, its dataset and how many samples of that dataset came before."""
        first, datasets, numbers = self._around(start, stop)
        part = slice(start - int(first.sum()), stop - int(first.sum()))
        return self._live[datasets[part]], numbers[part]

    def counts(self, position: int) -> Ints:
        """How many of the first `position` samples come from each dataset."""
        first, datasets, _ = self._around(position, position)
        counts = np.zeros(self._width, np.int64)
        counts[self._live] = first + np.bincount(datasets[: position - int(first.sum())], minlength=len(first))
        return counts

    def _around(self, start: int, stop: int) -> tuple[Ints, Ints, Ints]:
        """A stretch that holds the one asked for, and the counts at its beginning."""
        margin = len(self._rates) + 1  # at any time, each dataset is within half a sample of its share
        first, last = self._due_before(max(0, start - margin)), self._due_before(stop + margin)
        lengths = last - first
        datasets = np.repeat(np.arange(len(first)), lengths)
        numbers = np.arange(len(datasets)) + (first - (np.cumsum(lengths) - lengths))[datasets]
        order = np.argsort((numbers + 0.5) / self._rates[datasets], kind="stable")
        return first, datasets[order], numbers[order]

    def _due_before(self, position: int) -> Ints:
        time = position / self._rates.sum()
        counts: Ints = np.floor(time * self._rates + 0.5).astype(np.int64)
        # The estimate may be one off by rounding. The division that orders the stream decides.
        counts -= (counts - 0.5) / self._rates >= time
        counts += (counts + 0.5) / self._rates < time
        return counts


def shuffled(numbers: Ints, sizes: Ints, datasets: Ints, seed: int) -> Ints:
    """Map sample `numbers` to indices in their datasets. Every pass over a dataset is another permutation of it.

    A Feistel network permutes the next power of 4, and is applied again to whatever lands past the dataset's end.
    """
    limits = sizes.astype(np.uint64)
    passes, items = np.divmod(numbers.astype(np.uint64), limits)
    keys = scramble(scramble(scramble(np.array([seed], np.uint64)) ^ datasets.astype(np.uint64)) ^ passes)
    halves = np.maximum(2, (np.frexp(sizes - 1)[1] + 1) // 2).astype(np.uint64)
    todo = np.arange(len(items))
    while len(todo):
        half, key = halves[todo], keys[todo]
        mask = (np.uint64(1) << half) - np.uint64(1)
        left, right = items[todo] >> half, items[todo] & mask
        for _ in range(_ROUNDS):
            key = key + np.uint64(_STRIDE)
            left, right = right, left ^ (scramble(key ^ right) & mask)
        items[todo] = (left << half) | right
        todo = todo[items[todo] >= limits[todo]]
    return items.astype(np.int64)


def scramble(words: _Words) -> _Words:
    """SplitMix64's output function."""
    words = words + np.uint64(_STRIDE)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
