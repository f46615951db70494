"""`save`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from shardkeep._cluster.groups import check_timeout, open_call, resolve_group
from shardkeep._engine.offering import Offer
from shardkeep._engine.opening import Path
from shardkeep._engine.save import Save, SaveOptions, SaveReport
from shardkeep._engine.user_files import UserFiles
from shardkeep._errors import CheckpointError
from shardkeep._storage.posix import Directory


def save(
    state: Any,
    path: Path,
    *,
    overwrite: bool = False,
    files: Mapping[str, Path] | None = None,
    replicas: int = 1,
    check_replicas: bool = True,
    timeout: float = 300,
    group: dist.ProcessGroup | None = None,
    collective: bool = True,
) -> SaveReport:
    """Save a state. Every rank calls this; when it returns, the checkpoint is durable.

    Args:
        state: A dict of modules, optimizers, tensors, objects with a `state_dict`, and Python values.
        path: A directory. It may be shared by all ranks or private to each node.
        overwrite: Replace a checkpoint that is there. The old one stays whole until the new one is.
        files: Local files, by name, that commit with the checkpoint. One rank that has each is enough.
        replicas: How many nodes keep each byte.
        check_replicas: Compare, by hash, the tensors that several ranks hold under one key.
        timeout: Seconds without progress after which every rank raises.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        collective: If false, this rank saves by itself, even inside a job.

    Raises:
        CheckpointError: On every rank. The path then holds what it held before, unless the message says otherwise.
    """
    call = open_call("save", path, timeout, resolve_group(group, collective))
    with Save(call) as saving, call:
        check_timeout(timeout)
        options = save_options(path, overwrite, files, replicas, check_replicas)
        return saving.run(Offer(state), options)


def save_options(path: Path, overwrite: bool, files: object, replicas: int, check_replicas: bool) -> SaveOptions:
    if replicas != 1:
        raise CheckpointError(f"replicas must be 1, not {replicas!r}: this release keeps each byte on one node.")
    return SaveOptions(Directory(path), UserFiles(files), overwrite, check_replicas)
