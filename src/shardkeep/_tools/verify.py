"""`verify`: read every byte of a checkpoint, and report any damage."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardkeep import _progress as progress
from shardkeep._comm.collective import run_alone
from shardkeep._core.tree import Tensor, Value, ranks_with_own_state
from shardkeep._errors import CheckpointError, DamageError, log, some
from shardkeep._formats.native import discovery
from shardkeep._formats.registry import Paths, detect, directories_of, open_source
from shardkeep._io.source import PartInfo, Source
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import StorageOptions

if TYPE_CHECKING:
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
    """What `verify` found. It is true if the checkpoint is whole and valid, and no NaN or Inf was found.

    Attributes:
        problems: One message for each damaged or missing file.
        bytes: The size of the files that were read and found valid.
        parts: The directories that the checkpoint was saved to, with the files of each that are not here.
        copies: The redundancy that is left: the fewest valid copies of any data file among the directories given.
        checked: What was checked, in words. Other formats have weaker checksums, or none.
        non_finite: The entries with NaN or Inf, in the files that are valid. None without `finite=True`.
    """

    problems: list[str]
    bytes: int = 0
    parts: list[PartInfo] = field(default_factory=list)
    copies: int = 0
    checked: str = "every byte, against its hash"
    non_finite: list[NonFinite] | None = None

    @property
    def ok(self) -> bool:
        """Whether nothing was found. The report itself has this truth value."""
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
            source = open_source(path, storage_options, whole=False)
        except DamageError as error:
            return VerifyReport([str(error)], non_finite=[] if finite else None)
        with contextlib.closing(source):
            return _Verifier(source, finite).run([summary.damage for summary in summaries.values() if summary.damage])

    return run_alone("verify", work, f"verifying {path}")


class _Verifier:
    def __init__(self, source: Source, finite: bool) -> None:
        self._source = source
        self._problems: list[str] = []
        self._valid_bytes = 0
        self._scan: Scan | None = None
        if finite:
            from shardkeep._tools import finite as numbers  # it imports NumPy

            self._scan = numbers.Scan(source)

    def run(self, damaged_manifests: list[str]) -> VerifyReport:
        source, scan = self._source, self._scan
        self._problems += [*source.absent(), *damaged_manifests]
        names = [*source.data_files, *map(source.user_files.__getitem__, source.records)]
        copies = {name: source.copies(name) for name in names}
        # A format with hashes is scanned as it is checked. Another's tensors may be strided, and are read again.
        tensors = scan.tensors() if scan and not source.has_hashes else []
        tensor_bytes = sum(node.nbytes for _, node in tensors)
        progress.expect(sum(sum(sizes.values()) for sizes in copies.values()) + tensor_bytes)
        valid = {name: self._check_copies(name, sizes) for name, sizes in copies.items()}
        counts = [_distinct(valid[name]) for name in source.data_files] or [_distinct(source.listing_copies())]
        self._check_tree()
        non_finite = None
        if scan:
            is_trusted = source.has_hashes or all(counts)  # only hashes say which entries of a damaged file are right
            with progress.reading(tensor_bytes), self._noting():
                for key, node in tensors if is_trusted else ():
                    scan.read_tensor(key, node)
            non_finite = [NonFinite(*each) for each in scan.findings(self._note_if_first)] if is_trusted else []
        parts = source.inventory().parts
        return VerifyReport(self._problems, self._valid_bytes, parts, min(counts), source.checks, non_finite)

    def _check_copies(self, name: str, sizes: dict[Directory, int]) -> list[Directory]:
        valid: list[Directory] = []
        for directory, size in sizes.items():
            with progress.reading(size), self._noting():
                (self._scan if self._scan and not valid else self._source).check_copy(name, directory)
                self._valid_bytes += size
                valid.append(directory)
        return valid

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            self._problems.append(str(error))

    def _note_if_first(self, error: DamageError) -> None:
        """Record an error only if it is the first: each entry of a damaged file would repeat the file's error."""
        if not self._problems:
            self._problems.append(str(error))

    def _check_tree(self) -> None:
        """Check that every entry of the listing is in the files."""
        if self._problems:
            return
        source = self._source
        with self._noting():
            for key, node in source.tree.items():
                if isinstance(node, Tensor) and node.nbytes:
                    source.check_tensor(key, node)
                elif isinstance(node, Value):
                    source.value(key, node)
            for rank in sorted(ranks_with_own_state(source.tree)):
                source.rank_tree(rank)


def _check_one_checkpoint(summaries: _Summaries) -> None:
    """Raise if the paths hold different checkpoints, as in `verify run/*`: one is read, but all would seem checked."""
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
    """Count the directories. Two paths to one directory count once."""
    return len({directory.identity() or directory.location for directory in directories})
