"""Do not store again what a rank's last save holds already.

Tensors that are expected to stay as they are get files of their own. At the next save they are hashed, and a file whose
every tensor is the same is linked. Expectation only decides the grouping; content alone decides what is linked.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from shardkeep._core import keys
from shardkeep._formats.native.manifest import DataFile
from shardkeep._formats.native.writer import WriteItem
from shardkeep._io.block_writes import digests, part_digests
from shardkeep._io.device_copy import Fence
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.sinks import Batch, DirectorySink
from shardkeep._state.held import HeldOptimizer, nodes_of
from shardkeep._storage.directory import Directory

_WORTH_A_FILE = 256 << 10
_MOST_GUESSES = 4  # files for tensors of which nothing is known yet

# Name, dtype, shape and `finite_as`. A linked file is not checked for NaN again, so it must have passed the same check.
_Entry = tuple[str, str, tuple[int, ...], str]


@dataclass
class SavedFiles:
    """What one rank wrote in one committed save."""

    directory: Directory | None = None
    digests: dict[_Entry, bytes] = field(default_factory=dict)
    changing: dict[_Entry, bool] = field(default_factory=dict)  # since the save before that
    files: list[tuple[DataFile, list[_Entry]]] = field(default_factory=list)


def _entry(item: WriteItem) -> _Entry:
    return item.name, item.dtype, item.box.shape, item.finite_as


def guess_unchanged(local_plan: LocalPlan) -> dict[str, str]:
    """Return the group that each tensor is first stored with. Those that are taken to change have the group ""."""
    held = [node for node in nodes_of(local_plan.capture.root) if isinstance(node, HeldOptimizer)]
    optimizers = tuple(each.key + "/" for each in held)
    return {t.key: "" if t.key.startswith(optimizers) else _guess(t.key, t.obj) for t in local_plan.tensors}


class IncrementalSink:
    """Links the unchanged files of the `earlier` save, and passes the other items to `inner`."""

    def __init__(self, inner: DirectorySink, earlier: SavedFiles, guesses: dict[str, str]) -> None:
        self._inner, self._earlier, self._guesses = inner, earlier, guesses
        #: What the next save needs to know, if this one commits.
        self.saved = SavedFiles(inner.folder.directory)

    def write(self, batch: Batch) -> None:
        unchanged, groups = self._sort(batch.items, batch.fence or Fence())
        for earlier, items in unchanged:
            assert self._earlier.directory is not None
            if linked := self._inner.reuse(earlier, self._earlier.directory):
                self._stored(linked, items, None)
            else:
                groups.append(items)
        for group in groups:
            for file, items, hashes, _ in self._inner.write(batch._replace(items=group)):
                self._stored(file, items, part_digests(items, hashes))

    def _sort(
        self, items: Sequence[WriteItem], fence: Fence
    ) -> tuple[list[tuple[DataFile, list[WriteItem]]], list[list[WriteItem]]]:
        """Return the earlier files that are unchanged, each with its items, and the other items in groups."""
        tensors = {_entry(item): item for item in items if isinstance(item.data, torch.Tensor)}
        steady = [entry for entry, item in tensors.items() if entry in self._earlier.digests and self._group(item)]
        data = [tensor for entry in steady if isinstance(tensor := tensors[entry].data, torch.Tensor)]
        self._note(steady, digests(data, fence))
        same = {entry for entry in steady if not self.saved.changing[entry]}
        kept = [(file, entries) for file, entries in self._earlier.files if same.issuperset(entries)]
        linked = {entry for _, entries in kept for entry in entries}
        groups: dict[str, list[WriteItem]] = {}
        for item in items:
            if _entry(item) not in linked:
                groups.setdefault(self._group(item), []).append(item)
        rest = groups.pop("", [])
        ranked = sorted(groups.values(), key=_size, reverse=True)
        apart = [group for group in ranked[:_MOST_GUESSES] if _size(group) >= _WORTH_A_FILE]
        rest += [item for group in ranked[len(apart) :] for item in group]
        return [(file, [tensors[entry] for entry in entries]) for file, entries in kept], [*apart, rest]

    def _group(self, item: WriteItem) -> str:
        entry = _entry(item)
        changing = self.saved.changing.get(entry, self._earlier.changing.get(entry))
        if changing is not None:
            return "" if changing else "/steady"
        guess = self._guesses.get(item.key, "")
        return guess if guess == "/frozen" or item.size >= _WORTH_A_FILE else ""

    def _stored(self, file: DataFile, items: Sequence[WriteItem], found: Sequence[bytes] | None) -> None:
        """Note a file of this save, with its items' digests if it was written and not linked."""
        if all(isinstance(item.data, torch.Tensor) for item in items):
            self.saved.files.append((file, list(map(_entry, items))))
        if found is not None:
            pairs = zip(items, found, strict=True)
            tensors = {_entry(item): digest for item, digest in pairs if isinstance(item.data, torch.Tensor)}
            self._note(list(tensors), list(tensors.values()))

    def _note(self, entries: Sequence[_Entry], found: Sequence[bytes]) -> None:
        for entry, digest in zip(entries, found, strict=True):
            self.saved.digests[entry] = digest
            if entry in self._earlier.digests:
                self.saved.changing[entry] = self._earlier.digests[entry] != digest


def _guess(key: str, tensor: object) -> str:
    if getattr(tensor, "requires_grad", False):
        return ""
    return "/frozen" if isinstance(tensor, torch.nn.Parameter) else [*keys.lineage(key)][-1]


def _size(items: Sequence[WriteItem]) -> int:
    return sum(item.size for item in items)
