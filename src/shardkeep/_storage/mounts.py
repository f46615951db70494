"""Which filesystem a directory is on, and whether a checkpoint can be written to it."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from shardkeep._errors import CheckpointError
from shardkeep._storage import descriptors
from shardkeep._storage.base import ALIGN
from shardkeep._storage.directory import TEMPORARY_PREFIX

USE_URL = "If this is a mounted bucket, use the bucket's URL instead: s3://, gs:// or az://."
#: The errors by which a filesystem says that it has no such operation.
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM)

_FUSE_UNSUPPORTED = (*UNSUPPORTED, errno.EINVAL, errno.ESPIPE, errno.EBADF, errno.EIO)
_NETWORK_FILESYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "9p")
_NETWORK_LATENCY = 0.01  # seconds; assumed, since the client's caches answer whatever could measure it cheaply


class UnfitMount(CheckpointError):
    """A refusal that waiting will not end."""


class Mount(NamedTuple):
    """A mount's type, such as "ext4" or "fuse.s3fs", and its line in the kernel's table. Both are empty if unknown."""

    type: str = ""
    line: str = ""

    @property
    def is_fuse(self) -> bool:
        return self.type.partition(".")[0] == "fuse"

    @property
    def is_remote(self) -> bool:
        return self.is_fuse or self.type.startswith(_NETWORK_FILESYSTEMS)

    @property
    def is_memory(self) -> bool:
        return self.type in ("tmpfs", "ramfs")

    @property
    def latency(self) -> float:
        return _NETWORK_LATENCY if self.is_remote else 0.0


_passed: set[Mount] = set()


def mount_of(path: str) -> Mount:
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as table:
        device = os.stat(path).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for line in table:
            if line.split(maxsplit=3)[2] == number:
                return Mount(line.partition(" - ")[2].partition(" ")[0], line)
    return Mount()


def check_writable(folder: str, commit: Callable[[str, str], object]) -> None:
    """Refuse a FUSE mount that cannot hold a checkpoint. A process tries each mount once, with a small file.

    `commit` gives a finished file its final name. An `OSError` that does not show a missing operation passes through.
    """
    mount = mount_of(folder)
    if not mount.is_fuse or mount in _passed:
        return
    if mount.type == "fuse.rclone":  # no trial can show that an upload comes late
        raise UnfitMount(
            f"Cannot write to {folder}: it is on an rclone mount. Without its cache, rclone takes only sequential "
            "writes. With it, rclone uploads a file some time after fsync, so the old checkpoint would be deleted "
            f"before the new one is stored. {USE_URL}"
        )
    first, second = (f"{folder}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}" for _ in range(2))
    try:
        with needing("write a file out of order", folder), descriptors.opened(first, descriptors.CREATE) as descriptor:
            for offset in (ALIGN, 0):
                os.pwrite(descriptor, bytes(ALIGN), offset)
                os.fsync(descriptor)  # or the page cache could put the writes in order
        with needing("link or rename a file", folder):
            commit(first, second)
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):
                os.unlink(path)
    _passed.add(mount)


@contextlib.contextmanager
def needing(operation: str, folder: str, codes: Collection[int] = _FUSE_UNSUPPORTED) -> Iterator[None]:
    """Turn an error with one of `codes` into a refusal of the filesystem."""
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise
        cause = f"{error.strerror} ({errno.errorcode[error.errno or 0]})"
        kind = CheckpointError if error.errno == errno.EIO else UnfitMount  # an outage gives EIO too
        raise kind(f"Cannot {operation} in {folder}, which a save must do: {cause}. {USE_URL}") from error
