"""A Store client whose calls have deadlines."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from shardkeep._comm import clock
from shardkeep._comm.interrupts import Flag

T = TypeVar("T")
Store = Any  # a `torch.distributed.Store`; its annotations lack most of its methods

_LARGEST_VALUE = 4 << 20  # a TCPStore drops the connection at 8 MiB
_WHOLE, _IN_PIECES = b"\0", b"\1"
_THREAD = "shardkeep-store"
_EXIT_WAIT = 2.0  # seconds; only a frozen Store takes them all


class StoreLost(Exception):
    """The Store failed or did not answer. The operation may still have happened."""


class _Connection:
    """A clone of the Store, and its thread. The thread refers to this object only during an operation."""

    def __init__(self, store: Store) -> None:
        self._store, self._client = store, None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False
        self.final_operations: list[Callable[[Store], object]] = []
        threading.Thread(target=_serve, args=(self._jobs,), name=_THREAD, daemon=True).start()

    def submit(self, operation: Callable[[Store], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put(partial(self._run, operation, future))
        return future

    def give_up(self) -> None:
        self._jobs.put(self._run_final_operations)
        self._stop()

    def _run(self, operation: Callable[[Store], T], future: Future[T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                self._client = self._store.clone() if self._client is None else self._client
                future.set_result(operation(self._client))
            except Exception as error:
                future.set_exception(error)

    def _run_final_operations(self) -> None:
        while self.final_operations and self._client is not None:
            with contextlib.suppress(Exception):
                self.final_operations.pop()(self._client)


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job


class StoreClient:
    """Runs Store operations on a thread and a connection of its own.

    With the Store's host frozen, a call blocks past its own timeout, so the deadline has to be kept outside it. No
    operation waits for a key, so the thread is idle whenever nobody waits for it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.RLock()  # a signal handler may load during a load
        self._connection: _Connection | None = None
        self._final_operations: list[Callable[[Store], object]] = []
        _all_clients.add(self)

    def run(
        self,
        operation: Callable[[Store], T],
        timeout: float,
        check: Callable[[], None] = lambda: None,
        longest_poll_interval: float = 0.1,
    ) -> T:
        """Return `operation(store)`. While it is late, `check` is called, and may raise to stop waiting."""
        with self._lock:
            if self._connection is None:
                self._connection = _Connection(self._store)
                self._final_operations = self._connection.final_operations
            connection = self._connection
            future = connection.submit(operation)
        answered = Flag()
        future.add_done_callback(lambda _: answered.set())
        poll_interval = 0.1
        while not future.done() and timeout > 0:
            before = clock.now()
            if not clock.wait(answered, min(timeout, poll_interval)):
                poll_interval = min(2 * poll_interval, longest_poll_interval)
                timeout -= min(clock.now() - before, 1.0)  # if this process was stopped, the Store is not to blame
                check()
        if future.done() and future.exception() is None:
            return future.result()
        future.cancel()
        with self._lock:
            if self._connection is connection:  # the next operation gets a new one
                connection.give_up()
                self._connection = None
        cause = future.exception() if future.done() and not future.cancelled() else None
        raise StoreLost(str(cause).partition("\n")[0] if cause else "it does not answer") from cause

    def if_it_answers(self, operation: Callable[[Store], object]) -> None:
        """Run `operation` on the connection that just timed out, if the Store ever answers on that connection."""
        self._final_operations.append(operation)

    def disconnect(self) -> None:
        """Let the thread end. The next operation starts another."""
        with self._lock:
            connection, self._connection = self._connection, None
        if connection:
            connection.give_up()


_all_clients: weakref.WeakSet[StoreClient] = weakref.WeakSet()
os.register_at_fork(after_in_child=_all_clients.clear)


@atexit.register
def _disconnect_all() -> None:
    """End the Store threads at exit.

    With a thread left, Python does not free the Store, so a FileStore's file would stay and break the next job.
    Connections that timed out count too: a thread that leaves torch while Python ends aborts the process.
    """
    for client in list(_all_clients):
        client.disconnect()
    deadline = time.monotonic() + _EXIT_WAIT
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join(max(0.0, deadline - time.monotonic()))


def peek(store: Store, key: str) -> bytes | None:
    return bytes(store.get(key)) if store.check([key]) else None


def put(store: Store, values: dict[str, bytes]) -> list[str]:
    """Set values of any size, and return the keys that were used."""
    flat = {}
    for key, value in values.items():
        if len(value) <= _LARGEST_VALUE:
            flat[key] = _WHOLE + value
        else:
            starts = range(0, len(value), _LARGEST_VALUE)
            flat |= {f"{key}/{n}": value[at : at + _LARGEST_VALUE] for n, at in enumerate(starts)}
            flat[key] = _IN_PIECES + b"%d" % len(starts)
    batch: dict[str, bytes] = {}
    size = 0
    for number, (key, value) in enumerate(flat.items(), 1):
        batch[key] = value
        size += len(value)
        if size >= 1 << 20 or len(batch) >= 1024 or number == len(flat):
            store.multi_set(list(batch), list(batch.values()))
            batch, size = {}, 0
    return list(flat)


def fetch(store: Store, keys: Sequence[str]) -> list[bytes]:
    """Get values that `put` has set."""
    values = []
    for key, value in zip(keys, get_many(store, keys), strict=True):
        if value.startswith(_IN_PIECES):
            values.append(b"".join(store.get(f"{key}/{n}") for n in range(int(value[1:]))))
        else:
            values.append(value[1:])
    return values


def get_many(store: Store, keys: Sequence[str]) -> list[bytes]:
    return [value for at in range(0, len(keys), 1024) for value in store.multi_get(list(keys[at : at + 1024]))]
