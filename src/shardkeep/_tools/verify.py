"""`verify`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardkeep import _progress as progress
from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
from shardkeep._core.boxes import whole
from shardkeep._core.tree import Tensor, Value
from shardkeep._errors import CheckpointError, DamageError, log, some
from shardkeep._formats.native import discovery
from shardkeep._formats.opening import Opened, Paths, directories_of, open_any
from shardkeep._formats.registry import detect
from shardkeep._io.block_reads import check_data_file
from shardkeep._io.source import Source
from shardkeep._io.stored_file import StoredFile, check_user_file
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import StorageOptions
from shardkeep._tools.inspect import PartInfo, parts_of, ranks_with_own_state

if TYPE_CHECKING:
    from shardkeep._formats.foreign import ForeignSource
    from shardkeep._tools.finite import Scan

_Summaries = dict[Directory, discovery.ManifestSummary]


@dataclass(frozen=True)
class NonFinite:
    """An entry that holds NaN or Inf.

    Attributes:
        key: The entry. That of one rank's own state ends in "@" and the rank.
        nan: How many of its numbers are NaN.
        inf: How many are infinite, with either sign.
    """

    key: str
    nan: int
    inf: int


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. It is true if the checkpoint is whole and sound, and no NaN or Inf was found.

    Attributes:
        problems: One message for each damaged or missing file.
        bytes: The size of the files that were read and found sound.
        parts: The directories that the checkpoint was saved to, with the files of each that are not here.
        copies: The redundancy that is left: the fewest sound copies of any data file among the directories given.
        checked: What was checked, in words. Other formats have weaker checksums, or none.
        non_finite: The entries with NaN or Inf, in the files that are sound. None without `finite=True`.
    """

    problems: list[str]
    bytes: int = 0
    parts: list[PartInfo] = field(default_factory=list)
    copies: int = 0
    checked: str = "every byte, against its hash"
    non_finite: list[NonFinite] | None = None

    @property
    def ok(self) -> bool:
        return not self.problems and not self.non_finite

    def __bool__(self) -> bool:
        return self.ok


def verify(path: Paths, *, finite: bool = False, storage_options: StorageOptions = None) -> VerifyReport:
    """Read every byte of a checkpoint and check it. Damage is reported; no checkpoint, or several, raises.

    Args:
        path: A checkpoint of any format that `read` takes, or a list of the directories of several nodes.
        finite: Also count NaN and Inf, in tensors, arrays and Python numbers.
        storage_options: Settings for an object store, beyond those in the environment.
    """

    def work() -> VerifyReport:
        directories = directories_of(path, storage_options)
        summaries = {each: discovery.look(each).summary for each in directories} if len(directories) > 1 else {}
        try:
            _check_one_checkpoint(summaries)
            opened = open_any(path, storage_options)
        except DamageError as error:
            return VerifyReport([str(error)], non_finite=[] if finite else None)
        with contextlib.closing(opened.source if isinstance(opened, Opened) else opened) as source:
            verifier = _Verifier(source, finite)
            return verifier.native(opened, summaries) if isinstance(opened, Opened) else verifier.foreign(opened)

    with Collective("verify", DEFAULT_TIMEOUT) as call:
        return call.run(work, f"verifying {path}")


