"""Heartbeats, and who is to blame for a silence."""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import islice

from shardkeep._comm import clock
from shardkeep._comm.call_keys import CallKeys, callers_in
from shardkeep._comm.messages import Abort, Identity
from shardkeep._comm.store_client import Store, get_many, peek

_WITNESSES = 64


class Watchdog:
    """A rank sends heartbeats while it waits or makes progress. Rank 0 watches all ranks, and all watch rank 0."""

    def __init__(self, call_keys: CallKeys, identity: Identity, timeout: float) -> None:
        self._call_keys, self._channel, self._identity, self._timeout = call_keys, call_keys.channel, identity, timeout
        size = self._channel.world_size
        self._interval = min(timeout / 4, max(0.25, min(size / 512, 1.0), size / 4096))
        self._next = clock.now() + self._interval
        self._last: dict[int, tuple[bytes | None, float]] = {}
        self._accuse_at: float | None = None

    def due(self) -> bool:
        return clock.now() >= self._next

    def keep(self, store: Store, present: Iterable[int] | None, waited: float, *, beat: bool) -> bytes | None:
        """Beat, and abort the call if a rank is silent or has not come. `present` is None after the rendezvous."""
        call_keys = self._call_keys
        if beat:
            self._channel.beat(store)
        silent = self._silent(store, present)
        overdue = present is not None and waited > self._timeout
        if not (silent or overdue) or not self._may_accuse(store):
            return None
        arrivals = [] if present is None else call_keys.arrivals(store)
        absent = [] if present is None else [rank for rank in call_keys.absent(arrivals) if overdue or rank in silent]
        if absent:
            cause = f"did not call {self._identity} within {self._timeout:g} s. Every rank must call it"
        elif silent:
            during = f"during this {self._identity.operation}"
            cause = f"made no progress for {self._timeout:g} s {during}: dead, frozen or cut off"
        else:
            return None
        ranks = sorted({*absent, *silent})
        who = self._channel.describe(store, ranks)
        message = f"{who[0].upper()}{who[1:]} {cause}."
        callers = dict(islice(callers_in(arrivals).items(), _WITNESSES)) if absent else None
        return call_keys.propose(store, Abort("", message, ranks, time.time(), True, callers))

    def _silent(self, store: Store, present: Iterable[int] | None) -> list[int]:
        channel = self._channel
        now = clock.now()
        self._next = now + self._interval
        if channel.rank == 0:
            ranks = [rank for rank in (range(channel.world_size) if present is None else present) if rank]
            beats: list[bytes | None] = [*get_many(store, [channel.beat_key(rank) for rank in ranks])]
        else:
            ranks, beats = [0], [peek(store, channel.beat_key(0))]
        for rank, value in zip(ranks, beats, strict=True):
            if rank not in self._last or self._last[rank][0] != value:
                self._last[rank] = (value, now)
        # A stalled rank reports itself after the timeout, with the cause, so it gets a head start.
        return [rank for rank in ranks if now - self._last[rank][1] > self._timeout + self._interval]

    def _may_accuse(self, store: Store) -> bool:
        """Whether this rank may look for silent ranks yet. One rank may at once, and thousands of others later."""
        if self._channel.rank == 0:
            return True
        if self._accuse_at is None:
            key = self._call_keys.key("accuser")
            self._call_keys.used.append(key)
            self._accuse_at = clock.now() + (store.add(key, 1) > 1) * 4 * self._interval
        return clock.now() >= self._accuse_at
