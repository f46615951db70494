"""What a checkpoint holds, in Megatron's terms. Tensors, objects and common state share the top level of its tree."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
from shardkeep._core import keys
from shardkeep._core.tree import Tensor, Tree
from shardkeep._formats.foreign import ForeignSource
from shardkeep._formats.megatron import ASIDE, NOTE, note_of
from shardkeep._formats.native.manifest import Manifest
from shardkeep._formats.opening import Opened, Path, open_any
from shardkeep._load.detection import agree_on_foreign
from shardkeep._load.locate import locate
from shardkeep._state import values
from shardkeep._state.records import Classes
from shardkeep._storage.paths import directory_at

_OBJECT = re.compile(r"(.*)/shard_[-\d.]*_[\d.]*", re.DOTALL)


class Catalog:
    """`common` maps the name in the tree to that in the state dict, and `objects` maps unique keys to keys."""

    def __init__(self, tree: Tree, note: dict[str, Any]) -> None:
        self.encoded_common: str | None = note.get("encoded")
        self.tensors: dict[str, Tensor] = {}
        self.objects: dict[str, str] = {}
        self.common: dict[Any, Any] = {}
        self.note = note
        classes, listed = Classes(), set(note.get("names", ()))
        for key, node in tree.items():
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
    directory = directory_at(path)
    if foreign := agree_on_foreign(call, directory):
        return _of_foreign(foreign)
    return _of_manifest(locate(call, directory).manifest)


def peek_catalog(path: Path) -> Catalog:
    """By this rank alone, from its own directory."""
    with Collective("inspect", DEFAULT_TIMEOUT) as call:
        opened = call.run(lambda: open_any(path), f"opening {path}")
    return _of_manifest(opened.manifest) if isinstance(opened, Opened) else _of_foreign(opened)


def _of_manifest(manifest: Manifest) -> Catalog:
    return Catalog(manifest.tree, manifest.notes.get(NOTE, {}))


def _of_foreign(source: ForeignSource) -> Catalog:
    with contextlib.closing(source):
        return Catalog(source.tree, note_of(source) or {})
