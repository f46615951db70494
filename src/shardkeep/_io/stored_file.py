"""A checkpoint's file as something to read from, whichever of its copies is sound."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import xxhash

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError, DamageError, log
from shardkeep._formats.native.manifest import UserFile
from shardkeep._storage import buffers
from shardkeep._storage.base import Files, Reader, align_down, align_up

T = TypeVar("T")

_SMALL_READ = 4 << 20


def read_exactly(reader: Reader, offset: int, size: int, where: str) -> bytes:
    """Read a range at any alignment."""
    start, stop = align_down(offset), offset + size
    buffer = buffers.allocate(min(stop - start, _SMALL_READ))
    parts = []
    for at in range(start, stop, len(buffer)):
        wanted = min(len(buffer), stop - at)
        if reader.read_into(at, buffer[: align_up(wanted)]) < wanted:
            raise DamageError(f"{where} is cut short.")
        progress.tick(wanted)
        parts.append(bytes(buffer[max(0, offset - at) : wanted]))
    return b"".join(parts)


def _pieces(reader: Reader, size: int, where: str) -> Iterator[bytes]:
    for offset in range(0, size, _SMALL_READ):
        yield read_exactly(reader, offset, min(_SMALL_READ, size - offset), where)


class StoredFile:
    """One file of a checkpoint, wherever it lies. A read that fails on one copy is tried on the next."""

    def __init__(self, name: str, size: int, locations: Callable[[], Sequence[Files]]) -> None:
        self.name, self.size = name, size
        self._locations = locations
        self._lock = threading.Lock()
        self._readers: dict[str, Reader] = {}
        self._users = 0
        self._warned = False

    def attempt(self, action: Callable[[Reader, str], T]) -> T:
        """Give `action(reader, path)` for the first copy on which it does not raise."""
        failures: list[CheckpointError] = []
        with self._lock:
            self._users += 1
        try:
            for location in self._locations():
                where = f"{location.location}/{self.name}"
                try:
                    result = action(self._open(location), where)
                except CheckpointError as error:
                    failures.append(error)
                    continue
                if failures and not self._warned:
                    self._warned = True
                    log.warning("%s Reading %s instead.", failures[0], where)
                return result
        finally:
            with self._lock:
                self._users -= 1
        if not failures:
            raise DamageError(f"{self.name} is missing.")
        # A copy that could not be reached may be sound, so that is not reported as damage.
        raise next((error for error in failures if not isinstance(error, DamageError)), failures[0])

    def _open(self, location: Files) -> Reader:
        with self._lock:
            if location.location not in self._readers:
                self._readers[location.location] = location.open(self.name, self.size)
            return self._readers[location.location]

    def release(self) -> None:
        """Close the file unless it is being read. The next read opens it again."""
        if self._lock.acquire(blocking=False):  # the holder may be stuck on a dead filesystem
            try:
                while self._readers and not self._users:
                    self._readers.popitem()[1].close()
            finally:
                self._lock.release()


def check_user_file(file: StoredFile, record: UserFile) -> str:
    """The path of the first sound copy."""

    def check(reader: Reader, where: str) -> str:
        digest = xxhash.xxh3_64()
        for piece in _pieces(reader, record.size, where):
            digest.update(piece)
        if digest.hexdigest() != record.hash:
            raise DamageError(f"{where} is damaged: it does not match its hash.")
        return where

    try:
        return file.attempt(check)
    finally:
        file.release()


def local_path(file: StoredFile, path: str) -> str:
    """`path` if it is on a filesystem, or else that of a copy which lasts as long as this process."""
    if os.path.isabs(path):
        return path
    folder, owner = tempfile.mkdtemp(prefix="shardkeep-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)

    def copy(reader: Reader, where: str) -> str:
        with open(os.path.join(folder, os.path.basename(file.name)), "wb") as local:
            local.writelines(_pieces(reader, file.size, where))
        return local.name

    try:
        return file.attempt(copy)
    finally:
        file.release()
