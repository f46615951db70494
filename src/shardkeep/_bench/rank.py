"""A process that runs ranks. Each rank has a thread, and the main thread stays free to answer the supervisor."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

import msgspec

from shardkeep import __version__
from shardkeep._bench import checks, control, page_cache
from shardkeep._bench.control import BEAT, Address, AskStack, Beat, Done, End, Failed, Line, Stack, Step, Wake, Welcome
from shardkeep._bench.settings import Settings
from shardkeep._comm.collective import Collective
from shardkeep._comm.store_client import Store
from shardkeep._errors import CheckpointError, as_checkpoint_error, name_ranks, printable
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

_decode = msgspec.json.Decoder(control.Down).decode


def host_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _on(ranks: Iterable[int]) -> str:
    return f"On {name_ranks(ranks)} (host {host_name()})"


def serve(
    find: Callable[[], Address | None], ranks: list[int], timeout: float, advice: str = "", *, launched: bool = False
) -> None:
    """Run ranks until the job has succeeded. If it fails, end this process: its threads may be stuck for good.

    A supervisor listened before it `launched` this process, so if it refuses the call, it is gone.
    """
    control.allow_many_files()
    deadline, where = time.monotonic() + timeout, "it left no address"
    who = _on(ranks)
    while time.monotonic() < deadline:
        address, refusals = find(), 0
        for host in address.hosts if address else ():
            assert address is not None
            try:
                connection = socket.create_connection((host, address.port), min(5.0, timeout))
            except OSError as error:
                where = f"{host}:{address.port}: {error}"
                refusals += isinstance(error, ConnectionRefusedError)
                continue
            with connection:
                connection.settimeout(timeout)
                line = Line(connection)
                hello = control.Hello(address.token, __version__, ranks, host_name(), os.getpid(), control.pid_space())
                line.send(hello)
                if welcome := _await_welcome(line):
                    connection.settimeout(None)
                    _Process(line, ranks, welcome.settings, address.token).run()
                    return
                where = f"{host}:{address.port} did not take the call"
        if launched and address and refusals == len(address.hosts):
            raise CheckpointError(f"{who}: the supervisor is gone, or behind a firewall ({where}).", ranks=[0])
        time.sleep(0.1)
    raise CheckpointError(f"{who}: no answer from rank 0 in {timeout:g} s ({where}).{advice}", ranks=[0])


def _await_welcome(line: Line) -> Welcome | None:
    """Reads no further than the first line."""
    with contextlib.suppress(OSError, msgspec.DecodeError), line.socket.makefile("rb", buffering=0) as stream:
        if isinstance(message := _decode(stream.readline(1 << 24)), Welcome):
            return message
    return None


class _Process:
    def __init__(self, line: Line, ranks: list[int], settings: Settings, token: str) -> None:
        self.line, self.settings, self.token = line, settings, token
        self.workload = settings.workload()
        self.supervisor = control.peer_of(line.socket)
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
        faulthandler.enable(self.line.socket)
        try:
            self._listen()
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
        for rank in self._ranks.values():
            rank.steps.put(None)
        for thread in threads:
            thread.join()

    def _listen(self) -> None:
        silence = due = 0.0
        with selectors.DefaultSelector() as selector:
            selector.register(self.line.socket, selectors.EVENT_READ)
            while True:
                if time.monotonic() >= due:
                    due = time.monotonic() + min(BEAT, self.settings.timeout / 4)
                    self.line.send(Beat(sum(rank.moved() for rank in self._ranks.values())))
                    # This needs no GIL, so it gives the stacks of a process that cannot even beat.
                    faulthandler.dump_traceback_later(self._timeout, file=self.line.socket)
                wait = max(0.0, due - time.monotonic())
                if not selector.select(wait):
                    silence += wait
                    if silence > self._timeout + 2:
                        self._give_up(f"has been silent for {silence:.0f} s: frozen or cut off")
                    continue
                silence, lines = 0.0, self.line.receive()
                if lines is None:
                    self._give_up("is gone")
                if not all(self._obey(_decode(line)) for line in lines):
                    return

    def _obey(self, message: control.Down) -> bool:
        if isinstance(message, Step):
            if message.action in ("write", "read"):
                self._timeout = self.settings.timeout
            now = time.monotonic()
            for rank in message.ranks:
                self._ranks[rank].forget_progress()
                self._ranks[rank].steps.put((message, now))
        elif isinstance(message, AskStack):
            self.line.send(Stack(printable(_describe_threads())))
        elif isinstance(message, Wake):
            with contextlib.suppress(OSError):
                os.kill(message.pid, signal.SIGCONT)
        elif isinstance(message, End) and message.failed:
            time.sleep(_LINGER)
            os._exit(_FAILED)
        return not isinstance(message, End)

    def _give_up(self, how: str) -> NoReturn:
        who = _on(self._ranks)
        with contextlib.suppress(OSError):
            print(f"Error: {who}: rank 0's supervisor, at {self.supervisor}, {how}.", file=sys.stderr, flush=True)
        os._exit(_FAILED)


class _Rank:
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
        line = self._process.line
        while order := self.steps.get():
            try:
                line.send(Done(self._rank, msgspec.Raw(msgspec.json.encode(self._do(*order)))))
            except BaseException as caught:
                error = as_checkpoint_error(caught)
                message = str(error) if error.ranks else f"{_on([self._rank])}: {error}"
                line.send(Failed(type(error).__name__, printable(message), error.ranks or [self._rank]))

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
        """Gives the Store's port, once this process has one."""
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
                # The manifest goes first, so that what an interruption leaves does not look whole.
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
    """The other threads' stacks. Equal ones are given once, and those that only wait come last."""
    own = threading.get_ident()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    counts: Counter[tuple[bool, str]] = Counter()
    first: dict[tuple[bool, str], str] = {}
    for ident, top in sys._current_frames().items():
        if ident != own:
            frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(top)]
            shown = [each for each in frames if os.path.basename(each[0].co_filename) != "threading.py"][:_STACK_DEPTH]
            text = "".join(f'  File "{code.co_filename}", line {line} in {code.co_name}\n' for code, line in shown)
            key = (top.f_code.co_name in _WAITING, text)
            counts[key] += 1
            first.setdefault(key, names.get(ident, str(ident)))
    parts = []
    for key in sorted(counts, key=lambda key: (key[0], counts[key]))[:_MOST_THREADS]:
        more = f" and {counts[key] - 1} more" if counts[key] > 1 else ""
        parts.append(f"Thread {first[key]}{more} (most recent call first):\n{key[1]}")
    return "".join(parts).rstrip()
