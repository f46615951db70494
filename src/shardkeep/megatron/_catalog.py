"""What a checkpoint holds, in Megatron's terms. Tensors, objects and common state share the top level of its tree."""

from __future__ import annotations

import re
from typing import Any

from shardkeep._comm.collective import Collective, run_alone
from shardkeep._core import keys
from shardkeep._core.tree import Tensor
from shardkeep._formats.megatron import ASIDE, NOTE
from shardkeep._formats.registry import open_source
from shardkeep._io.source import Source
from shardkeep._load.opening import open_together
from shardkeep._state import values
from shardkeep._state.records import Classes
from shardkeep._storage.paths import Path, directory_at

_OBJECT = re.compile(r"(.*)/shard_[-\d.]*_[\d.]*", re.DOTALL)


class Catalog:
    """`common` maps the name in the tree to that in the state dict, and `objects` maps unique keys to keys."""

    def __init__(self, source: Source) -> None:
        note: dict[str, Any] = source.notes.get(NOTE, {})
        self.encoded_common: str | None = note.get("encoded")
        self.tensors: dict[str, Tensor] = {}
        self.objects: dict[str, str] = {}
        self.common: dict[Any, Any] = {}
        self.note = note
        classes, listed = Classes(), set(note.get("names", ()))
        for key, node in source.tree.items():
            if not key or "/" in key:
                continue
            name = keys.parse_component(key, lambda data: values.decode(data, classes, keys.ROOT))
            if not isinstance(name, str):
                self.common[name] = name
            elif key not in listed and (cell := _OBJECT.fullmatch(name)):
                self.objects[name] = cell[1]
            elif key not in listed and isinstance(node, Tensor):
                self.tensors[name] = node
            else:
                self.common[name] = name
        for name in self.common:
            if isinstance(name, str) and name.removesuffix(ASIDE) in self.tensors:
                self.common[name] = name.removesuffix(ASIDE)

    def sharded_keys(self) -> set[str]:
        return {*self.tensors, *self.objects.values()}


def find_catalog(call: Collective, path: Path) -> Catalog:
    return Catalog(open_together(call, directory_at(path))[0])


def peek_catalog(path: Path) -> Catalog:
    """Read the catalog on this rank alone, from its own directory."""
    return Catalog(run_alone("inspect", lambda: open_source(path, whole=False), f"opening {path}"))
