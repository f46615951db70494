"""A process that runs ranks. Each rank has a thread, and the main thread stays free to answer the supervisor."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

import msgspec

from shardkeep import __version__
from shardkeep._bench import checks, control, page_cache
from shardkeep._bench.control import (
    HEARTBEAT_INTERVAL,
    Address,
    AskStack,
    Connection,
    Done,
    End,
    Failed,
    Heartbeat,
    Hello,
    Stack,
    Step,
    Wake,
    Welcome,
)
from shardkeep._bench.settings import Settings
from shardkeep._comm.collective import Collective
from shardkeep._comm.store_client import Store
from shardkeep._errors import CheckpointError, as_checkpoint_error, name_ranks
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import directory_at

if TYPE_CHECKING:
    from shardkeep._bench.transfers import Transfers

_LINGER = 1.0  # a launcher ends all ranks when the first fails, and rank 0 has yet to say why
_FAILED = 2
_STACK_DEPTH = 8
_MOST_THREADS = 6
# A thread whose innermost frame is one of these waits for another thread, which is the one of interest.
_WAITING = {"wait", "_wait_for_tstate_lock", "join", "_serve", "work"}


def host_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _on(ranks: Iterable[int]) -> str:
    return f"On {name_ranks(ranks)} (host {host_name()})"


def serve(
    find: Callable[[], Address | None], ranks: range, timeout: float, advice: str = "", *, launched: bool = False
) -> None:
    """Connect to the supervisor, and run `ranks` until the job has succeeded.

    If the job fails, the process exits, since its threads may be stuck for good. `launched` says that the supervisor
    started this process. It was listening by then, so a refused connection means that it is gone.
    """
    control.allow_many_files()
    deadline, why = time.monotonic() + timeout, "it left no address"
    while time.monotonic() < deadline:
        if address := find():
            refusals = 0
            for host in address.hosts:
                try:
                    connected = socket.create_connection((host, address.port), min(5.0, timeout))
                except OSError as error:
                    why = f"{host}:{address.port}: {error}"
                    refusals += isinstance(error, ConnectionRefusedError)
                    continue
                if _join(connected, address.token, ranks, timeout):
                    return
                why = f"{host}:{address.port} did not admit this process"
            if launched and refusals == len(address.hosts):
                raise CheckpointError(f"{_on(ranks)}: the supervisor is gone, or behind a firewall ({why}).", ranks=[0])
        time.sleep(0.1)
    raise CheckpointError(f"{_on(ranks)}: no answer from rank 0 in {timeout:g} s ({why}).{advice}", ranks=[0])


def _join(connected: socket.socket, token: str, ranks: range, timeout: float) -> bool:
    """Run the ranks if the supervisor admits this process, and return whether it did."""
    with contextlib.closing(Connection(connected, control.ToRanks)) as connection:
        connection.set_timeout(timeout)
        connection.send(Hello(token, __version__, ranks[0], len(ranks), host_name(), os.getpid(), control.pid_space()))
        if not isinstance(welcome := connection.receive(), Welcome):
            return False
        _Process(connection, ranks, welcome.settings, token).run()
        return True


class _Process:
    """The main thread, which passes steps to the ranks and answers the supervisor."""

    def __init__(self, connection: Connection, ranks: range, settings: Settings, token: str) -> None:
        self.connection, self.settings, self.token = connection, settings, token
        self.workload = settings.workload()
        self.supervisor = connection.peer
        self.lock = threading.Lock()
        self.store: Store = None
        self._ranks = {rank: _Rank(self, rank) for rank in ranks}
        self._timeout = settings.import_timeout

    def run(self) -> None:
        threads = [
            threading.Thread(target=rank.work, name=f"rank-{number}", daemon=True)
            for number, rank in self._ranks.items()
        ]
        for thread in threads:
            thread.start()
        faulthandler.enable(self.connection.socket)
        try:
            self._follow_supervisor()
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
        for rank in self._ranks.values():
            rank.steps.put(None)
        for thread in threads:
            thread.join()

    def _follow_supervisor(self) -> None:
        for message in self._messages():
            match message:
                case Step() as step:
                    if step.action in ("write", "read"):
                        self._timeout = self.settings.timeout
                    now = time.monotonic()
                    for rank in step.ranks:
                        self._ranks[rank].forget_progress()
                        self._ranks[rank].steps.put((step, now))
                case AskStack():
                    self.connection.send(Stack(_describe_threads()))
                case Wake(pid):
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGCONT)
                case End(failed=True):
                    time.sleep(_LINGER)
                    os._exit(_FAILED)
                case End():
                    return
                case None:
                    self._give_up("is gone")

    def _messages(self) -> Iterator[object]:
        """Yield the supervisor's messages, and send heartbeats meanwhile."""
        silence = due = 0.0
        while silence <= self._timeout + 2:
            if time.monotonic() >= due:
                due = time.monotonic() + min(HEARTBEAT_INTERVAL, self.settings.timeout / 4)
                self.connection.send(Heartbeat(sum(rank.moved() for rank in self._ranks.values())))
                # This timer needs no GIL, so it dumps the stacks of a process that cannot even send heartbeats.
                faulthandler.dump_traceback_later(self._timeout, file=self.connection.socket)
            wait = max(0.0, due - time.monotonic())
            silence = 0.0 if self.connection.poll(wait) else silence + wait
            # All are read first, so that a process that was stopped reports its stacks before a queued step runs.
            yield from self.connection.receive_all()
        self._give_up(f"has been silent for {silence:.0f} s: frozen or cut off")

    def _give_up(self, how: str) -> NoReturn:
        who = _on(self._ranks)
        with contextlib.suppress(OSError):
            print(f"Error: {who}: rank 0's supervisor, at {self.supervisor}, {how}.", file=sys.stderr, flush=True)
        os._exit(_FAILED)


