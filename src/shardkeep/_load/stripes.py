"""An owner's side of shared reads: it reads each of its stripes once, and keeps it until its team has had it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from shardkeep._errors import CheckpointError
from shardkeep._io.buffer_pool import borrowed_buffer
from shardkeep._load.shared_reads import STRIPE, Shared, Stripe, owners
from shardkeep._progress import Stopped
from shardkeep._storage import concurrency

_KEPT = 4  # stripes that an owner of a local file keeps for slower ranks
_LAG_TIMEOUT = 2.0


class _Kept:
    def __init__(self, users: int = 0) -> None:
        self.loading = threading.Lock()
        self.memory = contextlib.ExitStack()
        self.data: memoryview | None = None
        self.error: CheckpointError | None = None
        self.users = users


class Stripes:
    """The stripes that this rank owns. `read` fills a buffer from a file's number and an offset."""

    def __init__(self, read: Callable[[int, int, memoryview], int], stopped: Callable[[], bool]) -> None:
        self._read, self._stopped = read, stopped
        self._changed = threading.Condition()
        self._kept: dict[Stripe, _Kept] = {}
        self._awaited: dict[Stripe, set[int]] | None = None
        self._visits: Counter[tuple[Stripe, int]] = Counter()
        self._laggards: set[int] = set()
        self._unread: list[Stripe] = []  # to read ahead, from the end
        self._room = _KEPT
        self._moved = time.monotonic()

    def expect(self, plan: Shared, rank: int, latency: float = 0.0) -> None:
        """Begin to serve. A team asks for only a few stripes at once, so those of a distant storage are read ahead."""
        with self._changed:
            self._awaited = {stripe: set(team) for stripe, owner, team in owners(plan) if owner == rank}
            self._unread = sorted(self._awaited, reverse=True) if latency else []
            threads = concurrency.for_storage(latency)
            self._room = max(_KEPT, threads // 2) if latency else _KEPT
            self._changed.notify_all()
        with contextlib.suppress(RuntimeError):  # at a limit on threads
            for _ in range(min(threads, self._room, len(self._unread))):
                threading.Thread(target=self._read_ahead, name="shardkeep-io", daemon=True).start()

    def _read_ahead(self) -> None:
        while True:
            with self._changed:
                while self._unread and len(self._kept) >= self._room and not self._stopped():
                    self._changed.wait(0.1)
                if not self._unread or self._stopped():
                    return
                if (stripe := self._unread.pop()) in self._kept or self._is_finished(stripe):
                    continue
                kept = self._kept[stripe] = _Kept(users=1)
            try:
                with contextlib.suppress(CheckpointError, Stopped):  # the stripe's visits raise it
                    self._load(stripe, kept)
            finally:
                self._leave(kept)

    def _load(self, stripe: Stripe, kept: _Kept) -> memoryview:
        with kept.loading:
            if kept.error:  # a second read would take as long to fail, and the call would time out with no cause
                raise kept.error
            if kept.data is None:
                buffer = kept.memory.enter_context(borrowed_buffer()).view[:STRIPE]
                try:
                    kept.data = buffer[: self._read(stripe[0], stripe[1] * STRIPE, buffer)]
                except CheckpointError as error:
                    kept.error = error
                    raise
            return kept.data

    def _leave(self, kept: _Kept) -> None:
        with self._changed:
            kept.users -= 1
            self._moved = time.monotonic()
            self._drop_finished()

    @contextlib.contextmanager
    def visit(self, stripe: Stripe, rank: int, visits: int) -> Iterator[memoryview | None]:
        """Give a stripe to a rank. Give None if the team has left both behind, so that nobody waits for that rank."""
        kept = self._enter(stripe, rank)
        if kept is None:
            yield None
            return
        try:
            yield self._load(stripe, kept)
        finally:
            with self._changed:
                self._visits[stripe, rank] += 1
                if self._visits[stripe, rank] >= visits and self._awaited:
                    del self._visits[stripe, rank]
                    self._awaited.get(stripe, set()).discard(rank)
            self._leave(kept)

    def _enter(self, stripe: Stripe, rank: int) -> _Kept | None:
        with self._changed:
            if rank in self._laggards and stripe not in self._kept and self._is_finished(stripe):
                return None
            self._laggards.discard(rank)
            while self._awaited is None or not (stripe in self._kept or self._has_room(stripe)):
                if self._stopped():
                    raise Stopped
                idle = not any(kept.users for kept in self._kept.values())
                if self._awaited and self._kept and idle and time.monotonic() - self._moved > _LAG_TIMEOUT:
                    self._laggards |= self._awaited.get(min(self._kept), set())
                    self._drop_finished()
                else:
                    self._changed.wait(0.1)
            kept = self._kept.setdefault(stripe, _Kept())
            kept.users += 1
            return kept

    def _has_room(self, stripe: Stripe) -> bool:
        # The slowest rank must get through, since every kept stripe waits for it.
        return len(self._kept) < self._room or (len(self._kept) < self._room + _KEPT and stripe < min(self._kept))

    def _is_finished(self, stripe: Stripe) -> bool:
        return (self._awaited or {}).get(stripe, set()) <= self._laggards

    def _drop_finished(self) -> None:
        for stripe, kept in list(self._kept.items()):
            if not kept.users and self._is_finished(stripe):
                self._kept.pop(stripe).memory.close()
        self._changed.notify_all()

    def clear(self) -> None:
        with self._changed:
            self._awaited, self._unread = {}, []
            self._drop_finished()
