"""Agree on one step at which all ranks save, with no wait in the steps at which none wants to.

A thread on each rank watches the Store. When any rank asks, each thread tells how many steps its loop has passed,
and holds the loop at its next one until the answer comes: all save at the first step after the highest. The thread
answers for a loop that is inside a collective, so holding another rank's loop cannot deadlock. Steps are
counted here, since their numbers go back at a rollback.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

import msgspec

from shardkeep._comm.channel import Channel
from shardkeep._comm.collective import Collective, distinct
from shardkeep._comm.interrupts import Flag
from shardkeep._comm.messages import Identity
from shardkeep._comm.store_client import StoreLost
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._errors import CheckpointError


class SaveRequest(msgspec.Struct, array_like=True):
    """A request, one rank's or all ranks' combined, to save after `passed` steps and perhaps to stop."""

    passed: int = 0
    save: bool = False
    stop: bool = False
    closing: bool = False


class Agreement:
    """One rank's side of the agreement. `channel` serves nothing else, and is None in a process that acts alone."""

    def __init__(
        self, channel: Channel | None, timeout: float, every_seconds: float | None, signalled: Callable[[], bool]
    ) -> None:
        self._channel, self._timeout, self._every = channel, timeout, every_seconds
        self._signalled = signalled
        self._stop_agreed = False
        self._saved_at = time.monotonic()
        self._lock = threading.Lock()
        #: What all ranks did at the last step.
        self.last = SaveRequest()
        self._decided = Flag(True)
        self._agreed: list[SaveRequest] = []
        self._error: CheckpointError | None = None
        self._closing = Flag()
        self._call: Collective | None = None
        self._thread = threading.Thread(target=self._watch, name="shardkeep-agreement", daemon=True)
        if channel:
            self._thread.start()

    def note_save(self) -> None:
        self._saved_at = time.monotonic()

    def at_step(self, passed: int, *, wait: bool = True) -> SaveRequest:
        """Count step number `passed`, unless that has been done, and return what all ranks do at it."""
        while self.last.passed < passed:
            if wait:
                self._decided.wait()
                if self._error:
                    raise self._error
            with self._lock:
                if self._decided.is_set() or not wait:
                    self._count(passed)
        return self.last

    def _count(self, passed: int) -> None:
        if self._channel is None:
            self._adopt(self._request())
        due = [request for request in self._agreed if passed > request.passed]
        later = [request for request in self._agreed if request not in due]
        if due:
            self.note_save()
        self.last, self._agreed = SaveRequest(passed, bool(due), any(request.stop for request in due)), later

    def _request(self) -> SaveRequest:
        keeps_time = self._every is not None and not self._agreed and (not self._channel or self._channel.rank == 0)
        overdue = keeps_time and time.monotonic() - self._saved_at >= (self._every or 0)
        stop = self._signalled() and not self._stop_agreed
        return SaveRequest(self.last.passed, overdue or stop, stop, self._closing.is_set())

    def _adopt(self, request: SaveRequest) -> None:
        if request.save and not request.closing:
            self._agreed.append(request)
            self._stop_agreed |= request.stop

    def _watch(self) -> None:
        channel = self._channel
        assert channel is not None
        try:
            self._agree("start of a Checkpointer", SaveRequest())  # which gives the keys below a fresh epoch
            while not self._agree_when_asked(channel):
                pass
        except (CheckpointError, StoreLost) as error:
            text = f"The ranks can no longer agree on a step to save at: {error}"
            self._error = CheckpointError(text, ranks=getattr(error, "ranks", ()))
        finally:
            self._decided.set()

    def _agree_when_asked(self, channel: Channel) -> bool:
        """Wait until any rank asks, and agree. Returns whether a rank is closing, which ends all agreement."""
        request_key = channel.key(f"request/{channel.calls}")
        while not channel.client.run(lambda store: store.check([request_key]), self._timeout):
            request = self._request()
            if request.save or request.closing:
                channel.client.run(lambda store: store.set(request_key, "1"), self._timeout)
            else:
                self._closing.wait(max(0.05, channel.world_size / 4096))
        with self._lock:
            self._decided.clear()
            request = self._request()
        agreed = self._agree("choice of a step", request)
        if channel.rank == 0:
            channel.garbage.append(request_key)
        with self._lock:
            self._adopt(agreed)
            self._decided.set()
        return agreed.closing

    def _agree(self, operation: str, request: SaveRequest) -> SaveRequest:
        assert self._channel is not None
        self._call = call = StoreCollective(self._channel, Identity(operation), self._timeout)
        with call:
            return call.gather(request, _combine, (SaveRequest, SaveRequest))

    def close(self) -> None:
        self._closing.set()
        with contextlib.suppress(RuntimeError):  # it was never started
            self._thread.join(1.0 + (self._channel.world_size / 2048 if self._channel else 0))
            if self._thread.is_alive() and self._call:
                self._call.interrupt(CheckpointError("Its Checkpointer was closed."))
                self._thread.join(1.0)


def _combine(requests: list[SaveRequest]) -> SaveRequest:
    return SaveRequest(*map(max, zip(*map(msgspec.structs.astuple, distinct(requests)), strict=True)))
