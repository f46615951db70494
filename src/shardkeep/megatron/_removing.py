"""Write a checkpoint again without some of its keys, and so give their space back."""

from __future__ import annotations

import mmap
import os
import tempfile

import torch

from shardkeep._api.load import load
from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective, run_alone
from shardkeep._core.tree import Tensor
from shardkeep._formats.megatron import NOTE
from shardkeep._formats.native.reader import require_native
from shardkeep._formats.registry import open_source
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import StatePayload
from shardkeep._save.pipeline import Save
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.base import ALIGN
from shardkeep._storage.paths import Path, directory_at
from shardkeep.megatron._catalog import Catalog


def remove_keys(catalog: Catalog, path: Path, prefix: str) -> None:
    """The tensors that stay pass through an unnamed file, so they need not fit in memory."""
    tensors = {key: node for key, node in catalog.tensors.items() if not key.startswith(prefix)}
    objects = [name for name in catalog.objects if not name.startswith(prefix)]
    if len(tensors) + len(objects) == len(catalog.tensors) + len(catalog.objects):
        return
    source = run_alone("inspect", lambda: open_source(path, whole=False), f"opening {path}")
    require_native(source, "is only read. Convert it first.")
    state = dict.fromkeys([*catalog.common, *objects]) | _file_backed(tensors, None if "://" in str(path) else path)
    files = load(state, path, collective=False).files
    options = SaveOptions(directory_at(path), overwrite=True, files=UserFiles(files), notes={NOTE: catalog.note})
    call = Collective("save", DEFAULT_TIMEOUT)
    with Save(call) as saving, call:
        saving.run(StatePayload(LocalPlan(state)), options)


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
