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
from typing import ClassVar

import msgspec
import torch
import torch.distributed as dist
import xxhash

from shardkeep._cluster.call import Call, Reply
from shardkeep._engine.save import Save
from shardkeep._errors import CheckpointError, log, name_ranks
from shardkeep._foreign.detect import TRACKER
from shardkeep._formats import manifest as manifests
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._storage.places import directory_at
from shardkeep.megatron._meeting import meet

#: From Megatron 0.21 on, this file counts before `TRACKER`.
TRAIN_STATE = "latest_train_state.pt"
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

    def __init__(self) -> None:
        self._loop = Tracking.within
        self._directory: Directory | None = None  # None if there is nothing to do on any rank
        self._writes = False

    def find_nodes(self, saving: Save) -> None:
        """A round of the save's call, after its commit."""
        site = saving.site
        reply = saving.call.exchange([b"%d" % site.leader], _leaders)
        first, is_shared = msgspec.msgpack.decode(reply)
        if Tracking.installed and not is_shared:
            self._directory, self._writes = site.directory, site.leads and site.leader != first

    def after_blocking_save(self) -> None:
        if self._loop:
            self._loop.due.append(self)
        else:
            self.follow()

    def follow(self) -> None:
        """Every rank calls this. No node deletes an iteration before all have left it behind."""
        if self._directory is None:
            return
        loop, root = self._loop, self._directory.parent()
        name = os.path.basename(self._directory.location.rstrip("/"))
        step = _ITERATION.fullmatch(name)
        previous, previous_name = -1, ""
        with meet("Megatron's tracker files") as call:
            files = _spread(call, _files(root, name, loop.trackers) if loop and step and call.rank == 0 else None)
            if self._writes and step:
                previous, previous_name = _tracked(root, [TRACKER])
                call.run(lambda: _write(root, files | {TRACKER: _text(step)}), f"writing {root.path(TRACKER)}")
            call.exchange()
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


def agree(path: str, trackers: Sequence[str], group: dist.ProcessGroup | None) -> None:
    """Before a load, give every node the files of the one that is furthest on. Every rank calls this."""
    root = directory_at(path)
    with meet("Megatron's tracker files", group) as call:

        def look() -> tuple[int, str, Files, list[int]]:
            step, name = _tracked(root, trackers)
            return step, name, _files(root, name, trackers), manifests.generations(root.names(name)) if name else []

        step, name, own, generations = call.run(look, f"reading {root.path(TRACKER)}")
        count = sum(data is not None for data in own.values()) + bool(generations)
        seen = msgspec.msgpack.encode((step, count, xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(own))))
        if not (source := call.exchange([seen], lambda blobs: _furthest(blobs, root))):
            return
        if call.rank == int(source) and generations:
            newest = f"{name}/{manifests.file_name(generations[-1])}"
            own = {newest: root.read(newest, manifests.MAX_BYTES)} | own
        files = _spread(call, own if call.rank == int(source) else None)
        call.run(lambda: _write(root, files), f"writing {root.path(TRACKER)}")
        call.exchange()


def _leaders(blobs: list[Sequence[bytes]]) -> Reply:
    leaders = [int(each[0]) for each in blobs]
    return Reply(msgspec.msgpack.encode((leaders[0], len(set(leaders)) == 1)))


def _furthest(blobs: list[Sequence[bytes]], root: Directory) -> Reply:
    """Empty if all ranks see the same."""
    seen = [msgspec.msgpack.decode(each[0]) for each in blobs]
    best = max(seen, key=lambda each: each[:2])
    if not (behind := [rank for rank, each in enumerate(seen) if each != best]):
        return Reply()
    source = seen.index(best)
    log.warning(
        "The tracker files in %s differ. Those of %s become rank %d's.", root.location, name_ranks(behind), source
    )
    return Reply(b"%d" % source)


def _spread(call: Call, files: Files | None) -> Files:
    """From the one rank that gives any."""
    blob = b"" if files is None else msgspec.msgpack.encode(files)
    reply = call.exchange([blob], lambda blobs: Reply(max(each[0] for each in blobs)))
    return msgspec.msgpack.decode(reply, type=Files) if reply else {}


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
    """Several ranks may do this in one directory. A node that has a manifest of an iteration keeps it."""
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
