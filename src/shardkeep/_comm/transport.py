"""Bulk bytes between ranks: a rank sends a request, and its peer answers straight into the requester's buffer.

A rank asks its peer for a connection through the Store, and the two make a `GlooPair`. Each connection has a few lanes,
each with one request under way. Ranks connect only on demand, and to a bounded number of peers at a time.

Each message costs Gloo a handshake, so an answer is one message: the bytes, or an error. An error starts with a random
token that came with the request.
"""

from __future__ import annotations

import contextlib
import secrets
import struct
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import msgspec

from shardkeep._comm import gloo
from shardkeep._comm.endpoint import Endpoint
from shardkeep._comm.gloo import GlooPair
from shardkeep._comm.store_client import StoreLost
from shardkeep._errors import ERROR_TYPES, CheckpointError, as_checkpoint_error
from shardkeep._progress import Stopped

Request = tuple[Any, ...]

#: Takes in the bytes that came with a request, and returns the part of the buffer that they fill.
Receive = Callable[[memoryview], memoryview]

#: Answers a rank's request with bytes, which are sent before the context ends. It first receives any that came with it.
Serve = Callable[[int, Request, Receive], contextlib.AbstractContextManager[memoryview]]

#: The requests that one rank can have under way to another.
LANES = 4
_MOST_SERVED = 64  # connections to this rank; more wait in a queue
_MOST_OPEN = 24  # connections from this rank
_LINGER = 0.5  # seconds that an idle connection stays open
_GAP_WAIT = 2.0  # seconds
_NOBODY = "-"
_MESSAGE = 2048
_TOKEN = 16
_GRACE = 1.2  # lets the heartbeats name a frozen rank first: a silent peer may only be waiting for it


class _Tags(NamedTuple):
    """The Gloo tags of one lane's messages."""

    request: int
    data: int
    answer: int


_LANES = [_Tags(3 * lane, 3 * lane + 1, 3 * lane + 2) for lane in range(LANES)]


def _pack(message: object) -> memoryview:
    body = msgspec.msgpack.encode(message)
    return memoryview(bytearray(struct.pack("<I", len(body)) + body))


def _unpack(buffer: memoryview) -> Any:
    return msgspec.msgpack.decode(buffer[4 : 4 + struct.unpack_from("<I", buffer)[0]])


class _Connection:
    def __init__(self) -> None:
        self.pair: GlooPair | None = None
        self.connecting = threading.Lock()
        self.room = threading.Semaphore(len(_LANES))
        self.lanes = list(_LANES)
        self.users = 0
        self.used = time.monotonic()


