"""A Store at `tcp://host:port`, which one job serves and others join at any time."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import torch.distributed as dist

from shardkeep._comm import gloo
from shardkeep._comm.store_client import Store, StoreClient, StoreLost
from shardkeep._errors import CheckpointError
from shardkeep._progress import Progress

T = TypeVar("T")

_KEY_LIFETIME = 60.0  # seconds


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> Address:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            if parts.hostname and parts.port is not None and parts.path in ("", "/") and "@" not in parts.netloc:
                return cls(parts.hostname, parts.port)
        raise CheckpointError(f"{url!r} is no address. Give one such as 'tcp://10.0.0.5:7600'.")

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"


def serve_store(address: Address) -> tuple[Store, Address]:
    """Start a Store, and return it with its address. torch's own would listen on every interface."""
    try:
        family, _, _, _, bound = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        if ipaddress.ip_address(bound[0]).is_unspecified:
            raise CheckpointError(f"{address} names no interface. Give the address at which subscribers reach rank 0.")
        listener = socket.create_server((str(bound[0]), address.port), family=family, backlog=1024)
    except OSError as error:
        raise CheckpointError(f"Cannot listen on {address}: {error}. Give a free port on rank 0's host.") from error
    found = Address(*listener.getsockname()[:2])
    return dist.TCPStore(*found, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()), found


class RemoteStore:
    """A connection to such a Store, as an `Endpoint`. `rank` is -1 for a process that only asks.

    Make it under `Collective.run`: with the Store's process frozen, torch's client waits past its timeout.

    Raises:
        OSError: If nothing listens at the address.
    """

    def __init__(self, address: Address, rank: int, timeout: float) -> None:
        with socket.create_connection(address, timeout) as probe:  # torch would try again, with a warning each time
            self.listens_on: str = probe.getsockname()[0]
            reached = probe.getpeername()[0]
        try:
            self._store: Store = dist.TCPStore(
                reached, address.port, timeout=timedelta(seconds=min(timeout, gloo.FOREVER))
            )
        except RuntimeError as error:
            raise ConnectionError(gloo.first_line(error)) from error
        self.address, self.rank, self.timeout = address, rank, timeout
        self.host, self.progress = socket.gethostname(), Progress()
        self.client, self.store_address = StoreClient(self._store), f"{address.host}:{address.port}"
        self._garbage: deque[tuple[float, str]] = deque()

    def store(self, operation: Callable[[Store], T]) -> T:
        try:
            return self.client.run(operation, self.timeout)
        except StoreLost as error:
            raise CheckpointError(f"Lost the publisher at {self.address}: {error}.") from error

    def clone_store(self) -> Store:
        return self._store.clone()

    def key(self, name: str) -> str:
        return name

    def discard_later(self, *keys: str) -> None:
        self._garbage += [(time.monotonic(), key) for key in keys]

    def discard_at_end(self, *keys: str) -> None:
        """They go with the Store."""

    def describe(self, rank: int) -> str:
        return f"rank {rank} of the publisher at {self.address}"

    def discard(self, age: float = _KEY_LIFETIME) -> None:
        """Delete the keys of connections that were made `age` seconds ago or earlier."""
        keys = []
        while self._garbage and time.monotonic() - self._garbage[0][0] >= age:
            keys.append(self._garbage.popleft()[1])
        if keys:
            with contextlib.suppress(StoreLost):
                self.client.run(lambda store: list(map(store.delete_key, keys)), min(self.timeout, 1.0))

    def close(self) -> None:
        self.client.disconnect()