class _Verifier:
    def __init__(self, source: Source, finite: bool) -> None:
        self._source = source
        self._problems: list[str] = []
        self._valid = 0
        self._scan: Scan | None = None
        if finite:
            from shardkeep._tools import finite as numbers

            self._scan = numbers.Scan(source)

    def native(self, opened: Opened, summaries: _Summaries) -> VerifyReport:
        manifest, parts = opened.manifest, parts_of(opened)
        self._problems += _absent_or_cut(opened, parts)
        self._problems += [summary.damage for summary in summaries.values() if summary.damage]
        progress.expect(sum(size * len(opened.copies[name]) for name, size in manifest.sizes().items()))

        def only(directory: Directory, name: str, size: int) -> StoredFile:
            return StoredFile(name, size, lambda: [directory])

        counts = []
        for record in manifest.data_files:
            good: list[Directory] = []
            for directory in opened.copies[record.name]:
                with progress.reading(record.size), self._noting():
                    file = only(directory, record.name, record.size)
                    if self._scan and not good:
                        self._scan.check_data_file(file, record)
                    else:
                        check_data_file(file, record, manifest.block_size)
                    self._valid += record.size
                    good.append(directory)
            counts.append(_distinct(good))
        for name, user_file in manifest.user_files.items():
            stored = manifest.user_file_name(name)
            for directory in opened.copies[stored]:
                with progress.reading(user_file.size), self._noting():
                    check_user_file(only(directory, stored, user_file.size), user_file)
                    self._valid += user_file.size
        self._check_tree()
        if not counts:  # all that was saved is in the manifest
            found = [(each, discovery.look(each).summary.save_id) for each in opened.directories]
            counts.append(_distinct([each for each, save_id in found if save_id == manifest.save_id]))
        return VerifyReport(self._problems, self._valid, parts, min(counts), non_finite=self._non_finite())

    def foreign(self, source: ForeignSource) -> VerifyReport:
        copies = {name: source.holders(name) or source.directories[:1] for name in source.data_files}
        sizes = {name: [directory.size(name) or 0 for directory in copies[name]] for name in copies}
        tensors = self._scan.tensors() if self._scan else []
        progress.expect(sum(map(sum, sizes.values())) + sum(node.nbytes for _, node in tensors))
        counts = []
        for name, directories in copies.items():
            good = []
            for directory, size in zip(directories, sizes[name], strict=True):
                with progress.reading(size), self._noting(), source.only_in(directory, name):
                    source.check(name)
                    self._valid += size
                    good.append(directory)
            counts.append(_distinct(good))
        self._check_tree()
        non_finite = None
        if self._scan:
            is_valid = all(counts)  # these formats do not say which entries of a damaged file can be trusted
            with progress.reading(sum(node.nbytes for _, node in tensors)), self._noting():
                for key, node in tensors if is_valid else ():
                    self._scan.read_tensor(key, node)
            non_finite = self._non_finite() if is_valid else []
        return VerifyReport(self._problems, self._valid, [], min(counts, default=1), source.checks, non_finite)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            self._problems.append(str(error))

    def _note_if_first(self, error: DamageError) -> None:
        """Each entry of a file that is known to be damaged would only say so again."""
        if not self._problems:
            self._problems.append(str(error))

    def _non_finite(self) -> list[NonFinite] | None:
        return [NonFinite(*each) for each in self._scan.findings(self._note_if_first)] if self._scan else None

    def _check_tree(self) -> None:
        """Every entry that the manifest lists must be in the files."""
        if self._problems:
            return
        source = self._source
        with self._noting():
            for key, node in source.tree.items():
                if isinstance(node, Tensor) and node.nbytes:
                    source.chunks(key, node, whole(node.shape))
                elif isinstance(node, Value) and (node.index is None or source.format != "shardkeep"):
                    source.value(key, node)
            for rank in sorted(ranks_with_own_state(source.tree)):
                source.rank_tree(rank)


def _absent_or_cut(opened: Opened, parts: list[PartInfo]) -> Iterator[str]:
    origins = {name: f" It was saved on host {part.host}, to {part.path}." for part in parts for name in part.absent}
    for name in opened.lost:
        if name not in opened.faults:
            yield f"{opened.directories[0].path(name)} is missing.{origins.get(name, '')}"
    yield from opened.faults.values()


def _check_one_checkpoint(summaries: _Summaries) -> None:
    """The verdict would seem to cover every path, as in `verify run/*`, though only one checkpoint is read."""
    latest, _ = discovery.choose(list(summaries.values()))
    if latest is None:
        return
    related = {"", latest.save_id, *(old for summary in summaries.values() for old in summary.supersedes)}
    others = [
        directory.location
        for directory, summary in summaries.items()
        if summary.save_id not in related or (not summary.generation and detect(directory))
    ]
    if others:
        chosen = next(directory for directory, summary in summaries.items() if summary == latest)
        raise CheckpointError(
            f"The checkpoint at {chosen.location} is not the one at {some(others, 4)}. Several paths must be the "
            "nodes' directories of one checkpoint. Verify each checkpoint on its own."
        )
    if absent := [directory.location for directory in summaries if directory.kind() == "absent"]:
        log.warning("There is nothing at %s.", some(absent, 4))


def _distinct(directories: list[Directory]) -> int:
    """Two paths to one directory are one copy."""
    return len({directory.identity() or directory.location for directory in directories})
