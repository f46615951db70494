"""What the ranks of a Lightning job do to a checkpoint's path: agree on it, look in it, replace it and remove it.

Lightning takes a path that exists for a checkpoint, so a new one is written beside its path and then renamed. Ranks
talk over the Store, never on the training group: after an exception, that group may be in the middle of a step.
"""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

import shardkeep as sk
from shardkeep._support import (
    SCHEMES,
    Directory,
    Path,
    StorageOptions,
    Tree,
    check_timeout,
    clear_unfinished,
    detect,
    directory_at,
    log,
    open_collective,
    open_source,
    resolve_group,
    uncommit,
)

#: Where Lightning's distributed checkpoints keep all but the model and the optimizers.
LIGHTNING_EXTRAS = "meta.pt"


class Found(msgspec.Struct):
    """A checkpoint that was found: Lightning's "file" or "distributed", or any other. A file has no `tree`."""

    path: str
    kind: Literal["file", "distributed", "other"]
    tree: Tree = {}


@dataclass(frozen=True)
class Paths:
    """Operations on a path, all collective but `remove`. Rank 0's path counts: a name may hold a rank's own metric."""

    rank: int
    leads_node: bool
    timeout: float
    storage_options: StorageOptions
    save_options: dict[str, Any] = field(default_factory=dict)
    collective: bool = True

    def run_on_all(self, purpose: str, work: Callable[[], bytes] = bytes) -> bytes:
        """Run `work` on all ranks, and return the first non-empty result. An error on one rank is raised on all."""
        with open_collective(purpose, "", self.timeout, resolve_group(None, self.collective)) as call:
            check_timeout(self.timeout)
            result = call.run(work, f"working on the path of a {purpose}")
            return call.gather(result, lambda results: next(filter(None, results), b""), (bytes, bytes))

    def save(self, state: dict[Any, Any], given: Path) -> None:
        def choose() -> bytes:
            path = _text(given)
            directory_at(path, self.storage_options)  # refuses what is no path
            return os.fsencode(path + "\0" + (path if _is_replaced_in_place(path) else _partial(path)))

        path, written = os.fsdecode(self.run_on_all("save", choose if self.rank == 0 else bytes)).split("\0")
        options = {"storage_options": self.storage_options, "timeout": self.timeout, **self.save_options}
        sk.save(state, written, overwrite=True, collective=self.collective, **options)
        if written != path:
            self.run_on_all("rename", lambda: _move(written, path) if self.leads_node else b"")

    def find(self, given: Path) -> Found:
        path = os.fsdecode(self.run_on_all("load", lambda: os.fsencode(_follow(_text(given)))))

        def look(looks: bool) -> bytes:
            found = self._look(path) if looks else None
            return msgspec.msgpack.encode(found) if found else b""

        # With node-local disks, rank 0 may be on a new node.
        seen = self.run_on_all("load", lambda: look(self.rank == 0)) or self.run_on_all(
            "load", lambda: look(self.leads_node)
        )
        if not seen:
            return Found(path, "other")  # the load says what is there instead
        return msgspec.msgpack.decode(seen, type=Found)

    def _look(self, path: str) -> Found | None:
        if os.path.isfile(path) or ("://" in path and path.partition("://")[0].lower() not in SCHEMES):
            return Found(path, "file")
        directory = directory_at(path, self.storage_options, self.timeout)
        detected = detect(directory)
        if detected is None:
            return None
        if detected.is_file and not directory.location.endswith((".safetensors", ".json")):
            return Found(path, "file")
        source = open_source([directory], whole=False)
        has_extras = not source.has_hashes and directory.size(LIGHTNING_EXTRAS)
        return Found(path, "distributed" if has_extras else "other", source.tree)

    def remove(self, given: Path) -> None:
        """Remove this node's part. A failure is only logged: the run's newer checkpoints are valid."""
        path = _text(given)
        try:
            directory = directory_at(path, self.storage_options, self.timeout)
            if directory.link_target():  # the link's target is pruned under its own name
                os.unlink(path)
            elif not _remove_checkpoint(directory) and self.rank == 0 and directory.kind() != "absent":
                log.warning("%s is not a shardkeep checkpoint, so it is not pruned. Remove it yourself.", path)
        except (sk.CheckpointError, OSError) as error:
            log.warning("%s could not be removed. %s", path, error)

    def remove_on_other_nodes(self, removed: list[str]) -> None:
        """Repeat what rank 0 has removed. On a shared filesystem there is nothing left to do."""
        local = [os.fsencode(path) for path in map(_text, removed) if "://" not in path]
        told = self.run_on_all("remove", lambda: b"\0".join(local))

        def follow() -> bytes:
            for path in told.split(b"\0") if self.leads_node and self.rank else ():
                self.remove(os.fsdecode(path))
            return b""

        if told:
            self.run_on_all("remove", follow)


def _text(path: Path) -> str:
    return os.path.expanduser(os.fspath(path).removeprefix("file://").rstrip("/"))


def _partial(path: str) -> str:
    """Return the path to write first. Under SLURM, Lightning takes any name with "ckpt_" in it for a checkpoint."""
    folder, name = os.path.split(path)
    return os.path.join(folder, name.replace("ckpt_", "ckpt-") + ".partial")


def _follow(path: str) -> str:
    """Return a link's target. `save_last="link"` makes the link on rank 0's node only, and the others need the name."""
    return os.path.join(os.path.dirname(path), os.readlink(path)) if os.path.islink(path) else path


def _is_lightnings(path: str) -> bool:
    return all(os.path.isfile(os.path.join(path, name)) for name in (LIGHTNING_EXTRAS, ".metadata"))


def _is_replaced_in_place(path: str) -> bool:
    """Whether a save overwrites `path` directly. A link is replaced, as Lightning does, to spare the link's target."""
    return "://" in path or (os.path.isdir(path) and not os.path.islink(path) and not _is_lightnings(path))


def _move(written: str, path: str) -> bytes:
    """Rename `written` to `path`, on one rank of each node. On a shared filesystem, the first to rename goes on."""
    new, old = (f"{path}.{uuid.uuid4().hex[:8]}.{age}" for age in ("new", "old"))
    is_taken = os.path.lexists(path)
    try:
        os.rename(written, new if is_taken else path)
    except FileNotFoundError:
        return b""
    if is_taken:
        os.rename(path, old)
        os.rename(new, path)
    directory_at(path).parent().sync()
    if os.path.islink(old) or os.path.isfile(old):
        os.unlink(old)
    elif _is_lightnings(old):
        shutil.rmtree(old)
    elif is_taken:  # a directory that rank 0's node did not have
        _remove_checkpoint(directory_at(old))
    return b""


def _remove_checkpoint(directory: Directory) -> bool:
    """Remove a checkpoint's own files; False if there is none. Manifests go first, so a remnant never looks whole."""
    if was_there := uncommit(directory):
        clear_unfinished(directory, "", ())
    return was_there
