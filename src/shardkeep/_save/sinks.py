"""Sinks: where the items of a save go. `replication.py` and `incremental.py` stack on the one here."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from shardkeep import _progress as progress
from shardkeep._errors import DamageError
from shardkeep._formats.native import writer
from shardkeep._formats.native.manifest import DataFile
from shardkeep._formats.native.reader import NativeSource
from shardkeep._formats.native.writer import WriteItem, Written
from shardkeep._io.buffer_pool import run_each
from shardkeep._io.device_copy import Fence
from shardkeep._io.file_copy import copy_user_file, replacing, sync_folders
from shardkeep._io.stored_file import UserFile
from shardkeep._save.folder import SaveFolder
from shardkeep._storage import concurrency
from shardkeep._storage.base import Writer
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory


class FileCopy(NamedTuple):
    """A whole file of a committed save. `earlier` is an equal file that it can be linked from."""

    source: NativeSource
    name: str
    record: DataFile | UserFile
    earlier: tuple[Directory, str] | None = None


class Batch(NamedTuple):
    """Items that are written together, to data files of their own, and whole files to copy."""

    items: Sequence[WriteItem] = ()
    fence: Fence | None = None
    copies: Sequence[FileCopy] = ()
    rank: int | None = None  # whose data files these are, if not this rank's
    staged: bool = False  # whether the tensors are our own copies, which nothing changes


class Sink(Protocol):
    def write(self, batch: Batch) -> object:
        """Write a batch to files. This runs under `Collective.run`, and the pipeline then syncs the folder."""


class DirectorySink:
    """Writes to the save's folder in this rank's directory. With `resume`, it does not copy a valid file again."""

    def __init__(self, folder: SaveFolder, resume: bool = False) -> None:
        self.folder, self._resume = folder, resume
        #: This rank's data files so far, and the bytes of the whole files that it has copied.
        self.files: list[DataFile] = []
        self.copied_bytes = 0
        #: The keys in which `check_finite` has found NaN or Inf.
        self.not_finite: set[str] = set()
        self._numbers: Counter[int] = Counter()
        self._counting = threading.Lock()

    def write(self, batch: Batch) -> list[Written]:
        if self._resume:
            self._remove_partial_copies()
        for _, copies in groupby(batch.copies, lambda copy: type(copy.record)):
            self._copy_all(list(copies))
        rank, written = self.folder.rank if batch.rank is None else batch.rank, []
        for items in writer.split_into_files(batch.items):
            written.append(writer.write_file(self, self._next_name(rank), rank, items, batch.fence, batch.staged))
            self.files.append(written[-1].file)
            self.not_finite.update(written[-1].not_finite)
        return written

    def reuse(self, earlier: DataFile, directory: Directory) -> DataFile | None:
        """Take over a data file of an earlier save without writing its bytes. Return None if that cannot be done."""
        name = self._next_name(self.folder.rank)
        if not self.link(name, earlier.size, directory, earlier.name):
            return None
        self.files.append(replace(earlier, name=name, rank=self.folder.rank))
        return self.files[-1]

    def create(self, name: str, size: int) -> Writer:
        return self.folder.directory.create(name, size)

    def link(self, name: str, size: int, source: Directory, source_name: str) -> bool:
        directory = self.folder.directory
        if not directory.is_object_store:
            return directory.link(name, size, source, source_name)
        with progress.waiting():  # an object store copies in one long request, which has a timeout of its own
            return directory.link(name, size, source, source_name)

    def _next_name(self, rank: int) -> str:
        self.folder.own_files.append(writer.file_name(self.folder.save_id, rank, self._numbers[rank]))
        self._numbers[rank] += 1
        return self.folder.own_files[-1]

    def _remove_partial_copies(self) -> None:
        directory, save_id = self.folder.directory, self.folder.save_id
        for name in directory.names(save_id):
            if name.startswith(TEMPORARY_PREFIX):
                directory.remove(f"{save_id}/{name}")

    def _copy_all(self, copies: Sequence[FileCopy]) -> None:
        def copy_one(copy: FileCopy) -> None:
            with progress.reading(copy.record.size):
                self._copy(copy)

        latency = max(copies[0].source.latency, self.folder.directory.latency)
        run_each(copies, copy_one, concurrency.for_files(latency, max(copy.record.size for copy in copies)))
        self.files += [replace(record, name=name) for _, name, record, _ in copies if isinstance(record, DataFile)]

    def _copy(self, copy: FileCopy) -> None:
        directory, (_, name, record, earlier) = self.folder.directory, copy
        if isinstance(record, DataFile):
            self.folder.own_files.append(name)
        elif not self.folder.leads:
            return
        if not self._resume:
            directory.remove_file(name)  # a copy of this save may have been cut off
            if not (earlier and self.link(name, record.size, *earlier)):
                self._copy_to(copy, name)
        elif not self._is_valid(copy):
            with replacing(directory, name) as scratch:
                self._copy_to(copy, scratch)
        if isinstance(record, UserFile):
            sync_folders(directory, name)

    def _copy_to(self, copy: FileCopy, name: str) -> None:
        if isinstance(copy.record, DataFile):
            writer.copy_data_file(copy.source, copy.record, self, name)
        else:
            copy_user_file(copy.source.file(copy.name), copy.record, self.folder.directory, name)
        with self._counting:
            self.copied_bytes += copy.record.size

    def _is_valid(self, copy: FileCopy) -> bool:
        if self.folder.directory.size(copy.name) != copy.record.size:
            return False
        try:
            copy.source.check_copy(copy.name, self.folder.directory)
        except DamageError:
            return False
        return True
