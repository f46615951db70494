"""Copy a user file, and replace a file only once its successor is whole."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator

import xxhash

from shardkeep._core import keys
from shardkeep._errors import CheckpointError, DamageError
from shardkeep._io.block_writes import Part, write_parts
from shardkeep._io.stored_file import StoredFile, UserFile, read_exactly
from shardkeep._storage.base import Reader
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._storage.posix import reporting


def copy_user_file(file: StoredFile, record: UserFile, target: Directory, name: str) -> None:
    """Write the first copy of `file` that matches its hash. The hash is checked before the new file is finished."""

    def copy(reader: Reader, where: str) -> None:
        digest = xxhash.xxh3_64()

        def fill(start: int, buffer: memoryview) -> None:
            buffer[:] = read_exactly(reader, start, len(buffer), where)
            if not start:  # an upload may start again
                digest.reset()
            digest.update(buffer)
            if start + len(buffer) == record.size and digest.hexdigest() != record.hash:
                raise DamageError(f"{where} is damaged: it does not match its hash.")

        if not record.size:
            fill(0, memoryview(bytearray()))
        if not target.is_object_store:
            target.remove(name)
        write_parts(target, name, [Part(record.size, fill)], in_order=True)

    target.make(keys.parent(name))
    file.attempt_and_release(copy)


def write_small_file(directory: Directory, name: str, contents: str | bytes) -> None:
    """Write a file durably, from its bytes or from the path of a local file."""
    directory.make(keys.parent(name))
    if isinstance(contents, bytes):
        write_parts(directory, name, [Part.of_bytes(contents)])
    else:
        with reporting("read", contents), open(contents, "rb") as file:

            def fill(start: int, buffer: memoryview) -> None:
                if file.readinto(buffer) != len(buffer):
                    raise CheckpointError(f"{file.name} changed while it was being copied.")

            write_parts(directory, name, [Part(os.fstat(file.fileno()).st_size, fill)], in_order=True)
    sync_folders(directory, name)


def sync_folders(directory: Directory, name: str) -> None:
    """Sync the folders above a file, so that its path is durable."""
    for folder in keys.lineage(keys.parent(name)):
        directory.sync(folder)


@contextlib.contextmanager
def replacing(directory: Directory, name: str) -> Iterator[str]:
    """Yield a name to write to, then rename it to `name`. The old file, though damaged, may be the copy's source."""
    if directory.is_object_store:
        yield name
        return
    scratch = f"{name.partition('/')[0]}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    directory.make(keys.parent(name))
    try:
        yield scratch
        directory.rename(scratch, name)
    finally:
        directory.remove(scratch)
