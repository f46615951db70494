"""`Channel`: what a rank keeps from call to call, such as its Store keys, its count of calls and its heartbeat."""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from shardkeep._comm.store_client import Store, StoreClient, peek
from shardkeep._errors import name_ranks, some

_clients: weakref.WeakValueDictionary[tuple[int, int, str], StoreClient] = weakref.WeakValueDictionary()


class Channel:
    """A rank's keys in the job's Store. It needs only a Store, a rank and a world size, so ranks can also be threads.

    Calls on one channel run one after another. Keys outlive a torchrun restart, so they are kept under an *epoch*. A
    rank registers in the current epoch; if it is registered there already, from before a restart, it opens the next.

    Threads that are given one Store object share a `StoreClient`, since hundreds of clients would fight over the GIL.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        *,
        name: str = "main",
        global_ranks: Sequence[int] | None = None,
    ) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size
        self.global_ranks = global_ranks or range(world_size)
        self.client = _clients.setdefault((os.getpid(), id(store), name), StoreClient(store))
        self.calls = 0
        #: The next part of a call that is made of several collectives, or None outside such a call.
        self.part: int | None = None
        self.side_channels: dict[object, int] = {}
        #: Whether all ranks have been seen alive in this epoch. Until then the epoch may be a dead job's.
        self.confirmed = False
        self.hosts_store = False
        self.member_hosts_store = False
        self.store_address = ""
        self.store_rank: int | None = None  # global
        #: Keys to delete after the next rendezvous, and keys that no rank reads any more and that can be deleted now.
        self.garbage: list[str] = []
        self.unread: list[str] = []
        #: Aborts of the calls that this rank left with no way to tell the others.
        self.owed_aborts: list[Callable[[Store], object]] = []
        self.sent: dict[str, set[bytes]] = {}
        self.received: dict[str, dict[bytes, bytes]] = {}
        self.cache: dict[str, Any] = {}
        self._root = f"shardkeep/{name}/{world_size}"
        self._epoch: bytes | None = None
        self._beats = 1

    def key(self, name: str) -> str:
        assert self._epoch is not None
        return f"{self._root}/{self._epoch.decode()}/{name}"

    def join_epoch(self, store: Store) -> bool:
        """Register in the current epoch, and return whether this rank was in another epoch before."""
        if self.confirmed:
            return False
        before = self._epoch
        current = store.compare_set(f"{self._root}/epoch", "", "0")
        while current != self._epoch:
            if store.add(f"{self._root}/{current.decode()}/joined/{self.rank}", 1) == 1:
                self._epoch = current
                store.multi_set([self.beat_key(self.rank), self._host_key(self.rank)], ["0", socket.gethostname()])
            else:
                current = store.compare_set(f"{self._root}/epoch", current, str(int(current) + 1))
        return before not in (None, self._epoch)

    def beat_key(self, rank: int) -> str:
        return self.key(f"beat/{rank}")

    def _host_key(self, rank: int) -> str:
        return self.key(f"host/{rank}")

    def beat(self, store: Store) -> None:
        self._beats += 1
        store.set(self.beat_key(self.rank), str(self._beats))

    def learn_store_rank(self, rank: int | None) -> None:
        """Replace the guess at who serves the Store with what the ranks reported at the rendezvous."""
        self.member_hosts_store = rank is not None
        if rank is not None:
            self.store_rank = self.global_ranks[rank]
        elif self.store_rank in self.global_ranks:
            self.store_rank = None

    def describe(self, store: Store, ranks: Sequence[int]) -> str:
        """Name ranks for a message, with the hosts of those that have ever called."""
        hosts = dict.fromkeys(host.decode() for rank in ranks[:64] if (host := peek(store, self._host_key(rank))))
        where = f"{'host' if len(hosts) == 1 else 'hosts'} {some(hosts, 4)}" if hosts else "host unknown"
        return f"{name_ranks(ranks)} ({where})"
