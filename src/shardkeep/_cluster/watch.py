"""Heartbeats, and who is to blame for a silence."""

from __future__ import annotations

import time
from collections.abc import Iterable

from shardkeep._cluster.channel import Channel
from shardkeep._cluster.link import Store, get_many, peek


class Watch:
    """A rank beats while it waits or makes progress. The coordinator watches all ranks, and they watch it."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self._channel, self._timeout = channel, timeout
        self.interval = min(timeout / 4, max(0.25, channel.world_size / 4096))
        self._next = time.monotonic() + self.interval
        self._last: dict[int, tuple[bytes | None, float]] = {}

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def silent(self, store: Store, present: Iterable[int] | None, *, beat: bool) -> list[int]:
        """Beat, and give the watched ranks that have been still for the timeout. `present` is None once all met."""
        channel = self._channel
        if beat:
            channel.beat(store)
        now = time.monotonic()
        self._next = now + self.interval
        if channel.rank == 0:
            ranks = [rank for rank in (range(channel.world_size) if present is None else present) if rank]
            beats: list[bytes | None] = [*get_many(store, [channel.beat_key(rank) for rank in ranks])]
        else:
            ranks, beats = [0], [peek(store, channel.beat_key(0))]
        for rank, value in zip(ranks, beats, strict=True):
            if rank not in self._last or self._last[rank][0] != value:
                self._last[rank] = (value, now)
        # A stalled rank reports itself after the timeout, with the cause, so it gets a head start.
        return [rank for rank in ranks if now - self._last[rank][1] > self._timeout + self.interval]
