"""A Store client whose calls have deadlines."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
Store = Any  # a `torch.distributed.Store`; its annotations lack most of its methods

_LARGEST_VALUE = 4 << 20  # a TCPStore drops the connection at 8 MiB
_WHOLE, _IN_PIECES = b"\0", b"\1"

_Jobs = queue.SimpleQueue["tuple[Callable[[Store], Any], Future[Any]] | None"]


class StoreLost(Exception):
    """The Store failed or did not answer. The operation may still have happened."""


class Link:
    """Runs Store operations on a thread and a connection of its own.

    With the Store's host frozen, a call blocks past its own timeout, so the deadline has to be kept outside it. No
    operation waits for a key, so the thread is idle, and harmless at exit, whenever nobody waits for it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._jobs: _Jobs | None = None
        self._stop: Callable[[], object] = lambda: None
        self._last_words: list[Callable[[Store], object]] = []

    def run(
        self,
        operation: Callable[[Store], T],
        timeout: float,
        check: Callable[[], None] = lambda: None,
        longest_nap: float = 0.1,
    ) -> T:
        """Give `operation(store)`. While it is late, `check` is called, and may raise to stop waiting."""
        future: Future[T] = Future()
        with self._lock:
            if self._jobs is None:
                self._jobs, self._last_words = queue.SimpleQueue(), []
                self._stop = weakref.finalize(self, self._jobs.put, None)
                self._stop.atexit = False
                arguments = (self._store, self._jobs, self._last_words)
                threading.Thread(target=_serve, args=arguments, name="shardkeep-store", daemon=True).start()
            jobs = self._jobs
        jobs.put((operation, future))
        nap = 0.1
        while not future.done() and timeout > 0:
            before = time.monotonic()
            if not wait([future], min(timeout, nap)).done:
                nap = min(2 * nap, longest_nap)
                timeout -= min(time.monotonic() - before, 1.0)  # if this process was stopped, the Store is not to blame
                check()
        if future.done() and future.exception() is None:
            return future.result()
        future.cancel()
        with self._lock:
            if self._jobs is jobs:  # the next operation gets a new connection
                self._stop()
                self._jobs = None
        cause = future.exception() if future.done() and not future.cancelled() else None
        raise StoreLost(str(cause).partition("\n")[0] if cause else "it does not answer") from cause

    def if_it_answers(self, operation: Callable[[Store], object]) -> None:
        """Run `operation` on the connection that was just given up, should that ever get its answer."""
        self._last_words.append(operation)


def _serve(store: Store, jobs: _Jobs, last_words: list[Callable[[Store], object]]) -> None:
    client = None
    while job := jobs.get():
        operation, future = job
        if future.set_running_or_notify_cancel():
            try:
                client = store.clone() if client is None else client
                future.set_result(operation(client))
            except Exception as error:
                future.set_exception(error)
        del job, operation, future
    while last_words and client is not None:
        with contextlib.suppress(Exception):
            last_words.pop()(client)


def peek(store: Store, key: str) -> bytes | None:
    return bytes(store.get(key)) if store.check([key]) else None


def put(store: Store, values: dict[str, bytes]) -> list[str]:
    """Set values of any size, and give the keys that were used."""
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
