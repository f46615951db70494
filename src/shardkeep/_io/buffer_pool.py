"""The buffer pool: a few reusable, page-aligned buffers, and the threads that work in them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from shardkeep import _progress as progress
from shardkeep._storage import buffers, concurrency
from shardkeep._storage.base import ALIGN

J = TypeVar("J")
B = TypeVar("B")

#: Bytes in one request to storage. At 256 KiB a disk reaches half its speed.
REQUEST = 4 << 20
#: Writes start at multiples of this where they can. At odd pages, a virtual disk takes them at 60% of its speed.
WRITE_ALIGN = 64 << 10
_MOST_IDLE = 16


class Buffer:
    """Room for one request, with `WRITE_ALIGN` bytes to spare before it and a page after."""

    def __init__(self) -> None:
        self.view = buffers.allocate(WRITE_ALIGN + REQUEST + ALIGN)
        self.address = buffers.address_of(self.view)
        self.streams: dict[Any, Any] = {}  # by CUDA device; once it has one, the memory is pinned


# Buffers are kept, since touching and pinning new memory is slow.
_idle: list[Buffer] = []
os.register_at_fork(after_in_child=_idle.clear)  # a driver may leave pinned memory out of the child


def run_jobs(jobs: Sequence[J], do: Callable[[J, Buffer], object], threads: int | None = None) -> None:
    """Run jobs in order, each with a buffer to itself. After an error no more start, and the first error is raised."""
    _run(jobs, do, threads or concurrency.for_storage(), borrowed_buffer)


def run_each(jobs: Sequence[J], do: Callable[[J], object], threads: int) -> None:
    """As `run_jobs`, for jobs that need no buffer."""
    _run(jobs, lambda job, _: do(job), threads, contextlib.nullcontext)


def _run(
    jobs: Sequence[J],
    do: Callable[[J, B], object],
    threads: int,
    borrow: Callable[[], contextlib.AbstractContextManager[B]],
) -> None:
    pending = iter(jobs)
    lock = threading.Lock()
    errors: list[BaseException] = []

    def work() -> None:
        try:
            with borrow() as buffer:
                while not errors:
                    with lock:
                        job = next(pending, None)
                    if job is None:
                        return
                    do(job, buffer)
        except BaseException as error:
            errors.append(error)

    # Not an executor: those refuse work once the main script has returned, and a save may still be under way.
    helpers = []
    with contextlib.suppress(RuntimeError):  # at a limit on threads; raising would close files under those that run
        for _ in range(min(threads, len(jobs)) - 1):
            helper = threading.Thread(target=progress.inherited(work), name="shardkeep-io", daemon=True)
            helper.start()
            helpers.append(helper)
    if jobs:
        work()
    for helper in helpers:
        helper.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()


@contextlib.contextmanager
def borrowed_buffer() -> Iterator[Buffer]:
    try:
        buffer = _idle.pop()
    except IndexError:
        buffer = Buffer()
    try:
        yield buffer
    finally:
        if buffer.streams or len(_idle) < _MOST_IDLE:  # pinned memory must stay mapped
            _idle.append(buffer)
