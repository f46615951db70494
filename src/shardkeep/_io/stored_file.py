"""A checkpoint's file as something to read from, whichever of its copies is valid."""

from __future__ import annotations

import atexit
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import xxhash
from msgspec import Struct

from shardkeep import _progress as progress
from shardkeep._core.tree import Count
from shardkeep._errors import CheckpointError, DamageError, log
from shardkeep._storage import buffers
from shardkeep._storage.base import Files, Reader, align_down, align_up
from shardkeep._storage.directory import Directory

T = TypeVar("T")

_SMALL_READ = 4 << 20
_MOST_KEPT_OPEN = 32


class UserFile(Struct, frozen=True, gc=False):
    """The record of a file that was saved with `files=`."""

    size: Count
    hash: str


def read_exactly(reader: Reader, offset: int, size: int, where: str) -> bytes:
    """Read a range at any alignment."""
    start, stop = align_down(offset), offset + size
    buffer = buffers.allocate(min(stop - start, _SMALL_READ))
    result = io.BytesIO()  # which hands over its memory, where a join of pieces would need twice as much
    for at in range(start, stop, len(buffer)):
        needed = min(len(buffer), stop - at)
        if reader.read_into(at, buffer[: align_up(needed)]) < needed:
            raise DamageError(f"{where} is cut short.")
        progress.tick(needed)
        result.write(buffer[max(0, offset - at) : needed])
    return result.getvalue()


def _pieces(reader: Reader, size: int, where: str) -> Iterator[bytes]:
    for offset in range(0, size, _SMALL_READ):
        yield read_exactly(reader, offset, min(_SMALL_READ, size - offset), where)


class StoredFile:
    """One file of a checkpoint, wherever it lies. A read that fails on one copy is tried on the next."""

    def __init__(self, name: str, size: int, locations: Callable[[], Sequence[Files]]) -> None:
        self.name, self.size = name, size
        self._locations = locations
        self._lock = threading.Lock()
        self._readers: dict[tuple[type, str], Reader] = {}  # a file is read in two ways if its reads are shared
        self._users = 0
        self._warned = False
        #: Whether `release` leaves the file open. See `FileSet.keep_open`.
        self.is_kept_open = False

    def attempt(self, action: Callable[[Reader, str], T]) -> T:
        """Return `action(reader, path)` for the first copy on which it does not raise."""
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
        # A copy that could not be reached may be valid, so that is not reported as damage.
        raise next((error for error in failures if not isinstance(error, DamageError)), failures[0])

    def attempt_and_release(self, action: Callable[[Reader, str], T]) -> T:
        try:
            return self.attempt(action)
        finally:
            self.release()

    def _open(self, location: Files) -> Reader:
        way = type(location), location.location
        with self._lock:
            if way not in self._readers:
                self._readers[way] = location.open(self.name, self.size)
            return self._readers[way]

    def release(self) -> None:
        """Close the file unless it is being read or kept open. The next read opens it again."""
        if self._lock.acquire(blocking=False):  # the holder may be stuck on a dead filesystem
            try:
                while self._readers and not (self._users or self.is_kept_open):
                    self._readers.popitem()[1].close()
            finally:
                self._lock.release()


class FileSet:
    """The files of one checkpoint, in one directory or spread over the directories of several nodes."""

    def __init__(self, directories: Sequence[Directory]) -> None:
        self.directories = directories
        self.opened: dict[str, StoredFile] = {}
        self._kept_open: dict[StoredFile, None] = {}
        self._keeping = threading.Lock()

    def path(self, name: str) -> str:
        return self.directories[0].path(name)

    def names(self, folder: str = "") -> list[str]:
        return list(dict.fromkeys(name for directory in self.directories for name in directory.names(folder)))

    def copies(self, name: str) -> dict[Directory, int]:
        """Return the directories that have a file, each with the size of its copy."""
        return {directory: size for directory in self.directories if (size := directory.size(name)) is not None}

    def size(self, name: str) -> int | None:
        return max(self.copies(name).values(), default=None)

    def locations(self, name: str) -> Sequence[Files]:
        """Return where to look for a file, nearest first."""
        return self.directories

    def local_path(self, file: StoredFile, record: UserFile | None) -> str:
        """Return a local path to a file, which is checked if it has a record. A download lasts until exit."""
        if record:
            path = check_user_file(file, record)
        else:
            path = next((directory.path(file.name) for directory in self.copies(file.name)), "")
        if os.path.isabs(path):
            return path
        folder, owner = tempfile.mkdtemp(prefix="shardkeep-"), os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)

        def copy(reader: Reader, where: str) -> str:
            with open(os.path.join(folder, os.path.basename(file.name)), "wb") as local:
                local.writelines(_pieces(reader, file.size, where))
            return local.name

        return file.attempt_and_release(copy)

    def keep_open(self, file: StoredFile) -> None:
        """Keep a file open between reads, for as long as it is one of the few that were passed here last."""
        with self._keeping:
            self._kept_open.pop(file, None)
            self._kept_open[file], file.is_kept_open = None, True
            if len(self._kept_open) <= _MOST_KEPT_OPEN:
                return
            del self._kept_open[oldest := next(iter(self._kept_open))]
            oldest.is_kept_open = False
        oldest.release()

    def release(self) -> None:
        """Close the files. A later read opens them again."""
        with self._keeping:
            files, self._kept_open = [*self._kept_open, *self.opened.values()], {}
            for file in files:
                file.is_kept_open = False
        for file in files:
            file.release()


def check_user_file(file: StoredFile, record: UserFile) -> str:
    """Return the path of the first copy that matches its hash."""

    def check(reader: Reader, where: str) -> str:
        if _hash(reader, record.size, where) != record.hash:
            raise DamageError(f"{where} is damaged: it does not match its hash.")
        return where

    return file.attempt_and_release(check)


def record_of(file: StoredFile) -> UserFile:
    """Hash a file that has no record."""
    return UserFile(file.size, file.attempt_and_release(lambda reader, where: _hash(reader, file.size, where)))


def _hash(reader: Reader, size: int, where: str) -> str:
    digest = xxhash.xxh3_64()
    for piece in _pieces(reader, size, where):
        digest.update(piece)
    return digest.hexdigest()