class Transport:
    """Requests between endpoints that share a Store. One with no `serve` only asks, and may be of another job.

    For a collective, create it after the rendezvous, and close it after the call has ended. In that order, a failure's
    verdict is in the Store before any connection breaks, so no bystander is blamed.
    """

    def __init__(self, call: Endpoint, serve: Serve | None) -> None:
        self._call, self._serve = call, serve
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connections: dict[int, _Connection] = {}
        self._lost: dict[int, CheckpointError] = {}
        self._served: set[GlooPair] = set()
        self._serving_limit = threading.Semaphore(_MOST_SERVED)
        self._threads: list[threading.Thread] = []
        if serve:
            self._start(self._listen)
        self._start(self._hang_up_idle)

    def request(self, peer: int, request: Request, buffer: memoryview, data: memoryview | None = None) -> None:
        """Put a peer's answer at the start of `buffer`, which has a page at least. Raises the peer's error."""
        assert len(buffer) >= 2 * _MESSAGE
        token = secrets.token_bytes(_TOKEN)
        messages = [_pack((token, request, len(data or b""))), *filter(None, [data])]
        with self._lock:
            connection = self._connections.pop(peer, None) or _Connection()
            self._connections[peer] = connection
            connection.users += 1
        try:
            with self._call.progress.waiting(), connection.room:
                lane = connection.lanes.pop()
                try:
                    self._ask(peer, connection, lane, messages, buffer)
                finally:
                    connection.lanes.append(lane)
        finally:
            with self._lock:
                connection.users -= 1
                connection.used = time.monotonic()
        if buffer[:_TOKEN] == token:
            kind, message = _unpack(buffer[_TOKEN:])
            raise ERROR_TYPES.get(kind, CheckpointError)(message, ranks=[peer])

    def _ask(
        self, peer: int, connection: _Connection, lane: _Tags, messages: list[memoryview], buffer: memoryview
    ) -> None:
        timeout = self._call.timeout + _GRACE
        started = time.monotonic()
        try:
            with connection.connecting:
                if peer in self._lost:
                    raise CheckpointError(str(self._lost[peer]), ranks=[peer])
                try:
                    pair = connection.pair = connection.pair or self._connect(peer)
                except RuntimeError as error:
                    raise self._lose(peer, "Cannot connect to", gloo.ADVICE, error) from error
            self._check()  # `close` may have missed this pair, and no answer must reach `buffer` after it
            answer = pair.receive(buffer, lane.answer)
            for work in [*(pair.send(message, tag) for tag, message in zip(lane, messages, strict=False)), answer]:
                gloo.wait(work, timeout)
        except RuntimeError as error:
            silent = time.monotonic() - started > self._call.timeout
            what = "Got no answer from" if silent else "Lost the connection to"
            raise self._lose(peer, what, "It is dead, frozen or cut off, or its storage is stalled.", error) from error

    def _lose(self, peer: int, what: str, advice: str, error: Exception) -> CheckpointError:
        self._check()
        who, cause = self._call.describe(peer), gloo.first_line(error)
        return self._lost.setdefault(peer, CheckpointError(f"{what} {who}. {advice} ({cause})", ranks=[peer]))

    def _check(self) -> None:
        if self._closed.is_set() or self._call.progress.stopped:
            raise Stopped

    def _connect(self, peer: int) -> GlooPair:
        self._hang_up(lambda connection: len(self._connections) > _MOST_OPEN)
        call = self._call
        number = call.store(lambda store: self._ask_to_connect(store, peer, str(call.rank)))
        queue = self._queue_key(peer, "taken")
        taken, since, nudged = 0, time.monotonic(), time.monotonic()

        def pass_over_first(store: Any) -> None:
            """A caller that died between its two steps has left a gap in the queue."""
            if (first := store.add(queue, 0) + 1) < number:
                store.compare_set(self._queue_key(peer, first), "", _NOBODY)

        def check() -> None:
            nonlocal taken, since, nudged
            self._check()
            if time.monotonic() - nudged > _GAP_WAIT:
                call.store(pass_over_first)
                nudged = time.monotonic()
            if time.monotonic() - since > call.timeout + _GRACE:
                before, taken, since = taken, call.store(lambda store: store.add(queue, 0)), time.monotonic()
                if taken == before:
                    raise RuntimeError("it does not take the call")

        return GlooPair(call, f"connection/{peer}/{number}", 1, check)

    def _queue_key(self, rank: int, name: object) -> str:
        return self._call.key(f"queue/{rank}/{name}")

    def _ask_to_connect(self, store: Any, rank: int, caller: str) -> int:
        while True:
            number: int = store.add(self._queue_key(rank, "requested"), 1)
            self._call.discard_later(self._queue_key(rank, number))
            if store.compare_set(self._queue_key(rank, number), "", caller).decode() == caller:
                return number

    def _wake_listener(self, store: Any) -> None:
        rank = self._call.rank
        taken = store.add(self._queue_key(rank, "taken"), 0)
        for number in range(taken + 1, self._ask_to_connect(store, rank, str(rank))):
            store.compare_set(self._queue_key(rank, number), "", _NOBODY)

    def _hang_up(self, should: Callable[[_Connection], bool]) -> None:
        """Close idle connections, the least recently used first."""
        with self._lock:
            idle = [
                self._connections.pop(peer)
                for peer, connection in list(self._connections.items())
                if not connection.users and should(connection)
            ]
        for connection in idle:
            if connection.pair:
                connection.pair.cut()

    def _hang_up_idle(self) -> None:
        while not self._closed.wait(_LINGER):
            self._hang_up(lambda connection: time.monotonic() - connection.used > _LINGER)

    def _start(self, target: Callable[..., None], *args: object) -> threading.Thread:
        thread = threading.Thread(target=target, args=args, name="shardkeep-peers", daemon=True)
        with self._lock:
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread

    def _listen(self) -> None:
        call = self._call
        call.discard_at_end(self._queue_key(call.rank, "requested"), self._queue_key(call.rank, "taken"))
        with contextlib.suppress(RuntimeError):  # the call notices a lost Store by itself
            store = call.clone_store()  # a wait would stall every other user of a shared client
            number = 0
            while not self._closed.is_set():
                number += 1
                store.wait([self._queue_key(call.rank, number)], timedelta(seconds=gloo.FOREVER))
                caller = store.get(self._queue_key(call.rank, number))
                if caller.decode() == _NOBODY:
                    store.add(self._queue_key(call.rank, "taken"), 1)
                    continue
                self._serving_limit.acquire()
                if not self._closed.is_set():
                    store.add(self._queue_key(call.rank, "taken"), 1)
                    self._start(self._answer, int(caller), number)

    def _answer(self, caller: int, number: int) -> None:
        deadline = time.monotonic() + self._call.timeout + _GRACE

        def check() -> None:
            self._check()
            if time.monotonic() > deadline:
                raise RuntimeError("the caller has gone")

        try:
            with contextlib.suppress(RuntimeError, CheckpointError, Stopped, StoreLost):  # the caller reports these
                pair = GlooPair(self._call, f"connection/{self._call.rank}/{number}", 0, check)
                with self._lock:
                    self._check()
                    self._served.add(pair)
                threads = [self._start(self._serve_lane, pair, caller, lane) for lane in _LANES[1:]]
                self._serve_lane(pair, caller, _LANES[0])
                for thread in threads:
                    thread.join()
                self._served.discard(pair)
        finally:
            self._serving_limit.release()

    def _serve_lane(self, pair: GlooPair, caller: int, lane: _Tags) -> None:
        inbox, serve = memoryview(bytearray(_MESSAGE)), self._serve
        assert serve is not None

        def receive(size: int, buffer: memoryview) -> memoryview:
            gloo.wait(pair.receive(buffer[:size], lane.data), gloo.FOREVER)
            return buffer[:size]

        with contextlib.suppress(RuntimeError, Stopped):  # the connection was cut
            while True:
                gloo.wait(pair.receive(inbox, lane.request), gloo.FOREVER)
                token, request, size = _unpack(inbox)
                with contextlib.ExitStack() as stack:
                    try:
                        data = stack.enter_context(serve(caller, tuple(request), partial(receive, size)))
                    except Stopped:
                        raise
                    except Exception as cause:
                        error = as_checkpoint_error(cause)
                        text = f"On rank {self._call.rank} (host {self._call.host}): {error}"
                        text = text.encode(errors="replace")[:_MESSAGE].decode(errors="ignore")
                        data = memoryview(bytearray(token) + _pack((type(error).__name__, text)))
                    gloo.wait(pair.send(data or inbox[:1], lane.answer), gloo.FOREVER)  # Gloo cannot send nothing

    def close(self) -> bool:
        """End the threads, and return whether all ended. A thread that wakes in torch at exit aborts the process."""
        with self._lock:
            self._closed.set()
            pairs = [*self._served, *(connection.pair for connection in self._connections.values())]
            self._connections.clear()
        self._serving_limit.release()
        deadline = time.monotonic() + 0.5
        if self._serve:
            with contextlib.suppress(StoreLost):
                self._call.client.run(self._wake_listener, 0.4)
        for pair in filter(None, pairs):
            pair.cut()
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)
