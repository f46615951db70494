"""Keep Megatron's tracker files alike on nodes that do not share a disk.

Its training loop writes them, and deletes old iterations, on rank 0 only. On a restart each rank looks at its own disk,
and ranks that find different files enter different collectives, and hang.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import msgspec
import torch
import torch.distributed as dist
import xxhash

from shardkeep import CheckpointError
from shardkeep._support import (
    TEMPORARY_PREFIX,
    TRACKER,
    Collective,
    Directory,
    ManifestSummary,
    Save,
    directory_at,
    discovery,
    log,
    manifests,
    name_ranks,
)
from shardkeep.megatron._claims import side_collective

#: From Megatron 0.21 on, this file takes precedence over `TRACKER`.
TRAIN_STATE = "latest_train_state.pt"
#: Names the manifest's note with an id that all saves of one run share, across restarts.
RUN_NOTE = "megatron_run"
#: What rank 0 adds to an iteration's directory, and every rank then looks for.
_BESIDE = ("run_config.yaml", "train_state.pt")
_ITERATION = re.compile(r"iter_(\d+)|release")
_LARGEST = 64 << 20

#: Contents by name within the run's directory, in the order in which they are to be written. None is for no file.
Files = dict[str, bytes | None]


@dataclass
class LoopSave:
    """A call of the training loop's `save_checkpoint`."""

    trackers: Sequence[str]
    retain_interval: int | None
    non_persistent: bool
    due: list[Tracking] = field(default_factory=list)

    def expired(self, present: list[int], previous: int, current: int) -> list[int]:
        """The iterations that the loop deletes on rank 0's node."""
        if self.non_persistent:
            return sorted(step for step in present if step < current)[:-1]
        interval = self.retain_interval
        return [previous] if interval and 0 < previous < current and previous % interval else []


class Tracking:
    """Brings the other nodes up to date with one save, once the loop has announced it on rank 0's."""

    installed: ClassVar[bool] = False
    within: ClassVar[LoopSave | None] = None
    run: ClassVar[str] = secrets.token_hex(8)  # rank 0's counts

    def __init__(self) -> None:
        self._loop = Tracking.within
        self._directory: Directory | None = None  # None if there is nothing to do on any rank
        self._writes = False
        self.is_in_loop = self._loop is not None

    def find_nodes(self, saving: Save) -> None:
        """Find the nodes that need tracker files. This is one round of the save's collective, after the commit."""
        folder = saving.folder
        first, is_shared = saving.call.gather(folder.leader, _leaders, (int, tuple[int, bool]))
        if Tracking.installed and not is_shared:
            self._directory, self._writes = folder.directory, folder.leads and folder.leader != first

    def after_blocking_save(self) -> None:
        if self._loop:
            self._loop.due.append(self)
        else:
            self.follow()

    def follow(self) -> None:
        """Write the tracker files on the other nodes, and only then delete old iterations. Every rank calls this."""
        if self._directory is None:
            return
        loop, root = self._loop, self._directory.parent()
        name = os.path.basename(self._directory.location.rstrip("/"))
        step = _ITERATION.fullmatch(name)
        previous, previous_name = -1, ""
        with side_collective("Megatron's tracker files") as call:
            own = _files(root, name, loop.trackers) if loop and step and call.rank == 0 else {}
            files = call.broadcast(own, Files) or {}
            if self._writes and step:
                previous, previous_name = _tracked(root, [TRACKER])
                call.run(lambda: _write(root, files | {TRACKER: _text(step)}), f"writing {root.path(TRACKER)}")
            call.barrier()
        if loop and step and step[1] and previous_name:
            present = {
                int(found[1]): found[0] for found in map(_ITERATION.fullmatch, root.names()) if found and found[1]
            }
            names = [present[each] for each in loop.expired(list(present), previous, int(step[1])) if each in present]
            threading.Thread(target=_delete, args=(root, names), name="shardkeep-prune").start()


@contextlib.contextmanager
def loop_save(save: LoopSave) -> Iterator[None]:
    Tracking.within = save
    try:
        yield
    finally:
        Tracking.within = None
    for tracking in save.due:
        tracking.follow()


class _Latest(NamedTuple):
    """What one node would load: the iteration, and a summary of the files that lead to it."""

    step: int
    count: int  # type: ignore[assignment]
    name: str
    digest: int
    save: ManifestSummary
    run: str


#: The rank that is furthest on, what it would load, the ranks that differ, and whether any of them lacks files.
_Furthest = tuple[int, _Latest, list[int], bool]


def agree(path: str, trackers: Sequence[str], step: int | None, group: dist.ProcessGroup | None) -> tuple[bool, str]:
    """Before a load, give every node the files of the one that is furthest on. Every rank calls this.

    `step` is an iteration to load in place of the tracked one. Returns whether any node lacked files, and the run's id.
    """
    root = directory_at(path)
    with side_collective("Megatron's tracker files", group) as call:
        lacked, run = _catch_up(call, root, trackers, None)
        return (_catch_up(call, root, [], step)[0] or lacked if step else lacked), run


