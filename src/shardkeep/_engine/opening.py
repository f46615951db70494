"""Open a checkpoint in one process, from one directory or from those of several nodes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import xxhash

from shardkeep._engine.locate import lost_files
from shardkeep._engine.ring import REQUEST
from shardkeep._errors import CheckpointError, DamageError
from shardkeep._formats import discovery
from shardkeep._formats.datafile import StoredFile, read_exactly
from shardkeep._formats.manifest import Manifest, UserFile
from shardkeep._formats.native import NativeSource
from shardkeep._storage.base import Reader
from shardkeep._storage.directory import Directory
from shardkeep._storage.places import StorageOptions, directory_at

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]


@dataclass
class Opened:
    """`copies` gives the directories with a copy of each file that has the right size; `faults` describes others."""

    source: NativeSource
    directories: list[Directory]
    copies: dict[str, list[Directory]]
    faults: dict[str, str]

    @property
    def manifest(self) -> Manifest:
        return self.source.manifest

    @property
    def lost(self) -> list[str]:
        return [name for name, copies in self.copies.items() if not copies]

    def whole(self) -> NativeSource:
        if self.lost:
            raise lost_files(self.manifest, self.source.location, self.lost, self.faults)
        return self.source


def directories_of(path: Paths, storage_options: StorageOptions = None) -> list[Directory]:
    if not isinstance(path, list | tuple):
        return [directory_at(path, storage_options)]  # type: ignore[arg-type]
    if not path:
        raise CheckpointError("The list of directories is empty.")
    directories = [directory_at(each, storage_options) for each in path]
    return list({directory.location: directory for directory in directories}.values())


def open_checkpoint(path: Paths, progress: Callable[[], None], storage_options: StorageOptions = None) -> Opened:
    directories = directories_of(path, storage_options)
    manifest = discovery.find(directories).manifest
    assert manifest is not None
    copies: dict[str, list[Directory]] = {}
    faults = {}
    listed = [(directory, set(directory.names(manifest.save_id))) for directory in directories]
    for name, size in manifest.sizes().items():
        copies[name] = []
        for directory, names in listed:
            if not name.startswith(f"{manifest.save_id}/") or name.split("/")[1] in names:
                progress()
                try:
                    directory.check(name, size)
                    copies[name].append(directory)
                except DamageError as error:
                    if directory.size(name) is not None:
                        faults[name] = str(error)
    source = NativeSource(manifest, directories[0].location, copies.__getitem__)
    source.on_progress = progress
    return Opened(source, directories, copies, faults)


def check_user_file(file: StoredFile, record: UserFile, progress: Callable[[], None]) -> str:
    """The path of the first sound copy."""

    def check(reader: Reader, where: str) -> str:
        digest = xxhash.xxh3_64()
        for offset in range(0, record.size, REQUEST):
            progress()
            digest.update(read_exactly(reader, offset, min(REQUEST, record.size - offset), where))
        if digest.hexdigest() != record.hash:
            raise DamageError(f"{where} is damaged: it does not match its hash.")
        return where

    try:
        return file.attempt(check)
    finally:
        file.release()