class _Rank:
    """One rank's thread, which runs the steps in its queue."""

    def __init__(self, process: _Process, rank: int) -> None:
        self._process, self._rank, self._settings = process, rank, process.settings
        self._transfers: Transfers | None = None
        self.steps: SimpleQueue[tuple[Step, float] | None] = SimpleQueue()

    def moved(self) -> int:
        return self._transfers.moved() if self._transfers else 0

    def forget_progress(self) -> None:
        if self._transfers:
            self._transfers.moved = lambda: 0

    def work(self) -> None:
        connection = self._process.connection
        while queued := self.steps.get():
            try:
                connection.send(Done(self._rank, msgspec.Raw(msgspec.json.encode(self._do(*queued)))))
            except BaseException as caught:
                error = as_checkpoint_error(caught)
                message = str(error) if error.ranks else f"{_on([self._rank])}: {error}"
                connection.send(Failed(type(error).__name__, message, error.ranks or [self._rank]))

    def _do(self, step: Step, started: float) -> object:
        if step.action in ("prepare", "connect"):
            return self._set_up(step)
        folder = directory_at(self._settings.folder, None, self._settings.timeout)
        if step.action in ("write", "read"):
            assert self._transfers is not None
            transfer = self._transfers.write if step.action == "write" else self._transfers.read
            return transfer(folder.child(checks.checkpoint_name(step.checkpoint)), step.checkpoint, started)
        with Collective(step.action, self._settings.timeout) as call:
            doing = f"working in {folder.location} ({step.action})"
            return call.run(lambda: self._work_in(folder, step), doing)

    def _set_up(self, step: Step) -> int:
        """Serve or reach the engine's Store, and return its port, or 0 if this process has no Store yet."""
        process, timeout = self._process, self._settings.import_timeout
        with process.lock:
            from shardkeep._bench import transfers

            if step.action == "prepare" and self._rank == 0:
                process.store = transfers.serve_store(control.is_loopback(step.host), timeout)
            if step.action == "connect":
                if process.store is None:
                    process.store = transfers.reach_store(step.host or process.supervisor, step.port, timeout)
                parts = process.workload.parts(self._rank)
                self._transfers = transfers.Transfers(self._settings, self._rank, parts, host_name(), process.store)
            return 0 if process.store is None else int(process.store.port)

    def _work_in(self, folder: Directory, step: Step) -> object:
        mark = f".bench-mark-{self._process.token[:8]}-{{}}".format
        if step.action == "mark":
            folder.make()
            folder.publish(mark(self._rank), b"\n", durable=False)
        elif step.action == "unmark":
            folder.remove_file(mark(self._rank))
        elif step.action == "survey":
            found = checks.survey(self._settings, folder)
            seen = (rank for rank in step.numbers if folder.size(mark(rank)) is not None)
            found.directory = next(seen, 0 if folder.is_object_store else self._rank)
            return found
        elif step.action == "remove":
            for name in map(checks.checkpoint_name, step.numbers):
                # The manifest is deleted first, so that a half-removed checkpoint does not look committed.
                for entry in sorted(folder.names(name), key=lambda entry: not entry.endswith(".json")):
                    folder.empty(f"{name}/{entry}")
                    folder.remove(f"{name}/{entry}")
                folder.remove(name)
        else:
            top = folder.path(checks.checkpoint_name(step.checkpoint))
            paths = sorted(os.path.join(below, name) for below, _, names in os.walk(top) for name in names)
            return page_cache.evict(paths[step.numbers.index(self._rank) :: len(step.numbers)])
        return None


def _describe_threads() -> str:
    """Return the other threads' stacks for an error message. Equal stacks appear once, and idle threads last."""
    own = threading.get_ident()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    counts: Counter[tuple[bool, str]] = Counter()
    first: dict[tuple[bool, str], str] = {}
    for ident, top in sys._current_frames().items():
        if ident != own:
            frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(top)]
            shown = [each for each in frames if os.path.basename(each[0].co_filename) != "threading.py"][:_STACK_DEPTH]
            # `repr` escapes a path that is not UTF-8.
            text = "".join(
                f'  File "{repr(code.co_filename)[1:-1]}", line {n} in {code.co_name}\n' for code, n in shown
            )
            key = (top.f_code.co_name in _WAITING, text)
            counts[key] += 1
            first.setdefault(key, names.get(ident, str(ident)))
    parts = []
    for key in sorted(counts, key=lambda key: (key[0], counts[key]))[:_MOST_THREADS]:
        more = f" and {counts[key] - 1} more" if counts[key] > 1 else ""
        parts.append(f"Thread {first[key]}{more} (most recent call first):\n{key[1]}")
    return "".join(parts).rstrip()
