"""A file that `torch.save` wrote, and the base of the formats that are directories of such files."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.tree import COMPOSITES, SPEC, Branch, Tensor
from shardkeep._formats.foreign import ForeignSource, Unsupported, constant
from shardkeep._formats.registry import LEGACY_TORCH
from shardkeep._formats.torch_save.allow_list import StorageView
from shardkeep._formats.torch_save.archive_reader import CRC, NO_CRC, Archive
from shardkeep._formats.torch_save.distributed import Distributed
from shardkeep._formats.torch_save.legacy import LegacyArchive
from shardkeep._io.source import Conventions
from shardkeep._io.stored_file import FileSet
from shardkeep._state.containers import is_always_opened, open_container
from shardkeep._state.records import Classes, Record
from shardkeep._state.values import Encoder


class ArchiveSource(ForeignSource):
    """A source whose data files were each written by one `torch.save`."""

    checks = CRC
    conventions = Conventions(torch_optimizers=True)

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        super().__init__(files, listing, location)
        self._parsed: dict[str, tuple[Archive, Any]] = {}
        self._parsing = threading.RLock()

    def archive(self, name: str) -> Archive:
        file = self.file(name)
        is_legacy = LEGACY_TORCH in self.read(file, 0, min(32, file.size))
        return (LegacyArchive if is_legacy else Archive)(self, file, 0, file.size)

    def parsed(self, name: str, *, identifies: bool = False) -> tuple[Archive, Any]:
        """Return a file's archive and its object. A file that every rank parses `identifies` the checkpoint."""
        with self._parsing, self.parsing(name):
            if name not in self._parsed:
                archive = self.archive(name)
                self._parsed[name] = archive, archive.load()
            if identifies:
                self.digest.update(self._parsed[name][0].pickle())
        return self._parsed[name]

    def check(self, name: str) -> None:
        with self.parsing(name):
            if not self.archive(name).check():
                self.checks = NO_CRC


class TorchSource(ArchiveSource):
    format = "torch"
    conventions = Conventions(torch_optimizers=True, bare_weights=True)

    def __init__(self, files: FileSet, name: str, location: str) -> None:
        super().__init__(files, name, files.path(name))
        self.data_files = {name: 0}
        archive, saved = self.parsed(name, identifies=True)
        with self.parsing(name):
            Grafter(self, archive).add_all(saved if isinstance(saved, dict) else {"value": saved})
        self._parsed.clear()


def entries(key: str, obj: Any, encoder: Encoder) -> Iterator[tuple[str, Any]]:
    """Divide an object as a save would. Yield each key with a `Branch`, a tensor or a value, parents first."""
    opened = None if isinstance(obj, StorageView | Distributed) else open_container(obj)
    if not (opened and (is_always_opened(obj) or _has_tensor(obj))):
        yield key, obj
        return
    yield key, Branch(*opened[:2])
    for name, value in opened[2]:
        child = keys.join(key, encoder.component(key, name))
        is_spec = isinstance(obj, Record) and obj.kind in COMPOSITES and name == SPEC
        yield from [(child, value)] if is_spec else entries(child, value, encoder)


class Grafter:
    """Adds an archive's object to a source's tree. With `rank`, it is that rank's own, and has no ties."""

    def __init__(self, source: ForeignSource, archive: Archive, rank: int | None = None) -> None:
        self._source, self._archive, self._rank = source, archive, rank
        self._encoder = Encoder(Classes(), arrays=True)
        self._seen: dict[StorageView, str] = {}

    def add_all(self, saved: dict[Any, Any], parent: str = keys.ROOT) -> None:
        for name, value in saved.items():
            self.add(keys.join(parent, self._encoder.component(parent, name)), value)

    def add(self, key: str, obj: Any) -> None:
        for each, leaf in entries(key, obj, self._encoder):
            self.add_entry(each, leaf)

    def add_entry(self, key: str, leaf: Any) -> None:
        if isinstance(leaf, Branch):
            self._source.add(key, leaf)
        elif isinstance(leaf, StorageView):
            self._tensor(key, leaf)
        elif isinstance(leaf, Distributed):
            self.add(key, _whole(key, leaf))
        else:
            self._source.add_value(key, constant(self._encoder.encode(leaf, key)))

    def _tensor(self, key: str, view: StorageView) -> None:
        source, archive = self._source, self._archive
        if view.nbytes and self._rank is None and (first := self._seen.setdefault(view, key)) != key:
            source.add(key, Tensor(view.dtype, view.shape, same_as=first))
            return
        archive.spend(view.nbytes)

        def find(box: object) -> Any:
            with source.parsing(archive.file.name, key):
                return [archive.chunk(view, whole(view.shape))]

        source.add_tensor(key, Tensor(view.dtype, view.shape, rank=self._rank or 0), find)


def _whole(key: str, tensor: Distributed) -> Any:
    """Return a DTensor's local tensor, if that is all of it."""
    is_partial = any("Partial" in each.name for each in tensor.spec["placements"])
    if is_partial or local_shape(tensor.local) != tensor.shape:
        raise Unsupported(
            f"only one rank's part of the DTensor {key!r}. If verl or torch-checkpointing saved it, give the directory "
            "with all ranks' files"
        )
    return tensor.local


def local_shape(local: Any) -> tuple[int, ...]:
    return local.shape if isinstance(local, StorageView) else tuple(local.data[SPEC]["shape"])


def _has_tensor(obj: Any) -> bool:
    if obj is None or isinstance(obj, int | float | str | np.ndarray):
        return False
    if isinstance(obj, StorageView | Distributed):
        return True
    opened = open_container(obj)
    return bool(opened and any(_has_tensor(value) for _, value in opened[2]))
