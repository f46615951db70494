"""The checks of a storage, and the scratch directory that they work in."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator

from shardkeep import _progress as progress
from shardkeep._comm.collective import Collective
from shardkeep._errors import CheckpointError
from shardkeep._io.block_writes import write_bytes
from shardkeep._save.folder import SaveFolder
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._storage.mounts import USE_URL, mount_of
from shardkeep._storage.objects import ObjectDirectory
from shardkeep._storage.posix_files import PosixWriter
from shardkeep._tools.doctor.findings import Finding, pool

_SIZE = (1 << 20) + 1  # enough for direct I/O, and with a partial page


class Scratch:
    """A hidden directory inside the one that is examined. All ranks use one name, whether or not they share it."""

    def __init__(self, call: Collective, parent: Directory) -> None:
        name = call.broadcast(f"{TEMPORARY_PREFIX}doctor-{secrets.token_hex(8)}", str)
        self._parent, self._name = parent, str(name)
        self.directory = parent.child(self._name)
        #: Whether this rank has learned that another one writes to the same directory, and acts for both.
        self.follows = False
        self._missing: list[Directory] = []
        self._made = False

    def make(self) -> None:
        directory = self._parent
        directory.names()  # some stores create a bucket whose name was mistyped
        with contextlib.suppress(CheckpointError):  # the credentials may be for this prefix alone
            while directory.kind() == "absent":
                self._missing.append(directory)
                directory = directory.parent()
                progress.tick()
        self._made = True
        self.directory.make()

    def remove(self) -> None:
        """Remove the directory, and those above it that were made for it."""
        if self._made and (self._missing or not self.follows):
            if self.directory.kind() != "absent":
                self._parent.remove(self._name)
            for directory in [self.directory, *self._missing]:
                directory.remove_if_empty()


def abilities(call: Collective, scratch: Scratch) -> list[Finding]:
    """Find who shares a directory, as a save does, and have one rank try each directory."""
    folder, doing = SaveFolder(scratch.directory, "ranks", call.rank), f"writing to {scratch.directory.location}"
    for _ in range(2):  # with no create-only write, ranks of several hosts may all win at first
        call.run(folder.claim, doing)
        count = call.gather(folder.leader, lambda leaders: len(set(leaders)), (int, int))
    own = call.run(lambda: list(_try(scratch.directory.child(str(call.rank)))), doing) if folder.leads else []
    findings = pool(call, own)
    scratch.follows = not folder.leads
    if call.world_size == 1:
        sharing = Finding("sharing", "note", "Not checked, with one rank.", "Run this under torchrun on all nodes.")
    elif count == 1:
        sharing = Finding("sharing", "ok", "All ranks share the directory.")
    else:
        found = f"The ranks see {count:,} private directories, and a checkpoint needs all of them."
        sharing = Finding("sharing", "note", found, "To survive a lost node, use replicas=2 or a shared root.")
    return [sharing, *findings]


def _try(directory: Directory) -> Iterator[Finding]:
    directory.make()
    with contextlib.closing(directory.create("file", _SIZE)) as writer:
        write_bytes(writer, 0, bytes(_SIZE))
        writer.finish()
    progress.tick()
    links = directory.link("link", _SIZE, directory, "file")
    progress.tick()
    creates_once = directory.publish("once", b"1") and not directory.publish("once", b"2")
    progress.tick()
    if isinstance(directory, ObjectDirectory):
        yield Finding("storage", "ok", "An object store, where a save needs neither direct I/O nor rename.")
        creates_once &= bool(directory._bucket.creates_once)
    else:
        mount = mount_of(directory.location)
        found = f"A filesystem of type {mount.type or 'unknown'}"
        if mount.is_fuse:
            yield Finding("storage", "note", f"{found}, whose daemon decides what is durable.", USE_URL)
        else:
            yield Finding("storage", "ok", f"{found}.")
        is_direct = isinstance(writer, PosixWriter) and writer.is_direct
        yield _ability("direct I/O", is_direct, "saves go through the page cache.", "Leave memory free for it.")
        try:
            directory.rename("file", "renamed")
            yield Finding("rename", "ok", "Supported.")
        except CheckpointError as error:
            yield Finding("rename", "note", str(error), "Saves work, but convert and copy to other storage.")
        creates_once &= links
    yield _ability("links", links, "every step writes its unchanged tensors again.", "Allow space and time for that.")
    rivals = "two jobs that commit to one path in the same instant can both succeed."
    yield _ability("create-only", creates_once, rivals, "Give each job a path of its own.")


def _ability(check: str, present: bool, effect: str, advice: str) -> Finding:
    if present:
        return Finding(check, "ok", "Supported.")
    return Finding(check, "note", f"Not supported, so {effect}", advice)
