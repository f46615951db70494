"""`inspect`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
from shardkeep._core.tree import Node, RankLocal, Tensor, Tree, Value
from shardkeep._errors import DamageError
from shardkeep._formats.native.manifest import Manifest
from shardkeep._formats.opening import Opened, Paths, open_any
from shardkeep._io.source import Source
from shardkeep._storage.paths import StorageOptions

if TYPE_CHECKING:
    from shardkeep._formats.foreign import ForeignSource


@dataclass(frozen=True)
class EntryInfo:
    """One leaf of the saved tree.

    Attributes:
        kind: "tensor", "value" or "per_rank".
        dtype: A tensor's dtype, by its torch name.
        shape: A tensor's whole shape.
        bytes: The bytes stored for a tensor: none if it is tied to another.
        shards: The number of distinct boxes that the ranks held of a tensor, or of ranks that kept their own.
        same_as: The key of the tensor that this one is tied to.
    """

    kind: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    bytes: int = 0
    shards: int = 1
    same_as: str | None = None


@dataclass(frozen=True)
class PartInfo:
    """One directory that took part in the save: where it was, who wrote to it, and which of its files are not here."""

    host: str
    path: str
    ranks: list[int]
    bytes: int
    absent: list[str]


@dataclass(frozen=True)
class CheckpointInfo:
    """What a checkpoint holds.

    Attributes:
        format: "shardkeep", "dcp", "megatron", "hf" or "torch". For the last four, `version` is 0, `save_id` is a
            hash of what lists the entries, `committed_at` is when that was last written, and `parts` is empty.
        bytes: The size of its data files and of those saved with `files=`.
        entries: The leaves, by key.
        files: The local path of each file saved with `files=`.
        parts: The directories that it was saved to.
        complete: Whether every file is in the directories given.
    """

    path: str
    format: str
    version: int
    save_id: str
    committed_at: datetime
    world_size: int
    bytes: int
    entries: dict[str, EntryInfo]
    files: dict[str, str]
    parts: list[PartInfo]
    complete: bool


def inspect(path: Paths, *, storage_options: StorageOptions = None) -> CheckpointInfo:
    """Describe a checkpoint from its manifest, without reading its data. `path` may be a list of node directories."""
    with Collective("inspect", DEFAULT_TIMEOUT) as call:
        return call.run(lambda: describe(path, storage_options)[0], f"opening {path}")


def describe(path: Paths, storage_options: StorageOptions = None) -> tuple[CheckpointInfo, Source]:
    """The report, and the source for what it leaves out."""
    opened = open_any(path, storage_options)
    return (_native_info(opened), opened.source) if isinstance(opened, Opened) else (_foreign_info(opened), opened)


def _native_info(opened: Opened) -> CheckpointInfo:
    manifest = opened.manifest
    stored = {name: manifest.user_file_name(name) for name in manifest.user_files}
    return CheckpointInfo(
        path=opened.source.location,
        format=manifest.format,
        version=manifest.version,
        save_id=manifest.save_id,
        committed_at=datetime.fromtimestamp(manifest.committed_at, timezone.utc),
        world_size=manifest.world_size,
        bytes=sum(manifest.sizes().values()),
        entries={key: entry for key, node in manifest.tree.items() if (entry := _entry(manifest, node))},
        files={name: opened.copies[at][0].path(at) for name, at in stored.items() if opened.copies[at]},
        parts=parts_of(opened),
        complete=not opened.lost,
    )


def _foreign_info(source: ForeignSource) -> CheckpointInfo:
    sizes = {}
    for name in (*source.data_files, *source.companions):
        with contextlib.suppress(DamageError):
            sizes[name] = source.file(name).size
    entries = {}
    for key, node in source.tree.items():
        if isinstance(node, Tensor):
            stored, shards = 0 if node.same_as else node.nbytes, source.shards.get(key, 1)
            entries[key] = EntryInfo("tensor", node.dtype, node.shape, stored, shards, node.same_as)
        elif isinstance(node, Value):
            entries[key] = EntryInfo("value")
    written = max(directory.modified(source.listing) for directory in source.directories)
    return CheckpointInfo(
        path=source.location,
        format=source.format,
        version=0,
        save_id=source.digest.hexdigest(),
        committed_at=datetime.fromtimestamp(written, timezone.utc),
        world_size=source.world_size,
        bytes=sum(sizes.values()),
        entries=entries,
        files={name: source.holders(name)[0].path(name) for name in source.companions},
        parts=[],
        complete=sizes.keys() >= source.data_files.keys(),
    )


def _entry(manifest: Manifest, node: Node) -> EntryInfo | None:
    if isinstance(node, Tensor):
        stored = manifest.tree[node.same_as] if node.same_as else node
        assert isinstance(stored, Tensor)
        shards = 1 if stored.layout is None else len(manifest.layouts[stored.layout].holders)
        return EntryInfo("tensor", node.dtype, node.shape, 0 if node.same_as else node.nbytes, shards, node.same_as)
    if isinstance(node, RankLocal):
        return EntryInfo("per_rank", shards=sum(stop - start for start, stop in node.ranks))
    return EntryInfo("value") if isinstance(node, Value) else None


def ranks_with_own_state(tree: Tree) -> set[int]:
    return {rank for node in tree.values() if isinstance(node, RankLocal) for rank in node.holders()}


def parts_of(opened: Opened) -> list[PartInfo]:
    written: dict[int, list[tuple[str, int]]] = {}
    for file in opened.manifest.data_files:
        written.setdefault(file.rank, []).append((file.name, file.size))
    parts = []
    for place in opened.manifest.places:
        ranks = [rank for start, stop in place.ranks for rank in range(start, stop)]
        files = dict(file for rank in ranks for file in written.pop(rank, ()))
        absent = [name for name in files if not opened.copies[name]]
        parts.append(PartInfo(place.host, place.path, ranks, sum(files.values()), absent))
    return parts
