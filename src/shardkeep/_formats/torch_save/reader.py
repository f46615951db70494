"""A file that `torch.save` wrote."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.tree import Branch, Tensor
from shardkeep._formats.foreign import ForeignSource, constant
from shardkeep._formats.torch_save.allow_list import StorageView
from shardkeep._formats.torch_save.archive_reader import CRC, NO_CRC, Archive
from shardkeep._io.source import Conventions
from shardkeep._io.stored_file import FileSet
from shardkeep._state.containers import is_always_opened, open_container
from shardkeep._state.records import Classes
from shardkeep._state.values import Encoder


class TorchSource(ForeignSource):
    format = "torch"
    checks = ""  # known once the archive has been checked
    conventions = Conventions(torch_optimizers=True, bare_weights=True)

    def __init__(self, files: FileSet, name: str, location: str) -> None:
        super().__init__(files, name, files.path(name))
        self.data_files = {name: 0}
        file = self.file(name)
        with self.parsing(name):
            archive = Archive(self, file, 0, file.size)
            self.digest.update(archive.pickle())
            saved = archive.load()
            Grafter(self, archive).add_all(saved if isinstance(saved, dict) else {"value": saved})

    def check(self, name: str) -> None:
        file = self.file(name)
        with self.parsing(name):
            self.checks = CRC if Archive(self, file, 0, file.size).check() else NO_CRC


class Grafter:
    """Adds an archive's object to a source's tree, divided into entries as a save would divide it."""

    def __init__(self, source: ForeignSource, archive: Archive) -> None:
        self._source, self._archive = source, archive
        self._encoder = Encoder(Classes(), arrays=True)
        self._seen: dict[StorageView, str] = {}

    def add_all(self, saved: dict[Any, Any]) -> None:
        self._children(keys.ROOT, saved.items())

    def _children(self, key: str, items: Iterable[tuple[Any, Any]]) -> None:
        for name, value in items:
            self._add(keys.join(key, self._encoder.component(key, name)), value)

    def _add(self, key: str, obj: Any) -> None:
        if isinstance(obj, StorageView):
            self._tensor(key, obj)
            return
        opened = open_container(obj)
        if opened and (is_always_opened(obj) or _has_tensor(obj)):
            self._source.add(key, Branch(*opened[:2]))
            self._children(key, opened[2])
        else:
            self._source.add_value(key, constant(self._encoder.encode(obj, key)))

    def _tensor(self, key: str, view: StorageView) -> None:
        source, archive = self._source, self._archive
        if view.nbytes and (first := self._seen.setdefault(view, key)) != key:
            source.add(key, Tensor(view.dtype, view.shape, same_as=first))
            return
        archive.spend(view.nbytes)

        def find(box: object) -> Any:
            with source.parsing(archive.file.name, key):
                return [archive.chunk(view, whole(view.shape))]

        source.add_tensor(key, Tensor(view.dtype, view.shape), find)


def _has_tensor(obj: Any) -> bool:
    if obj is None or isinstance(obj, int | float | str | np.ndarray):
        return False
    opened = open_container(obj)
    return isinstance(obj, StorageView) or bool(opened and any(_has_tensor(value) for _, value in opened[2]))
