"""Find what crashed saves left in a checkpoint's directories, and remove what is certain to be of no use."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shardkeep._errors import DamageError
from shardkeep._formats.native import discovery
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.discovery import ManifestSummary
from shardkeep._save import liveness
from shardkeep._save.folder import MARKER, PREPARED, remove_save
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory

_DATA_FILE = re.compile(r"rank-\d+-\d+\.safetensors\Z")
_OURS = re.compile(rf"{_DATA_FILE.pattern}|(files|{re.escape(MARKER)}|{re.escape(PREPARED)})\Z|{TEMPORARY_PREFIX}")
_JUST_MADE = 60.0  # seconds in which a folder may still be about to get its marker


@dataclass(frozen=True)
class Leftover:
    """A folder or manifest that is no part of the checkpoint. `reason` says why it can go, or why it must stay."""

    directory: Directory
    name: str
    bytes: int
    removable: bool
    reason: str


def find_leftovers(directories: Sequence[Directory], stale_after: float) -> list[Leftover]:
    """Return the leftovers in `directories`, which are those of one checkpoint on some of its nodes.

    A save whose writer cannot be looked up, because it ran on another machine, counts as dead once nothing in its
    folder has changed for `stale_after` seconds.
    """
    folders = [
        (directory, name, _writer_state(directory, name, stale_after))
        for directory in directories
        for name in save_folders(directory, directory.names())
    ]
    # Only now: a writer that was found gone may have committed just before it went.
    newest = {directory.location: discovery.look(directory).summary for directory in directories}
    committed = {summary.save_id for summary in newest.values()}
    superseded = {save_id for summary in newest.values() for save_id in summary.supersedes}
    found = []
    for directory in directories:
        here = newest[directory.location]
        for generation in manifests.generations(directory.names()) if here.save_id else ():
            if generation < here.generation:
                name = manifests.file_name(generation)
                found.append(Leftover(directory, name, directory.size(name) or 0, True, "a newer save replaced it"))
    for directory, name, state in folders:
        here = newest[directory.location]
        if name != here.save_id and (name in here.supersedes or name not in committed - superseded):
            # A directory whose writer may run can still commit, and one with a damaged manifest may have.
            ended = {
                _marker(other_directory, name)
                for other_directory, other, writer in folders
                if other == name and writer == "dead" and not newest[other_directory.location].damage
            }
            removable, reason = _judge(directory, name, state, here, len(ended - {None}))
            found.append(Leftover(directory, name, directory.usage(name)[0], removable, reason))
    return found


def save_folders(directory: Directory, names: Sequence[str]) -> list[str]:
    """Return those of a directory's `names` that a save has made. Other programs may have added files to them."""

    def is_ours(entries: list[str]) -> bool:
        return all(map(_OURS.match, entries)) or MARKER in entries or bool(data_files_in(entries))

    folders = (name for name in names if manifests.SAVE_ID.match(name) and directory.is_folder(name))
    return [name for name in folders if is_ours(directory.names(name))]


def data_files_in(entries: Sequence[str]) -> list[str]:
    return list(filter(_DATA_FILE.match, entries))


def _remove_own_files(directory: Directory, name: str) -> None:
    """Remove a leftover, but for the files that other programs have put in it."""
    entries = directory.names(name)
    if all(map(_OURS.match, entries)):
        remove_save(directory, name)
        return
    for entry in sorted(filter(_OURS.match, entries), key=lambda entry: (entry == MARKER, entry != "files")):
        directory.remove(f"{name}/{entry}")


def _marker(directory: Directory, name: str) -> bytes | None:
    """Return a save's marker. It differs between the save's directories, and is equal for a directory and its copy."""
    return directory.read(f"{name}/{MARKER}", 4096)


