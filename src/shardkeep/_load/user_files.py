"""Give a node a local copy of a file that was saved with `files=` and lies elsewhere."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import stat
import tempfile
import time

import xxhash

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._errors import CheckpointError, DamageError
from shardkeep._io.file_copy import copy_user_file, replacing
from shardkeep._io.stored_file import StoredFile, UserFile, check_user_file
from shardkeep._storage import descriptors
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._storage.paths import directory_at
from shardkeep._storage.posix import reporting


def fetch_user_file(file: StoredFile, record: UserFile, directory: Directory) -> str:
    """Give a node that lacks a saved file its own copy: where it belongs if that can be written, or else in /tmp."""
    if directory.is_object_store:
        return _download(file, record)
    probe = f"{keys.parent(file.name)}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    try:
        directory.make(keys.parent(probe))
        directory.create(probe, 0).close()
        directory.remove(probe)
    except CheckpointError:
        directory = directory_at(tempfile.mkdtemp(prefix="shardkeep-"))
    with replacing(directory, file.name) as scratch:  # ranks of one node race to do this
        copy_user_file(file, record, directory, scratch)
    return directory.path(file.name)


def _download(file: StoredFile, record: UserFile) -> str:
    """Download a file to a cache keyed by content, so the ranks of a node and the steps of a run share a copy."""
    with reporting("create a directory in", tempfile.gettempdir()):
        top = os.path.join(tempfile.gettempdir(), f"shardkeep-{os.getuid()}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(top, 0o700)
        status = os.lstat(top)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            top = tempfile.mkdtemp(prefix="shardkeep-")  # another user could change what is in that one
        lock = descriptors.open(top, os.O_RDONLY)
    folder = xxhash.xxh3_64_hexdigest(record.hash.encode())  # a manifest's text must not choose a path
    directory, name = directory_at(top), f"{folder}/{file.name.rpartition('/')[2]}"
    try:
        while not _try_lock(lock):
            progress.tick()  # the holder has a deadline of its own
            time.sleep(0.02)
        if not _is_valid(directory, name, record):
            with replacing(directory, name) as scratch:
                copy_user_file(file, record, directory, scratch)
    finally:
        descriptors.close(lock)
    return directory.path(name)


def _is_valid(directory: Directory, name: str, record: UserFile) -> bool:
    try:
        return bool(check_user_file(StoredFile(name, record.size, lambda: [directory]), record))
    except DamageError:
        return False


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # without locks, each rank downloads
    return True
