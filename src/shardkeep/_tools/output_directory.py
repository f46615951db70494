"""The directory that a conversion writes, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator

import xxhash

from shardkeep._errors import CheckpointError, ExistsError, log
from shardkeep._formats.registry import detect
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._storage.posix import PosixDirectory, reporting

UNFINISHED = f"{TEMPORARY_PREFIX}unfinished"
_CURRENT_DIRECTORY, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


def check_free(target: Directory, overwrite: bool) -> None:
    location, is_local = target.location, isinstance(target, PosixDirectory)
    if is_local and os.path.lexists(location) and not os.path.isdir(location):
        raise _taken(location)
    if target.names() and not overwrite:
        raise _taken(location, " To replace a checkpoint, pass overwrite=True or --overwrite.")
    if is_local and os.path.ismount(os.path.realpath(location)):
        raise CheckpointError(f"{location} is a mount point, which cannot be replaced. Name a directory inside it.")


def _taken(location: str, hint: str = "") -> ExistsError:
    return ExistsError(f"{location} exists, and is not an empty directory. Remove it, or choose another name.{hint}")


def staged(target: Directory, replace: bool) -> contextlib.AbstractContextManager[Directory]:
    """Give the directory to write to, with the listing last. With `replace`, what `target` holds is removed."""
    return _renamed(target, replace) if isinstance(target, PosixDirectory) else _in_bucket(target, replace)


@contextlib.contextmanager
def _in_bucket(target: Directory, replace: bool) -> Iterator[Directory]:
    """A bucket has no rename. A marker keeps other writers out, and shows whose files a kill has left."""
    if replace:
        target.empty("", last=UNFINISHED)
    if not target.publish(UNFINISHED, b"An export or a conversion is writing here, or was killed.\n"):
        raise _taken(target.location)
    try:
        yield target
    except BaseException:
        if found := detect(target):
            target.remove_file(found.listing)
        target.empty("", last=UNFINISHED)
        raise
    target.remove_file(UNFINISHED)


@contextlib.contextmanager
def _renamed(target: PosixDirectory, replace: bool) -> Iterator[Directory]:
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
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                        raise
                    if not replace or error.errno == errno.ENOTDIR:
                        raise _taken(target.location) from None
                    if not _exchange(scratch.location, final):
                        _exchange_in_steps(scratch.location, final)
                    parent.sync()  # before the old files go
    finally:
        shutil.rmtree(scratch.location, ignore_errors=True)
    if os.path.lexists(scratch.location):
        log.warning("The new checkpoint is whole, but some of the old one is left at %s.", scratch.location)
    target.sync_parents()


def _exchange(a: str, b: str) -> bool:
    """Swap two directories at one instant. Return False if the system or the filesystem cannot, as NFS cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(
        rename and not rename(_CURRENT_DIRECTORY, os.fsencode(a), _CURRENT_DIRECTORY, os.fsencode(b), _EXCHANGE)
    )


def _exchange_in_steps(new: str, final: str) -> None:
    """A kill between the steps leaves the old directory under a name that shows, and that no later run removes."""
    aside = f"{final}.replaced-{secrets.token_hex(4)}"
    try:
        os.rename(final, aside)
        os.rename(new, final)
    finally:
        if os.path.lexists(aside):
            os.rename(aside, final if os.path.lexists(new) else new)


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
