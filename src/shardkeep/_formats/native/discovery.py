"""Find the manifest in a directory, choose among those of several, and say what is not there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError, DamageError, NotFoundError, log, name_ranks, some
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.manifest import Manifest
from shardkeep._io.source import PartInfo
from shardkeep._storage.directory import Directory


class ManifestSummary(msgspec.Struct, array_like=True, frozen=True):
    """The newest manifest in one directory. Generation 0 means none; `damage` says why it cannot be read."""

    generation: int = 0
    save_id: str = ""
    committed_at: float = 0.0
    supersedes: tuple[str, ...] = ()
    damage: str = ""


@dataclass
class Found:
    summary: ManifestSummary
    manifest: Manifest | None = None
    data: bytes = b""


def look(directory: Directory) -> Found:
    """Read the newest manifest. An older one is never used in its place."""
    vanished = None
    while generations := manifests.generations(directory.names()):
        name = manifests.file_name(generations[-1])
        try:
            data = directory.read(name, manifests.MAX_BYTES)
            if data is None and name != vanished:  # an overwrite has just replaced it
                vanished = name
                continue
            if data is None:
                raise DamageError(f"{directory.path(name)} is not a regular file.")
            manifest = manifests.decode(data, directory.path(name))
        except DamageError as error:
            return Found(ManifestSummary(generations[-1], damage=str(error)))
        summary = ManifestSummary(generations[-1], manifest.save_id, manifest.committed_at, tuple(manifest.supersedes))
        return Found(summary, manifest, data)
    return Found(ManifestSummary())


def choose(summaries: Sequence[ManifestSummary]) -> tuple[ManifestSummary | None, list[str]]:
    """Return the save to load, if there is any, and warnings about the others."""
    saves = {summary.save_id: summary for summary in summaries if summary.save_id}
    superseded = {save_id for summary in saves.values() for save_id in summary.supersedes}
    rivals = [summary for summary in saves.values() if summary.save_id not in superseded] or list(saves.values())
    chosen = max(rivals, key=lambda summary: (summary.committed_at, summary.save_id), default=None)
    warnings = []
    for damaged in dict.fromkeys(summary for summary in summaries if summary.damage):
        if chosen is None or damaged.generation > chosen.generation:
            raise DamageError(damaged.damage)
        warnings.append(f"{damaged.damage} Using another directory's copy.")
    if chosen and len(rivals) > 1:
        others = some(summary.save_id for summary in rivals if summary is not chosen)
        warnings.append(f"The directories hold unrelated saves. Using the latest, {chosen.save_id}, and not {others}.")
    return chosen, warnings


def find(directories: Sequence[Directory]) -> Found:
    """Return the manifest of the checkpoint that the directories hold together."""
    found = [look(directory) for directory in directories]
    chosen, warnings = choose([each.summary for each in found])
    if chosen is None:
        raise not_found(directories[0])
    for warning in warnings:
        log.warning("%s", warning)
    return next(each for each in found if each.summary == chosen)


def not_found(directory: Directory) -> NotFoundError:
    """An error that says what is at the path instead, and points at a checkpoint nearby."""
    path = directory.location
    parent, kind = directory.parent(), directory.kind()
    if kind == "absent" and (target := directory.link_target()):
        return NotFoundError(f"No checkpoint at {path}: it is a link to {target}, which does not exist.")
    if kind == "absent":
        nearby = _checkpoints_in(parent)
        hint = f" Checkpoints beside it: {some(nearby, 4)}." if nearby else ""
        return NotFoundError(f"No checkpoint at {path}: it does not exist.{hint}")
    names = directory.names()
    if kind == "file":
        what = "it is a file, and a checkpoint is a directory"
    else:
        what = f"it has no shardkeep-*.json manifest, only {some(names, 6)}" if names else "the directory is empty"
    below = _checkpoints_in(directory)
    if below:
        hint = f" Did you mean {below[-1]}?" + (f" There are {len(below)} checkpoints there." if below[1:] else "")
    elif _is_checkpoint(parent):
        hint = f" Did you mean {parent.location}?"
    elif any(manifests.SAVE_ID.match(name) for name in names):
        hint = " A save began there and has not committed, or its manifest was lost."
    else:
        hint = ""
    return NotFoundError(f"No checkpoint at {path}: {what}.{hint}")


def _is_checkpoint(directory: Directory) -> bool:
    try:
        return bool(manifests.generations(directory.names()))
    except CheckpointError:
        return False


def _checkpoints_in(directory: Directory) -> list[str]:
    try:
        names = directory.names()[-8 if directory.is_object_store else -200 :]
    except CheckpointError:
        return []
    names.sort(key=lambda name: (len(name), name))
    return [directory.path(name) for name in names if _is_checkpoint(directory.child(name))]


class Presence:
    """Which of some directories have each file of a save, at its right size."""

    def __init__(self, manifest: Manifest, directories: Sequence[Directory]) -> None:
        self._manifest, self._first = manifest, directories[0]
        self.copies: dict[str, list[Directory]] = {}
        #: What is wrong with copies that are there.
        self.faults: dict[str, str] = {}
        listed = [(directory, set(directory.names(manifest.save_id))) for directory in directories]
        for name, size in manifest.sizes().items():
            self.copies[name] = []
            for directory, names in listed:
                if not name.startswith(f"{manifest.save_id}/") or name.split("/")[1] in names:
                    progress.tick()
                    try:
                        directory.check(name, size)
                        self.copies[name].append(directory)
                    except DamageError as error:
                        if directory.size(name) is not None:
                            self.faults[name] = str(error)
        self.lost = [name for name, copies in self.copies.items() if not copies]

    def parts(self) -> list[PartInfo]:
        written: dict[int, list[tuple[str, int]]] = {}
        for file in self._manifest.data_files:
            written.setdefault(file.rank, []).append((file.name, file.size))
        parts = []
        for saved in self._manifest.places:
            ranks = [rank for start, stop in saved.ranks for rank in range(start, stop)]
            files = dict(file for rank in ranks for file in written.pop(rank, ()))
            absent = [name for name in files if not self.copies[name]]
            parts.append(PartInfo(saved.host, saved.path, ranks, sum(files.values()), absent))
        return parts

    def problems(self) -> list[str]:
        where = {name: f" It was saved on host {p.host}, to {p.path}." for p in self.parts() for name in p.absent}
        missing = [name for name in self.lost if name not in self.faults]
        return [
            *(f"{self._first.path(name)} is missing.{where.get(name, '')}" for name in missing),
            *self.faults.values(),
        ]


def lost_files(manifest: Manifest, location: str, names: Sequence[str], faults: dict[str, str]) -> DamageError:
    """The error for files of which there is no valid copy. `faults` says what is wrong with those that exist."""
    sentences = [faults[name] for name in names if name in faults][:4]
    if missing := [name for name in names if name not in faults]:
        sentences.append(f"{some(missing)} {'is' if len(missing) == 1 else 'are'} missing.{origins(manifest, missing)}")
        if len(manifest.places) > 1:
            sentences.append("Every directory that took part in the save must be within reach.")
    return DamageError(f"The checkpoint at {location} is not whole. {' '.join(sentences)}")


def origins(manifest: Manifest, names: Sequence[str]) -> str:
    """Return a sentence that says which ranks wrote the files `names`, and to which directories."""
    wanted = set(names)
    writers = {file.rank for file in manifest.data_files if file.name in wanted}
    parts = []
    for place in manifest.places:
        ranks = [rank for start, stop in place.ranks for rank in range(start, stop) if rank in writers]
        if ranks:
            hosts = some(dict.fromkeys(map(manifest.host_of, ranks[:64])), 4)
            parts.append(f"{name_ranks(ranks)} on host {hosts}, to {place.path}")
    return f" Written by {some(parts, 4, '; ')}." if parts else ""
