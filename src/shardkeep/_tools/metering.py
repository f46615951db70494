"""Count the bytes that long work has moved, for a progress bar."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from shardkeep._storage.base import Reader, Writer
from shardkeep._storage.directory import Directory

#: Is told the bytes done and the bytes in all, from any thread.
Meter = Callable[[int, int], None]


def no_meter(done: int, total: int) -> None:
    """For work that nobody watches."""


class Tally:
    """Work is counted in shares, one after another. A share ends at its size, however much was moved in it."""

    def __init__(self, meter: Meter, total: int) -> None:
        self._meter, self._total = meter, total
        self._done = self._limit = 0
        self._lock = threading.Lock()
        meter(0, total)

    @contextlib.contextmanager
    def share(self, size: int) -> Iterator[None]:
        self._limit += size
        yield
        self.add(size)

    def add(self, count: int) -> None:
        with self._lock:
            self._done = min(self._done + count, self._limit)
            self._meter(self._done, self._total)

    def watching(self, directory: Directory) -> Directory:
        """`directory`, with what is read from its open files and written to its new ones counted."""
        return cast(Directory, _WatchedDirectory(directory, self.add))


class _Watched:
    def __init__(self, inner: Any, add: Callable[[int], None]) -> None:
        self._inner, self._add = inner, add

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _WatchedDirectory(_Watched):
    def open(self, name: str, size: int) -> Reader:
        return cast(Reader, _WatchedFile(self._inner.open(name, size), self._add))

    def create(self, name: str, size: int) -> Writer:
        return cast(Writer, _WatchedFile(self._inner.create(name, size), self._add))


class _WatchedFile(_Watched):
    def read_into(self, offset: int, buffer: memoryview) -> int:
        count: int = self._inner.read_into(offset, buffer)
        self._add(count)
        return count

    def write(self, offset: int, data: memoryview) -> None:
        self._inner.write(offset, data)
        self._add(len(data))
