"""Write a checkpoint again without some of its keys, and so give their space back."""

from __future__ import annotations

import mmap
import os
import tempfile

import torch

from shardkeep._api.inspecting import inspect
from shardkeep._api.loading import load
from shardkeep._cluster.call import DEFAULT_TIMEOUT, Call
from shardkeep._engine.offering import Offer
from shardkeep._engine.opening import Path
from shardkeep._engine.save import Save, SaveOptions
from shardkeep._engine.user_files import UserFiles
from shardkeep._errors import CheckpointError
from shardkeep._foreign.megatron import NOTE
from shardkeep._plan.tree import Tensor
from shardkeep._state.values import DTYPES
from shardkeep._storage.base import ALIGN
from shardkeep._storage.places import directory_at
from shardkeep.megatron._catalog import Catalog


def remove_keys(catalog: Catalog, path: Path, prefix: str) -> None:
    """The tensors that stay pass through an unnamed file, so they need not fit in memory."""
    tensors = {key: node for key, node in catalog.tensors.items() if not key.startswith(prefix)}
    objects = [name for name in catalog.objects if not name.startswith(prefix)]
    if len(tensors) + len(objects) == len(catalog.tensors) + len(catalog.objects):
        return
    info = inspect(path)
    if info.format != "shardkeep":
        raise CheckpointError(f"{path} is not in shardkeep's format, and is only read. Convert it first.")
    state = dict.fromkeys([*catalog.common, *objects]) | _file_backed(tensors, None if "://" in str(path) else path)
    files = load(state, path, collective=False).files
    options = SaveOptions(directory_at(path), UserFiles(files), overwrite=True, notes={NOTE: catalog.note})
    call = Call("save", DEFAULT_TIMEOUT)
    with Save(call) as saving, call:
        saving.run(Offer(state), options)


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
