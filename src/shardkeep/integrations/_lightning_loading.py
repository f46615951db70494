"""Read a checkpoint into the dict that Lightning hands to its hooks, with only this rank's part of sharded weights."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from torch.distributed.tensor import DTensor

import shardkeep as sk
from shardkeep._support import (
    DTYPES,
    Branch,
    Classes,
    Extra,
    Tensor,
    Unsaved,
    children_of,
    keys,
    make_container,
    name_of,
)
from shardkeep.integrations._lightning_paths import LIGHTNING_EXTRAS, Found, Paths

#: The names on the way to a saved entry.
Route = tuple[Any, ...]
_DICTS = ("dict", "ordered_dict", "defaultdict", "module", "object")


class Reading:
    """One load. `like` returns the tensor, if any, to shard a saved tensor as. `should_read` selects the entries."""

    def __init__(
        self, found: Found, like: Callable[[Route], object], should_read: Callable[[Route], bool], is_replicated: bool
    ) -> None:
        self._found, self._like, self._wanted, self._is_replicated = found, like, should_read, is_replicated
        self._children = children_of(found.tree)
        self._tensors: dict[tuple[str, object], torch.Tensor] = {}
        self._leaves_out = False

    def run(self, paths: Paths, per_rank: Any, weights_only: bool | None, live: Mapping[Any, Any]) -> dict[Any, Any]:
        """Return the checkpoint, less what `per_rank` says to keep. Entries of `live` are loaded in place."""
        found = self._found
        if found.kind == "file":
            return _read_file(found.path, weights_only, mapped=not self._is_replicated)
        target = self._entries(keys.ROOT, (), skip=live)
        # "restore" is for the objects of `live`, whose state may have grown. It refuses weights that are left unread.
        extra: Extra = "ignore" if self._leaves_out else "restore"
        options: dict[str, Any] = {"storage_options": paths.storage_options, "timeout": paths.timeout}
        report = sk.load(target, found.path, per_rank=per_rank, extra=extra, **options)
        for key in report.missing:
            *above, name = route_of(key)
            if route_of(key)[0] not in live and isinstance(parent := dig(target, tuple(above)), dict):
                parent.pop(name, None)
        if found.kind == "distributed":
            target |= _read_file(f"{found.path}/{LIGHTNING_EXTRAS}", weights_only, mapped=False)
        return target

    def _entries(self, key: str, route: Route, skip: Mapping[Any, Any]) -> dict[Any, Any]:
        entries = {}
        for child in self._children.get(key, ()):
            name = name_of(child)
            if name in skip:
                entries[name] = skip[name]
            elif not isinstance(self._found.tree[child], Unsaved) and self._wanted((*route, name)):
                entries[name] = self._target(child, (*route, name))
            elif route and not isinstance(self._found.tree[child], Unsaved):
                self._leaves_out = True
        return entries

    def _target(self, key: str, route: Route) -> Any:
        """Build the target for `key`. `None` takes anything but a sharded tensor, so every tensor is spelled out."""
        node = self._found.tree[key]
        if isinstance(node, Tensor) and not node.numpy and node.dtype in DTYPES:
            like = self._like(route) if node.shape else None  # a scalar may be a count of steps
            model = like if isinstance(like, DTensor) and like.shape == node.shape else None
            identity, dtype = (node.same_as or key, None if model is None else model.placements), DTYPES[node.dtype]
            if identity not in self._tensors:
                self._tensors[identity] = (
                    torch.empty(node.shape, dtype=dtype, device="cpu")
                    if model is None
                    else torch.empty_like(model.detach(), dtype=dtype)
                )
            return self._tensors[identity]
        if not isinstance(node, Branch) or node.type not in (*_DICTS, "list", "tuple") or not self._has_tensors(key):
            return None
        return make_container(key, node, self._entries(key, route, {}), Classes())

    def _has_tensors(self, key: str) -> bool:
        return isinstance(self._found.tree[key], Tensor) or any(map(self._has_tensors, self._children.get(key, ())))


def route_of(key: str) -> Route:
    return tuple(map(name_of, keys.lineage(key)))[::-1]


def dig(tree: Any, route: Route) -> Any:
    """What is at `route` in nested dicts and lists, or None."""
    for name in route:
        if isinstance(tree, Mapping):
            tree = tree.get(name)
        elif isinstance(tree, list | tuple) and isinstance(name, int) and 0 <= name < len(tree):
            tree = tree[name]
        else:
            return None
    return tree


def _read_file(path: str, weights_only: bool | None, *, mapped: bool) -> dict[Any, Any]:
    """Read a Lightning file as Lightning does. With `mapped`, each rank reads only the bytes that it uses."""
    if mapped and os.path.isfile(path) and zipfile.is_zipfile(path):
        checkpoint: dict[Any, Any] = torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
        return checkpoint
    return TorchCheckpointIO().load_checkpoint(path, weights_only=weights_only)
