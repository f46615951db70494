"""A file that `torch.save` wrote."""

from __future__ import annotations

import argparse
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np

from shardkeep._foreign.archive import Archive
from shardkeep._foreign.base import ForeignSource, constant
from shardkeep._foreign.objects import View
from shardkeep._plan import keys
from shardkeep._plan.boxes import whole
from shardkeep._plan.tree import Branch, BranchType, Tensor
from shardkeep._state.capture import LARGE_DICT
from shardkeep._state.records import Classes, Record
from shardkeep._state.values import Encoder, factory_name
from shardkeep._storage.directory import Directory


class TorchSource(ForeignSource):
    format = "torch"

    def __init__(self, directory: Directory, name: str, progress: Callable[[], None]) -> None:
        super().__init__([directory], directory.path(name), progress)
        self.listing, self.data_files = name, {name: 0}
        file = self.file(name)
        with self.parsing(name):
            self._archive = Archive(self, file, 0, file.size)
            self.digest.update(self._archive.pickle())
            saved = self._archive.load()
            Grafter(self, self._archive).add_all(saved if isinstance(saved, dict) else {"value": saved})

    def check(self, name: str) -> None:
        with self.parsing(name):
            self.checks = CRC if self._archive.check(self.progress) else NO_CRC


CRC = "the structure, and the CRC-32 that torch.save gives each tensor and value"
NO_CRC = "the structure, and that every byte can be read; it was saved without CRC-32s, so changed values go unnoticed"


class Grafter:
    """Adds an archive's object to a source's tree, divided into entries as a save would divide it."""

    def __init__(self, source: ForeignSource, archive: Archive) -> None:
        self._source, self._archive = source, archive
        self._encoder = Encoder(Classes(), arrays=True)
        self._seen: dict[View, str] = {}

    def add_all(self, saved: dict[Any, Any]) -> None:
        self._children(keys.ROOT, saved.items())

    def _children(self, key: str, items: Iterable[tuple[Any, Any]]) -> None:
        for name, value in items:
            if type(name) in (str, int):
                component = keys.component(name)
            else:
                component = keys.encoded_component(self._encoder.encode(name, key).decode())
            self._add(keys.join(key, component), value)

    def _add(self, key: str, obj: Any) -> None:
        if isinstance(obj, View):
            self._tensor(key, obj)
            return
        opened = _open(obj)
        is_table = isinstance(obj, dict) and not isinstance(obj, Counter) and len(obj) <= LARGE_DICT
        if opened and (is_table or _has_tensor(obj)):
            self._source.add(key, opened[0])
            self._children(key, opened[1])
        else:
            self._source.add_value(key, constant(self._encoder.encode(obj, key)))

    def _tensor(self, key: str, view: View) -> None:
        source, archive = self._source, self._archive
        if view.nbytes and (first := self._seen.setdefault(view, key)) != key:
            source.add(key, Tensor(view.dtype, view.shape, same_as=first))
            return
        archive.spend(view.nbytes)

        def find(box: object) -> Any:
            with source.parsing(archive.file.name, key):
                return [archive.chunk(view, whole(view.shape))]

        source.add_tensor(key, Tensor(view.dtype, view.shape), find)


def _open(obj: Any) -> tuple[Branch, Iterable[tuple[Any, Any]]] | None:
    if isinstance(obj, defaultdict):
        return Branch("defaultdict", factory_name(obj)), obj.items()
    if isinstance(obj, dict):
        return Branch("ordered_dict" if type(obj) is OrderedDict else "dict"), obj.items()
    if isinstance(obj, deque):
        return Branch("deque", "" if obj.maxlen is None else str(obj.maxlen)), enumerate(obj)
    if isinstance(obj, list | tuple):
        return Branch("list" if isinstance(obj, list) else "tuple"), enumerate(obj)
    if isinstance(obj, argparse.Namespace | types.SimpleNamespace):
        return Branch("namespace" if isinstance(obj, argparse.Namespace) else "simple_namespace"), vars(obj).items()
    if isinstance(obj, Record):
        return Branch(cast(BranchType, "dataclass" if obj.kind == "enum" else obj.kind), obj.name), obj.data.items()
    return None


def _has_tensor(obj: Any) -> bool:
    if obj is None or isinstance(obj, int | float | str | np.ndarray):
        return False
    opened = _open(obj)
    return isinstance(obj, View) or bool(opened and any(_has_tensor(value) for _, value in opened[1]))
