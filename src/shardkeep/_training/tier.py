"""A tier: one directory in which a Checkpointer keeps steps, with its retention rules."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shardkeep._comm.collective import Collective
from shardkeep._formats.native import manifest as manifests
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

    def sweep_once(self, call: Collective) -> None:
        """Remove what crashes left before the first save writes, or on a full disk that save could never commit."""
        if not self._swept:
            steps = self.catalog.everywhere(call)
            prune(call, self.root, self.catalog.is_first_here(call), steps, (), self.failed)
            self._swept = True

    def holds(self, step: int) -> bool:
        """Whether a step is committed in this rank's directory."""
        return bool(manifests.generations(self.folder(step).names()))

    def expired(self, steps: Sequence[Step]) -> list[int]:
        return self.retention.expired(steps, self.unusable)

    def prune(self, call: Collective, leads: bool, steps: Sequence[Step], pinned: Collection[int] = ()) -> None:
        """Delete the expired steps that are not `pinned`. All ranks pass the same `steps` and `pinned`."""
        prune(call, self.root, leads, steps, [step for step in self.expired(steps) if step not in pinned], self.failed)
