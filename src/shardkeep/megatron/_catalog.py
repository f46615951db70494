"""What a checkpoint holds, in Megatron's terms. Tensors, objects and common state share the top level of its tree."""

from __future__ import annotations

import re
from typing import Any

from shardkeep._support import ASIDE, NOTE, Collective, Path, Source, Tensor, directory_at, name_of, open_together, peek

_OBJECT = re.compile(r"(.*)/shard_[-\d.]*_[\d.]*", re.DOTALL)


class Catalog:
    """A checkpoint's entries. `common` maps stored names to the state dict's; `objects` maps unique keys to keys."""

    def __init__(self, source: Source) -> None:
        note: dict[str, Any] = source.notes.get(NOTE, {})
        self.encoded_common: str | None = note.get("encoded")
        self.tensors: dict[str, Tensor] = {}
        self.objects: dict[str, str] = {}
        self.common: dict[Any, Any] = {}
        self.note = note
        listed = set(note.get("names", ()))
        for key, node in source.tree.items():
            if not key or "/" in key:
                continue
            name = name_of(key)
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
    return Catalog(peek(path))
