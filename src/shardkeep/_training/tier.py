"""One place in which a Checkpointer keeps steps."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import msgspec

from shardkeep._cluster.call import Call, Reply
from shardkeep._storage.directory import Directory
from shardkeep._training.catalog import Catalog, Step, folder_of
from shardkeep._training.retention import Retention, prune


class Tier:
    def __init__(self, root: Directory, retention: Retention) -> None:
        self.root, self.retention, self.catalog = root, retention, Catalog(root)
        self.unusable: set[str] = set()  # saves that a restore found damaged
        self.failed: set[str] = set()  # saves of this job that did not end well
        self._swept = False

    def folder(self, step: int) -> Directory:
        return self.root.child(folder_of(step))

    def sweep_once(self, call: Call) -> None:
        """Clear what crashes left before the first save writes: on a full disk, it could otherwise never commit."""
        if not self._swept:
            steps = self.catalog.everywhere(call)
            prune(call, self.root, self.catalog.is_first_here(call), steps, (), self.failed)
            self._swept = True

    def prune(self, call: Call, leads: bool, steps: Sequence[Step], pinned: Collection[int] | None = None) -> None:
        """After a commit. A step stays if any rank pins it; all ranks give `pinned`, or none does."""
        doomed = self.retention.doomed(steps, self.unusable)
        if pinned is not None:
            kept = msgspec.msgpack.decode(call.exchange([msgspec.msgpack.encode(sorted(pinned))], _union))
            doomed = [step for step in doomed if step not in kept]
        prune(call, self.root, leads, steps, doomed, self.failed)


def _union(blobs: list[Sequence[bytes]]) -> Reply:
    steps = {step for blob in {each[0] for each in blobs} for step in msgspec.msgpack.decode(blob)}
    return Reply(msgspec.msgpack.encode(sorted(steps)))
