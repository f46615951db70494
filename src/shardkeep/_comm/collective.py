"""A collective: one call that all ranks make together, as a series of rounds that rank 0 decides."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, Protocol, TypeVar, overload

import msgspec

from shardkeep import _progress as progress
from shardkeep._comm import clock
from shardkeep._comm.interrupts import Flag, is_interrupt
from shardkeep._core import gc_pause
from shardkeep._errors import CheckpointError, as_checkpoint_error

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_TIMEOUT = 300.0
_GRACE = 0.5  # seconds that work gets to notice that its collective has failed


@dataclass
class Reply(Generic[R]):
    """A decision with parts, which a rank fetches with `Collective.part`. One rank's part is named by its number."""

    common: R
    parts: Mapping[Any, object]


#: The type of the values that a round gathers, and that of its result.
Types = tuple[Any, Any]
#: A decision in bytes: the common value, and the parts by name.
Encoded = tuple[bytes, dict[str, bytes]]
#: Makes a decision from the blobs of each rank.
Decide = Callable[[list[Sequence[bytes]]], Encoded]


class NoThread(CheckpointError):
    """The thread for a piece of work could not be started."""


class _Closable(Protocol):
    def close(self) -> object: ...


C = TypeVar("C", bound=_Closable)


class Collective:
    """The collective of a process that acts alone. `StoreCollective` extends it to many ranks.

    Use it as a context manager: whatever is raised inside becomes the same `CheckpointError` on every rank. The
    calling thread never blocks on storage. It hands such work to `run`, and watches the work and the other ranks.
    """

    rank = 0
    world_size = 1

    def __init__(self, operation: str, timeout: float) -> None:
        self.operation, self.timeout = operation, timeout
        self.host = socket.gethostname()
        self.progress = progress.Progress()
        #: The rounds that are known to have succeeded. After a failure this is a lower bound, unless `settled`.
        self.rounds = 0
        self.settled = True
        #: What `rounds` is once the vote has passed. It is None until this rank votes.
        self.commit_round: int | None = None
        #: What this rank keeps for its later collectives with the same group.
        self.cache: dict[str, Any] = {}
        #: "abort" or "interrupt" if a rank has ended the collective in that way, and not by failing.
        self.reason = ""
        self._interruption: CheckpointError | None = None
        self._has_left = False
        self._wake = Flag()
        self._poll_interval = 0.1
        self._parts: dict[str, bytes] = {}
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Collective:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.progress.stopped = True
        try:
            self._leave(error)
        except CheckpointError:
            self._has_left = True
            raise
        else:
            self._has_left = True
        finally:
            self._resources.close()

    def abandon(self, error: BaseException) -> None:
        """Leave with `error`, if an interrupt came before the `with` block or cut its exit short."""
        if not self._has_left:
            with contextlib.suppress(CheckpointError):
                self.__exit__(None, error, None)
        self._resources.close()

    def closing(self, resource: C) -> C:
        """Close `resource` once this rank has left the collective. Until then, other ranks may depend on it."""
        self._resources.callback(resource.close)
        return resource

    def global_rank(self, rank: int) -> int:
        """Return a member's rank in the whole job."""
        return rank

    @overload
    def gather(
        self, value: T, decide: Callable[[list[T]], Reply[R]], types: Types, *, split: bool = ..., cache_as: str = ...
    ) -> R: ...

    @overload
    def gather(
        self, value: T, decide: Callable[[list[T]], R], types: Types, *, split: bool = ..., cache_as: str = ...
    ) -> R: ...

    def gather(
        self,
        value: T,
        decide: Callable[[list[T]], R | Reply[R]],
        types: Types,
        *,
        split: bool = False,
        cache_as: str = "",
    ) -> R:
        """Send `value` to rank 0, which calls `decide` with the values in rank order, and return its result.

        `types` are those of the value and the result. Equal values travel once and reach `decide` as one object, which
        it must not change. An error that `decide` raises is raised on every rank.

        With `split`, the value is a named tuple, and this holds for each of its fields. With `cache_as`, a large value
        or field is not sent again if it is unchanged since the last round of that name.
        """
        sent, returned = types
        kinds = _field_types(sent) if split else [sent]
        fields = typing.cast(Iterable[object], value) if split else [value]

        @gc_pause.paused()
        def on_rank0(blobs: list[Sequence[bytes]]) -> Encoded:
            columns = map(_decode_all, zip(*blobs, strict=True), kinds)
            result = decide(list(map(sent._make, zip(*columns, strict=True))) if split else next(columns))
            common, parts = (result.common, result.parts) if isinstance(result, Reply) else (result, {})
            return _encode(common), {str(name): _encode(part) for name, part in parts.items()}

        decision: R = _decode(self.exchange(list(map(_encode, fields)), on_rank0, cache_as=cache_as), returned)
        return decision

    def vote(self, value: T, decide: Callable[[list[T]], Reply[R]], types: Types) -> R:
        """The `gather` that decides a commit. An interruption either makes it fail on all ranks, or comes too late."""
        self._check_interruption()
        self.commit_round = self.rounds + 1
        return self.gather(value, decide, types)

    def part(self, name: int | str, kind: type[T]) -> T:
        """Return a part of the last round's `Reply`."""
        part: T = _decode(self._fetch_part(str(name)), kind)
        return part

    def broadcast(self, value: T | None, kind: type[T], source: int = 0, *, receive: bool = True) -> T | None:
        """Return the value of rank `source`. With `receive=False`, a rank skips the transfer and gets None."""
        blobs = [_encode(value)] if self.rank == source else []
        self.exchange(blobs, lambda blobs: (b"", {"value": blobs[source][0]}))
        return self.part("value", kind) if receive else None

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.exchange()

    def exchange(self, blobs: Sequence[bytes] = (), decide: Decide | None = None, *, cache_as: str = "") -> bytes:
        """Run one round in bytes. Subclasses implement this, and everything else uses the typed methods above."""
        self._check_interruption()
        common, self._parts = decide([blobs]) if decide else (b"", {})
        self.rounds += 1
        return common

    def run(self, work: Callable[[], T], doing: str) -> T:
        """Return `work()`, which runs on another thread and must call `progress.tick` at least once a timeout."""
        future: Future[T] = Future()
        done = Flag()

        def target(future: Future[T]) -> None:
            try:
                with progress.reporting_to(self.progress):
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            done.set()

        thread = threading.Thread(target=target, args=(future,), name="shardkeep-work", daemon=True)
        ticks, since = self.progress.ticks, clock.now()
        try:
            try:
                thread.start()
            except RuntimeError as error:  # at a limit on threads, or while Python ends
                done.set()
                raise NoThread(f"RuntimeError: {error}") from error
            while not clock.wait(done, self._poll_interval):
                self._check_interruption()
                moved = self.progress.ticks != ticks or self.progress.is_waiting
                if moved:
                    ticks, since = self.progress.ticks, clock.now()
                elif clock.now() - since > self.timeout:
                    cause = self.progress.stall_cause
                    raise CheckpointError(f"No progress in {self.timeout:g} s while {doing}. {cause}")
                self._while_working(moved)
        except BaseException:
            self.progress.stopped = True
            clock.wait(done, _GRACE)
            raise
        try:
            return future.result()
        finally:
            del future  # a raised error would otherwise hold this frame, and the tensors in it, in a cycle

    def interrupt(self, error: CheckpointError, reason: str = "") -> None:
        """Make the collective fail with `error` at its next wait. Any thread may call this."""
        self._interruption, self.reason = error, reason
        self._wake.set()

    def _leave(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not (isinstance(error, CheckpointError) or is_interrupt(error)):
            raise as_checkpoint_error(error) from error

    def _fetch_part(self, name: str) -> bytes:
        return self._parts[name]

    def _check_interruption(self) -> None:
        if self.commit_round is not None:
            self._wake.clear()
        elif self._interruption is not None:
            error, self._interruption = self._interruption, None
            self._wake.clear()
            raise error

    def _while_working(self, moved: bool) -> None:
        """Called a few times a second during `run`."""


def run_alone(operation: str, work: Callable[[], T], doing: str, timeout: float = DEFAULT_TIMEOUT) -> T:
    """Return `work()`, run in this process alone and with a timeout on its progress."""
    with Collective(operation, timeout) as call:
        return call.run(work, doing)


def run_alone_or_here(operation: str, work: Callable[[], T], doing: str, timeout: float) -> T:
    """As `run_alone`, for work that is worth doing with no timeout if the process cannot start a thread."""
    with contextlib.suppress(NoThread):
        return run_alone(operation, work, doing, timeout)
    return work()


def distinct(values: Iterable[T]) -> list[T]:
    """Return the different values that a `gather` brought. Thousands of ranks usually send only a few."""
    return list({id(value): value for value in values}.values())


def ranks_by_value(values: Iterable[T]) -> list[tuple[T, list[int]]]:
    """Return each different value that a `gather` brought, with the ranks that sent it."""
    found: dict[int, tuple[T, list[int]]] = {}
    for rank, value in enumerate(values):
        found.setdefault(id(value), (value, []))[1].append(rank)
    return list(found.values())


def _encode(value: object) -> bytes:
    """Encode a value as msgpack. Bytes travel as they are, so their declared type must be `bytes`, and not a union."""
    return value if isinstance(value, bytes) else msgspec.msgpack.encode(value)


def _decode(blob: bytes, kind: Any) -> Any:
    return blob if kind is bytes else msgspec.msgpack.decode(blob, type=kind)


def _decode_all(blobs: Sequence[bytes], kind: Any) -> list[Any]:
    values = {blob: _decode(blob, kind) for blob in set(blobs)}
    return list(map(values.__getitem__, blobs))


@functools.cache
def _field_types(kind: Any) -> list[Any]:
    return list(typing.get_type_hints(kind).values())
