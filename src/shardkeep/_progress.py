"""The progress of long work: whether it still moves, whether it must stop, and how many bytes it has done.

Each thread has a current `Progress`, so work calls the functions of this module and passes nothing around. On a thread
that has none, they do nothing.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Stopped(Exception):
    """Unwinds work whose collective has already failed. Users never see it."""


class Progress:
    """The state of one piece of work. If it is made inside other work, it reports to that work and stops with it."""

    def __init__(self) -> None:
        self.ticks = 0
        self.stopped = False
        #: The bytes that are done, and those that are expected. Only the outermost `Progress` counts bytes.
        self.done = self.total = 0
        self._parent = _local.current
        self._limit = 0
        self._waits: list[None] = []
        self._suspects: list[str] = []
        self._lock = threading.Lock()

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    @property
    def stall_cause(self) -> str:
        """What an error should say if the work has stalled now."""
        return next(iter(self._suspects), "Is the storage stalled?")

    def tick(self) -> None:
        self.ticks += 1
        if self.stopped:
            raise Stopped
        if self._parent:
            self._parent.tick()

    def count(self, done: int, *, limit: int = 0, total: int = 0) -> None:
        """Add to the bytes that are done, to the limit that they cannot pass, and to the total."""
        if self._parent:
            self._parent.count(done, limit=limit, total=total)
            return
        with self._lock:
            self.total += total
            self._limit += limit
            self.done = min(self.done + done, self._limit)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Count a `with` body as progress. This is for computing, and for a wait that has a timeout of its own."""
        self._waits.append(None)
        try:
            with self._parent.waiting() if self._parent else contextlib.nullcontext():
                yield
        finally:
            self.ticks += 1
            self._waits.pop()

    @contextlib.contextmanager
    def may_stall(self, cause: str) -> Iterator[None]:
        """Make `cause` the `stall_cause` during a `with` body. This is for one long call that shows no progress."""
        self._suspects.append(cause)
        try:
            with self._parent.may_stall(cause) if self._parent else contextlib.nullcontext():
                yield
        finally:
            self._suspects.remove(cause)


class _Local(threading.local):
    current: Progress | None = None


_local = _Local()


@contextlib.contextmanager
def reporting_to(progress: Progress | None) -> Iterator[None]:
    """Make `progress` the current one on this thread."""
    outer, _local.current = _local.current, progress
    try:
        yield
    finally:
        _local.current = outer


def inherited(work: Callable[P, T]) -> Callable[P, T]:
    """Return `work` in a form that reports to this thread's `Progress` from any other thread."""
    return reporting_to(_local.current)(work)


def tick(read: int = 0) -> None:
    """Say that the work goes on, and how many bytes it has just read. Raises `Stopped` if the work must end."""
    if current := _local.current:
        current.tick()
        if read:
            current.count(read)


def waiting() -> contextlib.AbstractContextManager[None]:
    """`Progress.waiting` for the current thread."""
    return _local.current.waiting() if _local.current else contextlib.nullcontext()


def may_stall(cause: str) -> contextlib.AbstractContextManager[None]:
    """`Progress.may_stall` for the current thread."""
    return _local.current.may_stall(cause) if _local.current else contextlib.nullcontext()


def expect(total: int) -> None:
    """Announce the bytes that `reading` and `advance` will count."""
    if current := _local.current:
        current.count(0, total=total)


def advance(size: int) -> None:
    """Count bytes that are done."""
    if current := _local.current:
        current.count(size, limit=size)


@contextlib.contextmanager
def reading(size: int) -> Iterator[None]:
    """Count a `with` body as `size` bytes, which its reads fill in. Reads outside such a body are not counted."""
    current = _local.current or Progress()
    current.count(0, limit=size)
    yield
    current.count(size)
