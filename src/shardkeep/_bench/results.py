"""What a run measured."""

from __future__ import annotations

import msgspec

from shardkeep._bench.settings import Settings


class Timing(msgspec.Struct, frozen=True, kw_only=True):
    """One checkpoint, written or read. The lists go by rank.

    Attributes:
        seconds: From the common start until the rank's call returned. The largest is the checkpoint's time.
        io_seconds: The part of `seconds` until the rank's own bytes were done. A save returns on all ranks together,
            so this is what shows a straggler. Empty if `seconds` says the same.
    """

    bytes: list[int]
    seconds: list[float]
    io_seconds: list[float] = []


class Results(msgspec.Struct, frozen=True, kw_only=True):
    """
    Attributes:
        hosts: The host of each rank.
        cache: How reads were kept from the page cache, as a phrase for the report. Empty if nothing was read.
        generation_share: The most of the timed writes that can have gone into making data, from 0 to 1.
        notes: Sentences on whatever else a reader of the figures must know.
    """

    settings: Settings
    hosts: list[str]
    writes: list[Timing]
    reads: list[Timing]
    cache: str
    generation_share: float
    notes: list[str] = []