def _catch_up(call: Collective, root: Directory, trackers: Sequence[str], chosen: int | None) -> tuple[bool, str]:
    def look() -> tuple[_Latest, Files]:
        step, name = (chosen, f"iter_{chosen:07d}") if chosen else _tracked(root, trackers)
        found = discovery.look(root.child(name)) if name else discovery.Found(ManifestSummary())
        files = _files(root, name, trackers)
        digest, run = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(files)), ""
        if found.manifest:
            files = {f"{name}/{manifests.file_name(found.summary.generation)}": found.data} | files
            run = str(found.manifest.notes.get(RUN_NOTE, ""))
        return _Latest(step, sum(data is not None for data in files.values()), name, digest, found.summary, run), files

    own, files = call.run(look, f"reading {root.path(TRACKER)}")
    source, best, behind, lacked = call.gather(own, _furthest, (_Latest, _Furthest))
    if behind:
        if own != best:
            call.run(lambda: _check_may_follow(root, trackers, own, best, source), f"looking in {root.location}")
        files = call.broadcast(files, Files, source) or {}  # no node is changed unless all may be
        if call.rank == 0:
            log.warning(
                "In %s, the files of %s differ, and become rank %d's.", root.location, name_ranks(behind), source
            )
        call.run(lambda: _write(root, files), f"writing {root.path(TRACKER)}")
        call.barrier()
    return lacked, best.run


def _check_may_follow(root: Directory, trackers: Sequence[str], own: _Latest, best: _Latest, source: int) -> None:
    """Raise unless this node is new, took part in the furthest save, or holds an earlier save of the same run."""
    save = discovery.look(root.child(best.name)).summary if best.name else ManifestSummary()
    is_behind = 0 <= own.step < best.step
    if save.save_id and best.save.save_id:
        ours, theirs = ({each.save_id, *each.supersedes} for each in (save, best.save))
        is_same_run = not ours.isdisjoint(theirs)
    else:
        is_earlier = own.run == best.run != "" and own.save.committed_at < best.save.committed_at
        is_same_run = is_earlier or not is_behind or bool(root.names(best.name))
    if not is_same_run:
        raise CheckpointError(
            f"{root.location} holds one run on this node, at {own.name or best.name}, and another on rank {source}'s, "
            f"at {best.name}. Nothing was changed. Move that directory away on the nodes that have the wrong run."
        )
    manifest = f"{best.name}/{manifests.file_name(save.generation)}"
    if is_behind and save.save_id and max(map(root.modified, trackers)) > root.modified(manifest):
        raise CheckpointError(
            f"{root.path(TRACKER)} was set back to {own.name} on this node, and names {best.name} on rank {source}'s. "
            "Nothing was changed. Give every node the same tracker files."
        )


def _leaders(leaders: list[int]) -> tuple[int, bool]:
    return leaders[0], len(set(leaders)) == 1


def _furthest(seen: list[_Latest]) -> _Furthest:
    best = max(seen, key=lambda each: each[:2])
    behind = [rank for rank, each in enumerate(seen) if each != best]
    return seen.index(best), best, behind, any(each[:2] < best[:2] for each in seen)


def _text(step: re.Match[str]) -> bytes:
    return b"%d" % int(step[1]) if step[1] else b"release"


def _tracked(root: Directory, trackers: Sequence[str]) -> tuple[int, str]:
    """The iteration that the loop would load here, and its directory. The loop's own writes can be cut short."""
    with contextlib.suppress(ValueError, LookupError, EOFError, RuntimeError, OSError):
        if TRAIN_STATE in trackers and (data := root.read(TRAIN_STATE, _LARGEST)) is not None:
            state = torch.load(io.BytesIO(data), weights_only=True)
            text = b"release" if state.get("release") else b"%d" % state["step"].item()
        else:
            text = (root.read(TRACKER, _LARGEST) or b"").strip()
        return (0, "release") if text == b"release" else (int(text), f"iter_{int(text):07d}")
    return -1, ""


def _files(root: Directory, iteration: str, trackers: Sequence[str]) -> Files:
    names = [f"{iteration}/{name}" for name in _BESIDE if iteration]
    return {name: root.read(name, _LARGEST) for name in [*names, *trackers]}


def _write(root: Directory, files: Files) -> None:
    """Write or remove files, but keep an iteration's existing manifest. Several ranks may do this in one directory."""
    for name, data in files.items():
        folder, _, base = name.rpartition("/")
        if manifests.generations([base]):
            if manifests.generations(root.names(folder)):
                continue
        elif root.read(name, _LARGEST) == data:
            continue
        if data is None:
            root.remove_file(name)
        else:
            root.make(folder)
            scratch = f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
            root.publish(scratch, data)
            root.rename(scratch, name)
        root.sync(folder)


def _delete(root: Directory, names: list[str]) -> None:
    for name in filter(root.is_folder, names):  # as in Megatron, a link stays
        try:
            root.remove(name)
        except CheckpointError as error:
            log.warning("An old iteration could not be deleted. %s", error)
