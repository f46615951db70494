"""One collective call, as a series of rounds. This base class is the call of a process that acts alone."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, TypeVar

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError, as_checkpoint_error
from shardkeep._progress import Progress

T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0
_GRACE = 0.5  # seconds that work gets to notice that its call has failed


@dataclass
class Reply:
    """The coordinator's answer in a round: something for all, and named parts for the ranks that ask.

    A part for one rank alone is best named by its number.
    """

    common: bytes = b""
    parts: dict[str, bytes] = field(default_factory=dict)


#: Runs on the coordinator, given each rank's blobs. An error that it raises is raised on every rank.
Decide = Callable[[list[Sequence[bytes]]], Reply]


class Collective:
    """Use it as a context manager: whatever is raised inside becomes the same `CheckpointError` on every rank.

    The calling thread never blocks on storage. It hands work to `run`, and watches over it and the other ranks.
    """

    rank = 0
    world_size = 1

    def __init__(self, operation: str, timeout: float) -> None:
        self.operation, self.timeout = operation, timeout
        self.host = socket.gethostname()
        #: Rounds known to have succeeded. After a failure this is final if `settled`, and a lower bound if not.
        self.rounds = 0
        self.settled = True
        #: What `rounds` is once the vote has passed. None until this rank votes.
        self.commit_round: int | None = None
        self.progress = Progress()
        #: What a call leaves for this rank's next ones with the same group.
        self.kept: dict[str, Any] = {}
        self._interruption: CheckpointError | None = None
        self._wake = threading.Event()
        self._poll_interval = 0.1  # seconds between looks at work that is under way
        self._parts: dict[str, bytes] = {}

    def __enter__(self) -> Collective:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.progress.stopped = True
        if isinstance(error, Exception) and not isinstance(error, CheckpointError):
            raise as_checkpoint_error(error) from error

    def global_rank(self, rank: int) -> int:
        """A member's rank in the whole job."""
        return rank

    def exchange(self, blobs: Sequence[bytes] = (), decide: Decide | None = None, *, memo: str = "") -> bytes:
        """One round: send `blobs` to the coordinator, wait for all ranks, and give the reply's common part.

        Equal blobs travel once. With `memo`, so do blobs that are unchanged since the last round of that name.
        """
        self._check_interruption()
        reply = decide([blobs]) if decide else Reply()
        self._parts = reply.parts
        self.rounds += 1
        return reply.common

    def vote(self, blobs: Sequence[bytes], decide: Decide) -> bytes:
        """The round that decides a commit. An interruption either makes it fail on all ranks, or comes too late."""
        self._check_interruption()
        self.commit_round = self.rounds + 1
        return self.exchange(blobs, decide)

    def parts(self, *names: str) -> list[bytes]:
        """Parts of the last round's reply."""
        return [self._parts[name] for name in names]

    def run(self, work: Callable[[], T], doing: str) -> T:
        """Give `work()`, which runs on another thread and must call `progress.tick` at least once a `timeout`."""
        future: Future[T] = Future()

        def target(future: Future[T]) -> None:
            try:
                with progress.reporting_to(self.progress):
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=target, args=(future,), name="shardkeep-work", daemon=True).start()
        ticks, since = self.progress.ticks, time.monotonic()
        try:
            while not wait([future], self._poll_interval).done:
                self._check_interruption()
                moved = self.progress.ticks != ticks or self.progress.is_waiting
                if moved:
                    ticks, since = self.progress.ticks, time.monotonic()
                elif time.monotonic() - since > self.timeout:
                    raise CheckpointError(f"No progress in {self.timeout:g} s while {doing}. Is the storage stalled?")
                self._while_working(moved)
        except BaseException:
            self.progress.stopped = True
            wait([future], _GRACE)
            raise
        try:
            return future.result()
        finally:
            del future  # a raised error would otherwise hold this frame, and the tensors in it, in a cycle

    def interrupt(self, error: CheckpointError) -> None:
        """From any thread: make the call fail with `error` at its next wait."""
        self._interruption = error
        self._wake.set()

    def _check_interruption(self) -> None:
        if self.commit_round is not None:
            self._wake.clear()
        elif self._interruption is not None:
            error, self._interruption = self._interruption, None
            self._wake.clear()
            raise error

    def _while_working(self, moved: bool) -> None:
        """Called a few times a second during `run`."""
