"""Write files from parts of known size, into a directory that appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import xxhash

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._errors import CheckpointError, ExistsError
from shardkeep._io.block_writes import Fill
from shardkeep._io.buffer_pool import REQUEST, THREADS, Buffer, run_jobs
from shardkeep._io.stored_file import UserFile
from shardkeep._storage.base import align_up
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._storage.posix import PosixDirectory, reporting

#: Files that travel with a checkpoint: a local path, or the contents, by name.
Extras = Mapping[str, str | bytes]


class Part(NamedTuple):
    size: int
    fill: Fill

    @classmethod
    def of_bytes(cls, data: bytes) -> Part:
        def fill(start: int, buffer: memoryview) -> None:
            buffer[:] = memoryview(data)[start : start + len(buffer)]

        return cls(len(data), fill)


def write_parts(directory: Directory, name: str, parts: Sequence[Part], *, in_order: bool = False) -> None:
    """Parts are cut at multiples of `REQUEST` in the file, so a tensor must start at a multiple of its element size."""
    parts = [part for part in parts if part.size]
    ends = list(accumulate(part.size for part in parts))
    size = ends[-1] if ends else 0

    def write(start: int, buffer: Buffer) -> None:
        progress.tick()
        at, stop, index = start, min(size, start + REQUEST), bisect_right(ends, start)
        while at < stop:
            part, end = parts[index], ends[index]
            part.fill(part.size - (end - at), buffer.view[at - start : min(stop, end) - start])
            at, index = end, index + 1
        writer.write(start, buffer.view[: align_up(stop - start)])

    writer = directory.create(name, size)
    try:
        run_jobs(range(0, size, REQUEST), write, 1 if in_order else THREADS)
        writer.finish()
    finally:
        writer.close()


def write_extra(directory: Directory, name: str, contents: str | bytes) -> UserFile:
    digest = xxhash.xxh3_64()
    directory.make(keys.parent(name))
    if isinstance(contents, bytes):
        digest.update(contents)
        part = Part.of_bytes(contents)
        write_parts(directory, name, [part])
    else:
        with reporting("read", contents), open(contents, "rb") as file:

            def fill(start: int, buffer: memoryview) -> None:
                if file.readinto(buffer) != len(buffer):
                    raise CheckpointError(f"{file.name} changed while it was being copied.")
                digest.update(buffer)

            part = Part(os.fstat(file.fileno()).st_size, fill)
            write_parts(directory, name, [part], in_order=True)
    for folder in keys.lineage(keys.parent(name)):
        directory.sync(folder)
    return UserFile(part.size, digest.hexdigest())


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
    """Gives a hidden sibling of `target`, which takes its name at the end. Clears up after runs that were killed."""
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
    """Says whether the lock was taken. It ends with its process. A filesystem without locks gives it to nobody."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = True
        except OSError:
            taken = False
        yield taken
