"""`strip`: save a checkpoint again, in its place, without some of its entries."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective, run_alone
from shardkeep._core import keys
from shardkeep._core.planner import Plan
from shardkeep._core.tree import ranks_with_own_state
from shardkeep._errors import CheckpointError, ExistsError
from shardkeep._formats.native import writer
from shardkeep._formats.native.manifest import Manifest
from shardkeep._formats.native.reader import NativeSource, require_native
from shardkeep._formats.native.stripping import Stripped
from shardkeep._formats.registry import open_source
from shardkeep._runs import holds
from shardkeep._runs.removal import check_no_delta_needs
from shardkeep._save import user_files
from shardkeep._save.commit import Draft
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import Payload
from shardkeep._save.pipeline import Hooks, Save
from shardkeep._save.sinks import Batch, FileCopy
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at


@dataclass(frozen=True)
class StripReport:
    """What `strip` did.

    Attributes:
        path: The checkpoint's directory.
        dropped: The topmost keys that were removed.
        bytes: The size of their data.
    """

    path: str
    dropped: list[str]
    bytes: int


def strip(path: Path, *, drop: str | Iterable[str], storage_options: StorageOptions = None) -> StripReport:
    """Remove entries from a checkpoint, in place. It stays whole at every instant. Call this in one process.

    A step keeps its place in its run, its metric and its files. What remains is written again, unless it has data
    files of its own, so the storage needs room for that.

    Args:
        path: The directory of a checkpoint in shardkeep's format.
        drop: Glob patterns of keys, such as "optimizer". Each must match.
        storage_options: Settings for an object store, beyond those in the environment.
    """
    patterns = keys.as_globs(drop, "drop")

    def work() -> StripReport:
        directory = directory_at(path, storage_options)
        check_patterns(patterns, [directory])
        return strip_directory(directory, patterns)

    return run_alone("strip", work, f"stripping {path}")


def check_patterns(patterns: list[str], directories: list[Directory]) -> None:
    """Raise unless each pattern matches a key in one of the checkpoints."""
    unmatched = {glob: keys.matcher([glob], "drop") for glob in patterns}
    top: dict[str, None] = {}
    if not patterns:
        raise CheckpointError("drop is empty. Give the keys to remove, such as 'optimizer'.")
    for directory in directories:
        with contextlib.closing(_open(directory)) as source:
            trees = [source.tree, *map(source.rank_tree, sorted(ranks_with_own_state(source.tree))[:1])]
        top |= dict.fromkeys(key for key in source.tree if "/" not in key)
        unmatched = {glob: test for glob, test in unmatched.items() if not any(any(map(test, tree)) for tree in trees)}
        if not unmatched:
            return
    raise keys.no_match(unmatched, top)


def strip_directory(directory: Directory, patterns: list[str], dry_run: bool = False) -> StripReport:
    with contextlib.closing(_open(directory)) as source:
        stripped = Stripped(source, keys.matcher(patterns, "drop"))
        if not stripped.dropped:
            return StripReport(directory.location, [], 0)
        if len(source.manifest.places) > 1:
            raise CheckpointError(
                f"{directory.location} was saved to the disks of several nodes. Bring it into one directory with "
                "`shardkeep copy`, and strip that."
            )
        source.check_whole()
        if source.notes.get("published"):
            check_no_delta_needs([directory])
        _check_not_held(directory)
        payload = _StripPayload(stripped)
        if not dry_run:
            options = SaveOptions(directory, True, user_files.UserFiles(source.local_files), is_step=True)
            options.clean_up_timeout = DEFAULT_TIMEOUT
            with Save(call := Collective("strip", DEFAULT_TIMEOUT), _Unheld()) as saving, call:
                saving.run(payload, options)
    return StripReport(directory.location, stripped.dropped, payload.dropped_bytes)


def _open(directory: Directory) -> NativeSource:
    advice = "only that can be stripped. `shardkeep convert --key` copies a part of any format."
    return require_native(open_source([directory], whole=False), advice)


def _check_not_held(directory: Directory) -> None:
    if holds.is_held(directory):
        raise CheckpointError(f"Another job is reading {directory.location}. Strip it once that has finished.")


class _Unheld(Hooks):
    def before_commit(self, saving: Save, options: SaveOptions) -> None:
        saving.call.run(lambda: _check_not_held(options.directory), f"listing {options.directory.location}")


class _StripPayload(Payload):
    def __init__(self, stripped: Stripped) -> None:
        super().__init__()
        self._stripped, self._files, self._save_id = stripped, list(stripped.files()), secrets.token_hex(8)
        self.dropped_bytes = sum(
            sum(entry[1] for entry in stripped.source.index(record).entries.values()) - sum(it.size for it in items)
            for record, items in self._files
            if items is not None
        )

    def plan(self, call: Collective, options: SaveOptions) -> Draft:
        stripped, original = self._stripped, self._stripped.source.manifest
        files = user_files.agree([call.run(options.files.claims, "reading the saved files")])

        def amend(manifest: Manifest) -> Manifest:
            if manifest.supersedes[:1] != [original.save_id]:
                raise ExistsError(f"{options.directory.location} was replaced or removed while it was being stripped.")
            kept = ("committed_at", "notes", "world_size", "hosts", "places")
            return replace(manifest, **{name: getattr(original, name) for name in kept})

        plan = Plan(stripped.tree, original.layouts, stripped.values)
        return Draft(self._save_id, plan, files, features=stripped.features, amend=amend)

    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        source, copies = self._stripped.source, []
        for number, (record, items) in enumerate(self._files, 2 * len(self._files)):  # past those that are written
            if items is None:
                name = writer.file_name(self._save_id, record.rank, number)
                copies.append(FileCopy(source, name, record, (options.directory, record.name)))
            else:
                yield Batch(items, rank=record.rank)
                source.file(record.name).release()
        yield Batch(copies=copies)
