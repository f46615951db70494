"""A rank's figures for one checkpoint, and what all of them add up to."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from shardkeep._bench.cache import Eviction
from shardkeep._bench.checks import amount
from shardkeep._bench.results import Timing

SIMULATED_AT_ONCE = 8
MOST_GENERATION_SHARE = 0.05


class Measured(msgspec.Struct, array_like=True):
    bytes: int
    seconds: float
    io_seconds: float
    making_seconds: float = 0.0  # of CPU time, over all the rank's writing threads
    threads: int = 1
    cores: int = 1  # of its host


def timing(ranks: Sequence[Measured]) -> Timing:
    return Timing(
        bytes=[each.bytes for each in ranks],
        seconds=[each.seconds for each in ranks],
        io_seconds=[each.io_seconds for each in ranks],
    )


def generation_share(writes: Sequence[Sequence[Measured]], hosts: Sequence[str]) -> float:
    """The most time that free data could have saved, as a share of the timed writes."""
    total = sum(max(each.seconds for each in ranks) for ranks in writes)
    return min(1.0, sum(_making_time(ranks, hosts) for ranks in writes) / total) if total else 0.0


def _making_time(ranks: Sequence[Measured], hosts: Sequence[str]) -> float:
    """The CPU time spreads over a rank's threads, but no further than over its host's cores."""
    on_host: dict[str, float] = {}
    for each, host in zip(ranks, hosts, strict=True):
        on_host[host] = on_host.get(host, 0.0) + each.making_seconds / each.cores
    return max(*on_host.values(), *(each.making_seconds / each.threads for each in ranks))


def cache_phrase(evictions: Sequence[Eviction], read: int, object_store: bool) -> str:
    """`read` is the bytes of all reads. Hosts that share a folder each evict all its files, but read only a part."""
    if object_store:
        return "bypassed: every read is a request to the object store"
    size = sum(each.size for each in evictions)
    if not size:
        return ""
    resident = sum(each.resident for each in evictions)
    if (share := min(1.0, resident / min(size, read))) > 0.01:
        return f"NOT bypassed: {share:.0%} of the bytes ({amount(resident)}) stayed in memory after eviction"
    if any(each.unknown for each in evictions):
        return "eviction requested before each read, but the system does not say whether it worked"
    if all(each.direct == each.size for each in evictions):
        return "evicted before each read (checked), and bypassed with direct I/O for all but small files"
    return "evicted before each read (checked); the filesystem has no direct I/O"
