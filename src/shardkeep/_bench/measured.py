"""A rank's figures for one checkpoint, and what all of them add up to."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from shardkeep._bench.cache import Eviction
from shardkeep._bench.checks import amount
from shardkeep._bench.results import Timing

SIMULATED_AT_ONCE = 8


class Measured(msgspec.Struct, array_like=True):
    bytes: int
    seconds: float
    io_seconds: float
    making_seconds: float = 0.0  # that each of the rank's writing threads spent on making data


def timing(ranks: Sequence[Measured]) -> Timing:
    return Timing(
        bytes=[each.bytes for each in ranks],
        seconds=[each.seconds for each in ranks],
        io_seconds=[each.io_seconds for each in ranks],
    )


def generation_share(writes: Sequence[Sequence[Measured]]) -> float:
    """For each checkpoint, the rank that spent most on it counts."""
    total = sum(max(each.seconds for each in ranks) for ranks in writes)
    return sum(max(each.making_seconds for each in ranks) for ranks in writes) / total if total else 0.0


def cache_phrase(evictions: Sequence[Eviction], object_store: bool) -> str:
    if object_store:
        return "bypassed: every read is a request to the object store"
    size = sum(each.size for each in evictions)
    if not size:
        return ""
    resident = sum(each.resident for each in evictions)
    if resident > size / 100:
        return f"NOT bypassed: {resident / size:.0%} of the bytes ({amount(resident)}) stayed in memory after eviction"
    if any(each.unknown for each in evictions):
        return "eviction requested before each read, but the system does not say whether it worked"
    if all(each.direct == each.size for each in evictions):
        return "evicted before each read (checked), and bypassed with direct I/O for all but small files"
    return "evicted before each read (checked); the filesystem has no direct I/O"
