"""What a `Transport` needs of a process: a Store that its peers reach too, a number there, and a timeout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from shardkeep._comm.store_client import Store, StoreClient
from shardkeep._progress import Progress

T = TypeVar("T")


class Endpoint(Protocol):
    """A `StoreCollective` is one for the ranks of a job. A `RemoteStore` is one for the processes of two jobs."""

    rank: int
    host: str
    timeout: float
    progress: Progress
    #: The only address that connections may use, if there is such a limit.
    listens_on: str

    @property
    def client(self) -> StoreClient: ...

    @property
    def store_address(self) -> str: ...

    def store(self, operation: Callable[[Store], T]) -> T:
        """Run a Store operation, within the timeout."""

    def clone_store(self) -> Store: ...

    def key(self, name: str) -> str: ...

    def discard_later(self, *keys: str) -> None:
        """Have the keys of a connection deleted once it has been made."""

    def discard_at_end(self, *keys: str) -> None:
        """Have keys deleted that are in use for as long as the transport is."""

    def describe(self, rank: int) -> str:
        """Name a peer for a message."""
