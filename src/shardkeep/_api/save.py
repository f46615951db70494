"""`save` and `save_async`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch.distributed as dist

from shardkeep._comm.collective import run_alone
from shardkeep._comm.interrupts import guarded
from shardkeep._comm.process_groups import check_timeout, resolve_group
from shardkeep._errors import CheckpointError
from shardkeep._save.arena import Arena
from shardkeep._save.async_save import PendingSave, open_after_pending, start_async
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import StatePayload
from shardkeep._save.pipeline import SaveReport, run_save
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at


@guarded
def save(
    state: Any,
    path: Path,
    *,
    overwrite: bool = False,
    files: Mapping[str, Path] | None = None,
    replicas: int = 1,
    check_replicas: bool = True,
    storage_options: StorageOptions = None,
    timeout: float = 300,
    group: dist.ProcessGroup | None = None,
    collective: bool = True,
) -> SaveReport:
    """Save a state. Every rank calls this; when it returns, the checkpoint is durable.

    Args:
        state: A dict of modules, optimizers, tensors, objects with a `state_dict`, and Python values.
        path: A directory. It may be shared by all ranks or private to each node.
        overwrite: Replace a checkpoint that is there. The old one stays whole until the new one commits.
        files: Local files, by name, that commit with the checkpoint. Each file need exist on only one rank.
        replicas: How many nodes keep each byte.
        check_replicas: Compare, by hash, the tensors that several ranks hold under one key.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which every rank raises.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        collective: If false, this rank saves by itself, even inside a job.

    Raises:
        ExistsError: If the path holds a checkpoint, and `overwrite` is false.
        StateError: If the state cannot be saved as it is.
        CheckpointError: On every rank. The path then holds what it held before, unless the message says otherwise.
    """
    since = time.monotonic()

    def prepare() -> tuple[LocalPlan, SaveOptions]:
        check_timeout(timeout)
        directory = _directory(path, storage_options, timeout)
        options = SaveOptions(directory, overwrite, UserFiles(files), replicas, check_replicas)
        return LocalPlan(state), options

    return run_save(open_after_pending("save", path, timeout, resolve_group(group, collective)), prepare, since)


@guarded
def save_async(
    state: Any,
    path: Path,
    *,
    overwrite: bool = False,
    files: Mapping[str, Path] | None = None,
    replicas: int = 1,
    check_replicas: bool = True,
    storage_options: StorageOptions = None,
    timeout: float = 300,
    group: dist.ProcessGroup | None = None,
    collective: bool = True,
    overlap: bool = False,
    staging_bytes: int | None = None,
) -> PendingSave:
    """Copy the state as it is now, and save it in the background.

    A process runs one save at a time, so this first waits for any that is pending. Every error, of the arguments too,
    is raised by the result's `wait`, and logged if nobody is waiting. With `check_replicas`, the pause includes a hash
    of every tensor that several ranks hold under one key, which under DDP is the whole state.

    Args:
        state: A dict of modules, optimizers, tensors, objects with a `state_dict`, and Python values.
        path: A directory. It may be shared by all ranks or private to each node.
        overwrite: Replace a checkpoint that is there. The old one stays whole until the new one commits.
        files: Local files, by name, that commit with the checkpoint. Each file need exist on only one rank.
        replicas: How many nodes keep each byte.
        check_replicas: Compare, by hash, the tensors that several ranks hold under one key.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which every rank raises.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        collective: If false, this rank saves by itself, even inside a job.
        overlap: Do not wait for the copy of the parameters and state of the optimizers in `state`. Their `step` waits
            for it instead. Until then nothing else may change those tensors.
        staging_bytes: A cap on the host memory that is copied into. What does not fit is written before this returns.
    """
    since = time.monotonic()
    pending = PendingSave(open_after_pending("save", path, timeout, resolve_group(group, collective)), path)

    def options() -> SaveOptions:
        check_timeout(timeout)
        check_staging_bytes(staging_bytes)
        return SaveOptions(
            _directory(path, storage_options, timeout), overwrite, UserFiles(files), replicas, check_replicas
        )

    return start_async(pending, state, options, overlap, staging_bytes, since)


@guarded
def warm_staging(
    state: Any,
    *,
    staging_bytes: int | None = None,
    timeout: float = 300,
    group: dist.ProcessGroup | None = None,
    collective: bool = True,
) -> None:
    """Allocate and pin the memory that an async save of `state` will copy into. Every rank calls this.

    A fresh optimizer has no state yet, so call it after the first step or after a load.

    Args:
        state: What will be saved.
        staging_bytes: The cap that the saves will have.
        timeout: Seconds without progress after which every rank raises.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        collective: If false, this rank acts by itself, even inside a job.
    """
    with open_after_pending("warm_staging", "", timeout, resolve_group(group, collective)) as call:
        check_timeout(timeout)
        check_staging_bytes(staging_bytes)
        payload = StatePayload(LocalPlan(state))
        payload.assign(call, 1, {})
        items = payload.writes(call.rank).items
        arena = Arena.take(staging_bytes)
        with call.progress.waiting():
            call.run(lambda: arena.warm([item.data for item in items]), "allocating memory")
        arena.release()
        call.barrier()


def _directory(path: Path, storage_options: StorageOptions, timeout: float) -> Directory:
    """`directory_at` with a timeout for a URL, whose settings may be in files on a mount."""
    find = partial(directory_at, path, storage_options, timeout)
    return run_alone("save", find, "reading settings", timeout) if isinstance(path, str) and "://" in path else find()


def check_staging_bytes(cap: object) -> None:
    if cap is not None and (not isinstance(cap, int) or isinstance(cap, bool) or cap < 0):
        raise CheckpointError(f"staging_bytes must be None or an int from 0 up, not {cap!r}.")