def _writer_state(directory: Directory, name: str, stale_after: float) -> str:
    marker = _marker(directory, name)
    if marker is None:
        # In an object store, other ranks write without waiting for the marker.
        early = directory.is_object_store and time.time() - directory.usage(name)[1] < stale_after
        return "unknown" if early else "unmarked"
    alive = liveness.is_alive(_signature(marker))
    if alive is None:
        return "dead" if time.time() - directory.usage(name)[1] >= stale_after else "unknown"
    return "alive" if alive else "dead"


def _judge(directory: Directory, name: str, state: str, here: ManifestSummary, ended: int) -> tuple[bool, str]:
    """Return whether a folder can go, and why. `ended` counts the save's directories that can never commit it."""
    if here.damage:
        return False, "the manifest beside it is damaged, and may be its own"
    if name in here.supersedes:
        return True, "a newer save replaced it"
    if state == "alive":
        return False, "a save is in progress"
    if state == "unknown":
        return False, "a save on another machine may be in progress"
    changed = directory.usage(name)[1]
    if state == "unmarked":
        entries = directory.names(name)
        if MARKER in entries:
            return False, "a save is in progress"
        if entries == ["files"]:
            return False, "nothing shows that a save made it"
        if all(entry.startswith(TEMPORARY_PREFIX) for entry in entries):
            is_old = time.time() - changed > _JUST_MADE
            return is_old, "it is empty" if is_old else "a save may be starting"
        if here.committed_at > changed:
            return True, "a later save was committed here"
        return False, "it may be part of a checkpoint whose manifest is on another node"
    prepared = directory.read(f"{name}/{PREPARED}", manifests.MAX_BYTES)
    if prepared is not None:
        try:
            manifest = manifests.decode(prepared, directory.path(f"{name}/{PREPARED}"))
            settled = ended >= len(manifest.places) or here.committed_at > manifest.committed_at
        except DamageError:
            settled = False
        if not settled:
            return False, "another node may have committed it; give the directories of all nodes"
    return True, "its save died before it committed"


def remove_leftovers(leftovers: Sequence[Leftover]) -> None:
    """Remove the removable leftovers. Manifests come first, so a crash here leaves nothing that falsely looks whole."""
    for leftover in leftovers:
        if leftover.removable:
            leftover.directory.sync()  # a save that died may have left its manifest visible, but not durable
            _remove_own_files(leftover.directory, leftover.name)


def uncommit(directory: Directory, up_to: float = math.inf) -> bool:
    """Remove the manifests, durably, so that the data can be removed. Return False if there was none."""
    generations = [generation for generation in manifests.generations(directory.names()) if generation <= up_to]
    for generation in generations:
        directory.remove_file(manifests.file_name(generation))
    if generations:
        directory.sync()
    return bool(generations)


def clear_unfinished(directory: Directory, save_id: str, failed: Collection[str]) -> None:
    """Remove every save but `save_id`, which may be "". The caller must own the checkpoint and have asked all nodes.

    A save is spared if a manifest here names it, or if its writer may still run and is not known to have `failed`.
    """
    others = save_folders(directory, [name for name in directory.names() if name != save_id])
    dead = [name for name in others if name in failed or not _is_under_way(directory, name)]
    here = discovery.look(directory).summary if dead else ManifestSummary()
    if here.damage:
        return
    if dead and here.generation:
        directory.sync()  # as in `remove_leftovers`
    for generation in manifests.generations(directory.names()) if dead else ():
        if generation < here.generation:
            directory.remove_file(manifests.file_name(generation))
    for name in dead:
        if name != here.save_id:
            _remove_own_files(directory, name)
    if not save_id:
        directory.remove_if_empty()


def _is_under_way(directory: Directory, name: str) -> bool:
    has_data = not all(entry.startswith(TEMPORARY_PREFIX) for entry in directory.names(name))
    marker = _marker(directory, name)  # only now: it is written before any data, and removed after the commit
    return not ((marker is None and has_data) or liveness.has_ended(directory, name, _signature(marker or b"")))


def _signature(marker: bytes) -> str:
    return marker.partition(b" ")[2].strip().decode(errors="replace")
