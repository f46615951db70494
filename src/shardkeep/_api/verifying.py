"""`verify`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardkeep._api.inspecting import PartInfo, parts_of
from shardkeep._cluster.call import DEFAULT_TIMEOUT, Call
from shardkeep._engine.opening import Opened, Paths, check_user_file, open_any
from shardkeep._engine.spans import check_data_file
from shardkeep._errors import DamageError
from shardkeep._formats import discovery
from shardkeep._formats.datafile import StoredFile
from shardkeep._formats.source import Source
from shardkeep._plan.boxes import whole
from shardkeep._plan.tree import RankLocal, Tensor, Value
from shardkeep._storage.directory import Directory
from shardkeep._storage.places import StorageOptions

if TYPE_CHECKING:
    from shardkeep._foreign.base import ForeignSource


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. It is true if the checkpoint is whole and sound.

    Attributes:
        problems: One message for each damaged or missing file.
        bytes: The size of the files that were read and found sound.
        parts: The directories that the checkpoint was saved to, with the files of each that are not here.
        copies: The redundancy that is left: the fewest sound copies of any data file among the directories given.
        checked: What was checked, in words. Other formats have weaker checksums, or none.
    """

    problems: list[str]
    bytes: int = 0
    parts: list[PartInfo] = field(default_factory=list)
    copies: int = 0
    checked: str = "every byte, against its hash"

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(path: Paths, *, storage_options: StorageOptions = None) -> VerifyReport:
    """Read every byte of a checkpoint and check it. Damage is reported; a path with no checkpoint raises."""

    def work() -> VerifyReport:
        try:
            opened = open_any(path, call.progress, storage_options)
        except DamageError as error:
            return VerifyReport([str(error)])
        return _Verifier(opened, call.progress).report() if isinstance(opened, Opened) else _verify_foreign(opened)

    with Call("verify", DEFAULT_TIMEOUT) as call:
        return call.run(work, f"verifying {path}")


def _distinct(directories: list[Directory]) -> int:
    """Two paths to one directory are one copy."""
    return len({directory.identity() or directory.location for directory in directories})


def _verify_foreign(source: ForeignSource) -> VerifyReport:
    problems: list[str] = []
    sound, counts = 0, []
    for name in source.data_files:
        good = []
        for directory in source.holders(name) or source.directories[:1]:
            try:
                with source.only_in(directory, name):
                    source.check(name)
                    sound += source.file(name).size
                good.append(directory)
            except DamageError as error:
                problems.append(str(error))
        counts.append(_distinct(good))
    if not problems:
        try:
            _check_tree(source)
        except DamageError as error:
            problems.append(str(error))
    source.close()
    return VerifyReport(problems, sound, [], min(counts, default=1), source.checks)


class _Verifier:
    def __init__(self, opened: Opened, progress: Callable[[], None]) -> None:
        self._opened, self._progress = opened, progress
        self._problems: list[str] = []

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            self._problems.append(str(error))

    def report(self) -> VerifyReport:
        opened, manifest = self._opened, self._opened.manifest
        parts = parts_of(opened)
        origins = {
            name: f" It was saved on host {part.host}, to {part.path}." for part in parts for name in part.absent
        }
        for name in opened.lost:
            if name not in opened.faults:
                self._problems.append(f"{opened.directories[0].path(name)} is missing.{origins.get(name, '')}")
        self._problems += opened.faults.values()
        if len(opened.directories) > 1:
            self._problems += filter(None, (discovery.look(each).sighting.damage for each in opened.directories))
        sound, counts = 0, []
        for record in manifest.data_files:
            good = []
            for directory, file in zip(opened.copies[record.name], self._copies(record.name, record.size), strict=True):
                with self._noting():
                    check_data_file(file, record, manifest.block_size, self._progress)
                    sound += record.size
                    good.append(directory)
            counts.append(_distinct(good))
        for name, user_file in manifest.user_files.items():
            for file in self._copies(manifest.user_file_name(name), user_file.size):
                with self._noting():
                    check_user_file(file, user_file, self._progress)
                    sound += user_file.size
        if not self._problems:
            with self._noting():
                _check_tree(opened.source)
        if not counts:  # all that was saved is in the manifest
            found = [(each, discovery.look(each).sighting.save_id) for each in opened.directories]
            counts.append(_distinct([each for each, save_id in found if save_id == manifest.save_id]))
        return VerifyReport(self._problems, sound, parts, min(counts))

    def _copies(self, name: str, size: int) -> Iterator[StoredFile]:
        def only(directory: Directory) -> StoredFile:
            return StoredFile(name, size, lambda: [directory])

        return map(only, self._opened.copies[name])


def _check_tree(source: Source) -> None:
    """Every entry that the manifest lists must be in the files."""
    ranks = set()
    for key, node in source.tree.items():
        if isinstance(node, Tensor) and node.nbytes:
            source.chunks(key, node, whole(node.shape))
        elif isinstance(node, Value) and (node.index is None or source.format != "shardkeep"):
            source.value(key, node)
        elif isinstance(node, RankLocal):
            ranks.update(node.holders())
    for rank in sorted(ranks):
        source.rank_tree(rank)
