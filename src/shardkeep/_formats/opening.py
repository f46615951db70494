"""Open a checkpoint in one process, from one directory or from those of several nodes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError, DamageError
from shardkeep._formats import registry
from shardkeep._formats.native import discovery
from shardkeep._formats.native.discovery import lost_files
from shardkeep._formats.native.manifest import Manifest
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.source import Source
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import StorageOptions, directory_at

if TYPE_CHECKING:
    from shardkeep._formats.foreign import ForeignSource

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


def open_checkpoint(path: Paths, storage_options: StorageOptions = None) -> Opened:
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
                progress.tick()
                try:
                    directory.check(name, size)
                    copies[name].append(directory)
                except DamageError as error:
                    if directory.size(name) is not None:
                        faults[name] = str(error)
    source = NativeSource(manifest, directories[0].location, copies.__getitem__)
    return Opened(source, directories, copies, faults)


def open_any(path: Paths, storage_options: StorageOptions = None) -> Opened | ForeignSource:
    """A checkpoint of any format, which may lack some of its data files."""
    directories = directories_of(path, storage_options)
    seen = [each for directory in directories if (each := registry.detect(directory))]
    if not seen and (error := registry.explain(directories[0])):
        raise error
    if differing := [each for each in seen if each.format != seen[0].format]:
        raise _not_one(seen[0].location, differing[0].location)
    if not seen or seen[0].format == registry.NATIVE:
        return open_checkpoint(directories, storage_options)  # type: ignore[arg-type]
    others = [directory for directory in directories if directory.location != seen[0].location]
    source = registry.open_foreign(seen[0], others)
    for other in seen[1:]:
        if registry.open_foreign(other, directories).digest.digest() != source.digest.digest():
            raise _not_one(source.location, other.location)
    return source


def _not_one(first: str, second: str) -> CheckpointError:
    return CheckpointError(f"{first} and {second} hold different checkpoints. Give one.")


def open_source(path: Paths, storage_options: StorageOptions = None) -> Source:
    """A whole checkpoint of any format."""
    opened = open_any(path, storage_options)
    if isinstance(opened, Opened):
        return opened.whole()
    for name in opened.data_files:
        opened.file(name)
    return opened
