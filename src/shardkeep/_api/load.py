"""`load` and `read`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from shardkeep._comm.collective import run_alone
from shardkeep._comm.interrupts import guarded
from shardkeep._comm.process_groups import check_timeout, resolve_group
from shardkeep._core import keys as keypaths
from shardkeep._core.tree import Tree
from shardkeep._errors import CheckpointError, log, some
from shardkeep._formats.registry import Paths, open_source
from shardkeep._io.device_copy import Fence
from shardkeep._io.phases import Phases, log_load
from shardkeep._io.source import Source
from shardkeep._io.stored_file import check_user_file
from shardkeep._io.tensor_reads import Reads
from shardkeep._load.opening import open_manifest, open_together
from shardkeep._load.pipeline import Load, LoadReport
from shardkeep._mapping.rename import Rename
from shardkeep._save.async_save import open_after_pending
from shardkeep._state.build import Builder
from shardkeep._state.meta import Device
from shardkeep._state.options import Extra, LoadOptions, Policy
from shardkeep._state.records import Classes
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at

_OPTIONS = ("device", "allow_missing", "allow_resized", "extra", "per_rank", "cast", "rename", "share_reads")


@guarded
def load(
    state: Any,
    path: Path,
    *,
    device: Device = None,
    allow_missing: str | Iterable[str] = (),
    allow_resized: str | Iterable[str] = (),
    extra: Extra = "restore",
    per_rank: Policy | Mapping[str, Policy] = "error",
    cast: bool = False,
    rename: Rename | None = None,
    share_reads: bool | None = None,
    storage_options: StorageOptions = None,
    timeout: float = 300,
    group: dist.ProcessGroup | None = None,
    collective: bool = True,
) -> LoadReport:
    """Load into a state, in place, on any layout and world size. Every rank calls this.

    Args:
        state: The target. Its top-level keys select what is read. Tensors are filled and values are replaced.
        path: The directory that was saved to. On node-local disks, this node's. It may also be a DCP, Megatron or
            Hugging Face checkpoint, or a file of `torch.save`.
        device: Where the target's meta tensors get their memory. Buffers that no checkpoint holds are computed.
        allow_missing: Glob patterns of target keys that may be absent from the checkpoint.
        allow_resized: Glob patterns of target keys that may have more or fewer rows than were saved, as when a
            vocabulary has grown or was padded. The rows that both have are loaded.
        extra: What to do with saved entries that no rank asks for: "restore", "ignore" or "error".
        per_rank: What a rank gets of per-rank state at another world size: "error", "first", "keep", or the result
            of a function of all saved values. A dict from glob patterns to these decides by key.
        cast: Accept casts that can lose information.
        rename: From saved keys, or their prefixes, to the target's: a dict or a function.
        share_reads: Read once what several ranks need. By default the ranks pass it between them, or a few ranks on
            one local disk share its page cache. True always passes it, and with False each rank reads for itself.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which every rank raises.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        collective: If false, this rank loads by itself, even inside a job.

    Raises:
        NotFoundError: If the path holds no checkpoint.
        StateError: If the checkpoint does not fit the target.
        DamageError: If a file is missing, cut short or changed.
        CheckpointError: On every rank. Its `target_modified` says whether anything may have been overwritten.
    """
    options: dict[str, Any] = {"device": device, "allow_resized": allow_resized, "share_reads": share_reads}
    options |= {"allow_missing": allow_missing, "extra": extra, "per_rank": per_rank, "cast": cast, "rename": rename}
    members = resolve_group(group, collective)
    return load_from(state, path, options, members, timeout, storage_options=storage_options)


def load_from(
    state: Any,
    path: Path | Directory,
    options: Mapping[str, Any],
    group: dist.ProcessGroup | None,
    timeout: float,
    *,
    storage_options: StorageOptions = None,
    step: int | None = None,
    is_native: bool = False,
    fallback: Directory | None = None,
    verify_first: bool = False,
) -> LoadReport:
    """Run a load with the `options` of `LoadOptions`. `fallback` has the same save, for blocks that no node has."""
    call = open_after_pending("load", path.location if isinstance(path, Directory) else path, timeout, group, step)
    with Load(call, verify_first) as loading, call:
        check_timeout(timeout)
        matching = LoadOptions(**options)
        directory = directory_at(path, storage_options, timeout)
        opened = open_manifest(call, directory, fallback) if is_native else open_together(call, directory)
        return loading.run(state, *opened, matching)


def check_load_options(options: Mapping[str, Any], method: str, own: str) -> dict[str, Any]:
    """Check the options of `load` that a method has got beside its `own`, and return them with no iterators."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise CheckpointError(
            f"{method} has no option {some(unknown)}. It takes {own}, {', '.join(_OPTIONS)}. The timeout, group and "
            f"storage_options are the {'Checkpointer' if method == 'restore' else 'Subscriber'}'s."
        )
    options = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}
    LoadOptions(**options)
    return options


def read(
    path: Paths, *, keys: str | Iterable[str] | None = None, storage_options: StorageOptions = None
) -> dict[Any, Any]:
    """Return a checkpoint as a nested dict with whole CPU tensors. Needs no target and no process group.

    State that differs by rank comes as a list in rank order. Module buffers that differ are rank 0's, with a warning.

    Args:
        path: The checkpoint's directory, or a list of the directories of all nodes.
        keys: Glob patterns, such as "model" or "model/layers.0.*". Only what matches is read.
        storage_options: Settings for an object store, beyond those in the environment.
    """

    def work() -> dict[Any, Any]:
        phase = Phases("load")
        with contextlib.closing(open_source(path, storage_options)) as source:
            for name, record in source.records.items() if keys is None else ():
                check_user_file(source.file(source.user_files[name]), record)
            return read_tree(source, keys, phase)

    return run_alone("read", work, f"reading {path}")


def read_tree(source: Source, keys: str | Iterable[str] | None, phase: Phases) -> dict[Any, Any]:
    with phase("plan"):
        builder = Builder(source, Classes())
        tree: dict[Any, Any] = builder.build(keypaths.ROOT, None if keys is None else _selection(source.tree, keys))
        reads = Reads(source, builder.read_items)
    with phase("read"):
        reads.run(Fence())
    log_load(0, source.location, reads.bytes, phase.seconds)
    if buffers := [repr(key) for key in builder.differing_buffers]:
        log.warning("These buffers differed by rank, and are given as the first rank had them: %s.", some(buffers))
    return tree


def _selection(tree: Tree, patterns: str | Iterable[str]) -> Callable[[str], bool]:
    """Return a test for the keys that match, and for the containers on the way to them."""
    matches = keypaths.matching(tree, patterns, "keys")
    return {ancestor for key in matches for ancestor in keypaths.lineage(key)}.__contains__
