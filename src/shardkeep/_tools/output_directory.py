"""The directory that a conversion writes, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator

import xxhash

from shardkeep._errors import CheckpointError, ExistsError
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._storage.posix import PosixDirectory, reporting


def check_free(target: Directory) -> None:
    location, is_local = target.location, isinstance(target, PosixDirectory)
    if target.names() or (is_local and os.path.lexists(location) and not os.path.isdir(location)):
        raise _taken(location)
    if is_local and os.path.ismount(os.path.realpath(location)):
        raise CheckpointError(f"{location} is a mount point, which cannot be replaced. Name a directory inside it.")


def _taken(location: str) -> ExistsError:
    return ExistsError(f"{location} exists, and is not an empty directory. Remove it, or choose another name.")


@contextlib.contextmanager
def staged(target: PosixDirectory) -> Iterator[Directory]:
    """Yield a hidden sibling of `target`, and rename it to `target` at the end. Removes those of killed runs."""
    final = os.path.realpath(target.location)
    parent = PosixDirectory(os.path.dirname(final))
    prefix = f"{TEMPORARY_PREFIX}convert-{xxhash.xxh3_64_hexdigest(os.fsencode(os.path.basename(final)))}-"
    for name in parent.names():
        if name.startswith(prefix):
            with _locked(parent.path(name)) as abandoned:
                if abandoned:
                    shutil.rmtree(parent.path(name), ignore_errors=True)
    scratch = parent.child(prefix + secrets.token_hex(4))
    scratch.make()
    try:
        with _locked(scratch.location):
            yield scratch
            scratch.sync()
            with reporting("create", target.location):
                try:
                    os.rename(scratch.location, final)
                except OSError as error:
                    if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                        raise _taken(target.location) from None
                    raise
    finally:
        shutil.rmtree(scratch.location, ignore_errors=True)
    target.sync_parents()


@contextlib.contextmanager
def _locked(path: str) -> Iterator[bool]:
    """Try to lock a directory, and yield whether that worked. A lock dies with its process; some mounts have none."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = True
        except OSError:
            taken = False
        yield taken
