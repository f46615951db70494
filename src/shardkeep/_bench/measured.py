"""What a run measured: each rank's figures for each checkpoint, and the results that they add up to."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from shardkeep._bench.settings import Settings

SIMULATED_AT_ONCE = 8
MOST_GENERATION_SHARE = 0.05


class Measured(msgspec.Struct, array_like=True):
    """One rank's figures for one checkpoint. `Timing` explains the two times."""

    bytes: int
    seconds: float
    io_seconds: float
    making_seconds: float = 0.0  # CPU time, summed over the rank's writing threads
    threads: int = 1
    cores: int = 1  # the cores of the rank's host


class Timing(msgspec.Struct, frozen=True, kw_only=True):
    """One checkpoint, written or read. The lists are indexed by rank.

    Attributes:
        seconds: From the common start until the rank's call returned. The largest is the checkpoint's time.
        io_seconds: The part of `seconds` until the rank's own bytes were done. A save returns on all ranks together,
            so this is what shows a straggler. Empty if `seconds` says the same.
    """

    bytes: list[int]
    seconds: list[float]
    io_seconds: list[float] = []


class Results(msgspec.Struct, frozen=True, kw_only=True):
    """The measurements of a whole run.

    Attributes:
        hosts: The host of each rank.
        cache: How reads were kept from the page cache, as a phrase for the report. Empty if nothing was read.
        generation_share: The most of the timed writes that can have gone into making data, from 0 to 1.
        notes: Sentences on whatever else a reader of the figures must know.
        written_at: In a run that only reads, the Unix time of the last commit of the run that wrote.
    """

    settings: Settings
    hosts: list[str]
    writes: list[Timing]
    reads: list[Timing]
    cache: str
    generation_share: float
    notes: list[str] = []
    written_at: float = 0.0


def timing(ranks: Sequence[Measured]) -> Timing:
    return Timing(
        bytes=[each.bytes for each in ranks],
        seconds=[each.seconds for each in ranks],
        io_seconds=[each.io_seconds for each in ranks],
    )


def generation_share(writes: Sequence[Sequence[Measured]], hosts: Sequence[str]) -> float:
    """Return an upper bound on the share of the timed writes that went into making data."""
    total = sum(max(each.seconds for each in ranks) for ranks in writes)
    return min(1.0, sum(_making_time(ranks, hosts) for ranks in writes) / total) if total else 0.0


def _making_time(ranks: Sequence[Measured], hosts: Sequence[str]) -> float:
    """Return the wall time of making data: CPU time, spread over a rank's threads but at most its host's cores."""
    on_host: dict[str, float] = {}
    for each, host in zip(ranks, hosts, strict=True):
        on_host[host] = on_host.get(host, 0.0) + each.making_seconds / each.cores
    return max(*on_host.values(), *(each.making_seconds / each.threads for each in ranks))
