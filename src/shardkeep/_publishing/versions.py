"""What the two ways of publishing have in common: the interfaces of their two sides."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shardkeep._comm.collective import Collective
from shardkeep._io.source import Source
from shardkeep._load.peer_files import PeerFiles
from shardkeep._publishing.snapshot import Snapshot
from shardkeep._save.async_save import PendingSave
from shardkeep._save.options import SaveOptions
from shardkeep._save.pipeline import Hooks, Save, SaveReport

DIRECT = "tcp://"


class Version(NamedTuple):
    """`position` orders the versions by when they were published, since their numbers go back at a rollback."""

    number: int
    save_id: str
    position: tuple[int, float]


class PendingVersion(PendingSave):
    """An async save that has its own memory and channel, so it neither waits for the others nor holds them up."""

    def __init__(
        self, call: Collective, path: str, hooks: Hooks, prepare: Callable[[Any, SaveOptions, Save], Prepared]
    ) -> None:
        super().__init__(call, path, hooks)
        self._queue, self._prepare_version = [], prepare

    def _prepare(self, state: Any, options: SaveOptions, overlap: bool, cap: int | None) -> Callable[[], SaveReport]:
        self._staging, work = self._prepare_version(state, options, self._saving)
        return work


#: A snapshot that has yet to be taken, and the work that takes and publishes it.
Prepared = tuple[Snapshot, Callable[[], SaveReport]]


class Outlet(Protocol):
    """A publisher's side."""

    address: str

    def hooks(self, number: int, since: float) -> Hooks: ...

    def options(self, number: int) -> SaveOptions: ...

    def prepare(self, state: Any, options: SaveOptions, saving: Save) -> Prepared: ...

    def close(self) -> None: ...


class Feed(Protocol):
    """A subscriber's side."""

    address: str

    def versions(self) -> list[Version]:
        """List the versions, newest first. Rank 0 calls this."""

    def holding(
        self, open_call: Callable[[], Collective], version: Version
    ) -> contextlib.AbstractContextManager[object]:
        """Try to keep a version from going away."""

    def open(self, call: Collective, version: Version) -> tuple[Source, PeerFiles | None]:
        """Open a version on all ranks, until the collective ends. Raises NotFoundError if it is gone."""

    def report_damage(self) -> None:
        """Ask for a version that builds on no other. Rank 0 calls this."""

    def close(self) -> None: ...
