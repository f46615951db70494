"""`inspect`: describe a checkpoint without reading its data."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone

from shardkeep._comm.collective import run_alone
from shardkeep._core.tree import Node, RankLocal, Tensor, Value
from shardkeep._formats.registry import Paths, open_source
from shardkeep._io.source import PartInfo, Source
from shardkeep._storage.paths import StorageOptions


@dataclass(frozen=True)
class EntryInfo:
    """One leaf of the saved tree.

    Attributes:
        kind: "tensor", "value" or "per_rank".
        dtype: A tensor's dtype, by its torch name.
        shape: A tensor's whole shape.
        bytes: The bytes stored for a tensor: none if it is tied to another.
        shards: The number of distinct slices that the ranks held of a tensor, or of ranks that kept their own.
        same_as: The key of the tensor that this one is tied to.
    """

    kind: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    bytes: int = 0
    shards: int = 1
    same_as: str | None = None


@dataclass(frozen=True)
class CheckpointInfo:
    """What a checkpoint holds.

    Attributes:
        path: The checkpoint's location.
        format: The format's name, such as "shardkeep", "dcp", "megatron", "hf" or "torch".
        version: The version of shardkeep's format, or 0 for another format.
        save_id: The id of the save. For another format, it is a hash of the file that lists the entries.
        committed_at: When it was committed. For another format, it is when its metadata was last written.
        world_size: The number of ranks that saved it.
        bytes: The size of its data files and of those saved with `files=`.
        entries: The leaves, by key.
        files: The local path of each file saved with `files=`.
        parts: The directories that it was saved to. It is empty for another format.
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
    """Describe a checkpoint from its metadata, without reading its data.

    Args:
        path: A checkpoint of any format that `read` takes, or a list of the directories of several nodes.
        storage_options: Settings for an object store, beyond those in the environment.
    """
    return run_alone("inspect", lambda: describe(open_source(path, storage_options, whole=False)), f"opening {path}")


def describe(source: Source) -> CheckpointInfo:
    inventory = source.inventory()
    copies = {name: next(iter(source.copies(stored)), None) for name, stored in source.user_files.items()}
    return CheckpointInfo(
        path=source.location,
        format=source.format,
        version=source.version,
        save_id=source.save_id,
        committed_at=datetime.fromtimestamp(source.committed_at, timezone.utc),
        world_size=source.world_size,
        bytes=inventory.bytes,
        entries={key: entry for key, node in source.tree.items() if (entry := _entry(source, node))},
        files={name: directory.path(source.user_files[name]) for name, directory in copies.items() if directory},
        parts=inventory.parts,
        complete=inventory.complete,
    )


def _entry(source: Source, node: Node) -> EntryInfo | None:
    if isinstance(node, Tensor):
        stored = 0 if node.same_as else node.nbytes
        return EntryInfo("tensor", node.dtype, node.shape, stored, source.shard_count(node), node.same_as)
    if isinstance(node, RankLocal):
        return EntryInfo("per_rank", shards=sum(stop - start for start, stop in node.ranks))
    return EntryInfo("value") if isinstance(node, Value) else None
