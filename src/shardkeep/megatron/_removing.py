"""Write a checkpoint again without some of its keys, to free their space."""

from __future__ import annotations

import mmap
import os
import tempfile
import time

import torch

from shardkeep import load
from shardkeep._support import (
    ALIGN,
    DEFAULT_TIMEOUT,
    DTYPES,
    NOTE,
    Collective,
    LocalPlan,
    Path,
    SaveOptions,
    Tensor,
    UserFiles,
    directory_at,
    peek,
    require_native,
    run_save,
)
from shardkeep.megatron._catalog import Catalog


def remove_keys(catalog: Catalog, path: Path, prefix: str) -> None:
    """Save again without the keys under `prefix`. Tensors pass through an unnamed file, so need not fit in memory."""
    tensors = {key: node for key, node in catalog.tensors.items() if not key.startswith(prefix)}
    objects = [name for name in catalog.objects if not name.startswith(prefix)]
    if len(tensors) + len(objects) == len(catalog.tensors) + len(catalog.objects):
        return
    require_native(peek(path), "is only read. Convert it first.")
    state = dict.fromkeys([*catalog.common, *objects]) | _file_backed(tensors, None if "://" in str(path) else path)
    files = load(state, path, collective=False).files
    options = SaveOptions(directory_at(path), overwrite=True, files=UserFiles(files), notes={NOTE: catalog.note})
    run_save(Collective("save", DEFAULT_TIMEOUT), lambda: (LocalPlan(state), options), time.monotonic())


def _file_backed(nodes: dict[str, Tensor], directory: Path | None) -> dict[str, torch.Tensor]:
    sizes = [(node.nbytes // ALIGN + 1) * ALIGN for node in nodes.values()]
    if not sizes:
        return {}
    with tempfile.TemporaryFile(dir=directory) as file:
        if reserve := getattr(os, "posix_fallocate", None):  # a full disk is then an error, and not a SIGBUS
            reserve(file.fileno(), 0, sum(sizes))
        file.truncate(sum(sizes))
        memory = torch.frombuffer(mmap.mmap(file.fileno(), sum(sizes)), dtype=torch.uint8)
    return {
        key: room[: node.nbytes].view(DTYPES[node.dtype]).view(node.shape)
        for (key, node), room in zip(nodes.items(), memory.split(sizes), strict=True)
    }
