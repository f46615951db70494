"""File descriptors that a forked child does not keep.

A data loader's worker lives long and never calls `exec`. A file that it inherits keeps its space after it is deleted.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

#: The flags that create a new file for writing.
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

_LONGEST_DELAY = 0.25  # seconds for which stalled storage can hold up a fork

_open: set[int] = set()
_delays: list[None] = []
_changed = threading.Condition()


def open(path: str, flags: int) -> int:
    with delaying_forks():
        descriptor = os.open(path, flags, 0o666)
        _open.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    with delaying_forks():
        _open.discard(descriptor)
        os.close(descriptor)


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    descriptor = open(path, flags)
    try:
        yield descriptor
    finally:
        close(descriptor)


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Make a fork wait for the end of a `with` body, in which the process holds a file that is not on record."""
    with _changed:
        delays = _delays
        delays.append(None)
    try:
        yield
    finally:
        with _changed:
            delays.pop()
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: not _delays, _LONGEST_DELAY)


def _in_child() -> None:
    global _changed, _delays
    _changed, _delays = threading.Condition(), []
    # On NFS and FUSE, letting go of a file waits until the parent's writes to it are stored. So threads do it.
    threads = [threading.Thread(target=_let_go, args=(each,), name="shardkeep-fork", daemon=True) for each in _open]
    _open.clear()
    deadline = time.monotonic() + _LONGEST_DELAY
    with contextlib.suppress(RuntimeError):  # at a limit on threads, the child keeps the files
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))


def _let_go(descriptor: int) -> None:
    """The number stays taken, so that an inherited object cannot write to, or close, a file of the child's own."""
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _changed.release(), after_in_child=_in_child)
