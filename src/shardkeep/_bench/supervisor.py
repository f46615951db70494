"""Give the ranks their steps, show how far they are, and name the one that dies or stalls."""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import signal
import socket
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from shardkeep import __version__
from shardkeep._bench import control
from shardkeep._bench.checks import amount
from shardkeep._bench.control import BEAT, AskStack, Beat, Done, End, Failed, Hello, Line, Stack, Step, Wake, Welcome
from shardkeep._bench.launching import Launch
from shardkeep._bench.settings import Settings
from shardkeep._errors import ERROR_TYPES, CheckpointError, name_ranks, some

T = TypeVar("T")

_TICK = 0.1
_STACK_WAIT = 1.5
_MOST_STACKS = 3
_MOST_TEXT = 1 << 20  # from a caller that has not said hello, or of faulthandler's

_decode = msgspec.json.Decoder(control.Up).decode


class _Member:
    """A process that has called."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.hello: Hello | None = None
        self.ranks: list[int] = []
        self.silence = 0.0
        self.moved = 0
        self.dump = ""
        self.stack = ""


class Supervisor:
    def __init__(self, settings: Settings, server: socket.socket, token: str, show: Callable[[str], None]) -> None:
        self._settings, self._server, self._token, self._show = settings, server, token, show
        self._selector = selectors.DefaultSelector()
        self._selector.register(server, selectors.EVENT_READ)
        self._members: dict[int, _Member] = {}
        self._answers: dict[int, msgspec.Raw] = {}
        self._failures: list[Failed] = []
        self._dead: list[_Member] = []
        self._phase = "starting"
        self._clock = self._pinged = time.monotonic()
        self.launch: Launch | None = None
        #: The seconds for which a process may be silent.
        self.patience = settings.timeout
        #: Set by a signal handler.
        self.terminated = False

    @property
    def hosts(self) -> list[str]:
        return [self._hello(rank).host for rank in range(self._settings.processes)]

    def address_of(self, rank: int) -> str:
        """Where others reach a rank, or "" if that is where they reach the supervisor."""
        return "" if self._hello(rank).space == control.pid_space() else control.peer_of(self._line(rank).socket)

    def _hello(self, rank: int) -> Hello:
        hello = self._members[rank].hello
        assert hello is not None
        return hello

    def _line(self, rank: int) -> Line:
        return self._members[rank].line

    def gather(self, patience: float, advice: str) -> None:
        everyone = range(self._settings.processes)

        def absent() -> list[int]:
            return [rank for rank in everyone if rank not in self._members]

        if not self._wait("starting the ranks", absent, lambda waited: waited > patience):
            asked = self._settings.placement() if self._settings.hosts else []
            where = f" (host {some(dict.fromkeys(asked[rank] for rank in absent()), 4)})" if asked else ""
            raise self._error(
                f"No answer from {name_ranks(absent())}{where} within {patience:g} s. {len(self._members)} of "
                f"{len(everyone)} ranks answered.{advice}",
                absent(),
            )
        self._selector.unregister(self._server)

    def step(self, phase: str, steps: Sequence[Step], kind: type[T], *, total: int = 0, limit: float = 0) -> list[T]:
        """Give the answers in the order of the ranks. `total` is the bytes to move, and `limit` the most seconds."""
        self._answers = {}
        ranks = [rank for step in steps for rank in step.ranks]
        for member in self._members.values():
            member.moved = 0
        for step in steps:
            shares: dict[_Member, list[int]] = {}
            for rank in step.ranks:
                shares.setdefault(self._members[rank], []).append(rank)
            for member, share in shares.items():
                member.line.send(msgspec.structs.replace(step, ranks=share))
        ended: list[float] = []

        def pending() -> list[int]:
            return [rank for rank in ranks if rank not in self._answers]

        def overdue(waited: float) -> bool:
            if total and self._answers:  # the engine has let go of the ranks, and no longer watches them
                ended.append(waited)
            return bool(limit and waited > limit) or bool(ended and waited - ended[0] > 2 * self.patience)

        if not self._wait(phase, pending, overdue, total):
            raise self._error(f"{self._name(pending())} did not finish {phase} in time.", pending())
        return [msgspec.json.decode(self._answers[rank], type=kind) for rank in ranks]

    def pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._listen(min(_TICK, seconds))
            self._check()

    def end(self, failed: bool) -> None:
        for member in set(self._members.values()):
            member.line.send(End(failed))
        # A close with unread beats would reset the line, and could take the last message with it.
        until = time.monotonic() + (0.1 if failed else 5.0)
        while time.monotonic() < until and set(self._members.values()).difference(self._dead):
            self._listen(0.02, ping=False)
        if self.launch:
            self.launch.end(0.0 if failed else 10.0)
        for key in list(self._selector.get_map().values()):
            if key.data:
                key.data.line.socket.close()
        self._selector.close()

    def _wait(
        self, phase: str, pending: Callable[[], list[int]], overdue: Callable[[float], bool], total: int = 0
    ) -> bool:
        self._phase = phase
        started, due = time.monotonic(), 1.0
        while pending():
            self._listen(_TICK)
            self._check()
            waited = time.monotonic() - started
            if pending() and overdue(waited):
                return False
            if waited >= due and pending():
                due = waited + (1.0 if waited < 5 else 5.0)
                self._show(f"{phase}: {self._progress(pending(), total, waited)}")
        return True

    def _progress(self, pending: list[int], total: int, waited: float) -> str:
        members = set(self._members.values())
        quiet = [rank for member in members if member.silence > 4 * BEAT for rank in member.ranks]
        silent = f"; nothing heard from {name_ranks(quiet)}" if quiet else ""
        if not total:
            return f"waiting for {name_ranks(pending)}, {waited:.0f} s{silent}"
        moved = sum(member.moved for member in members)
        return f"{moved / total:.0%} of {amount(total)}, {amount(moved / waited)}/s, {waited:.0f} s{silent}"

    def _listen(self, wait: float, ping: bool = True) -> None:
        events = self._selector.select(wait)
        now = time.monotonic()
        passed, self._clock = min(now - self._clock, 1.0), now  # if this process was stopped, no rank is to blame
        members = set(self._members.values())
        for member in members:
            member.silence += passed
        if ping and now - self._pinged > BEAT:
            self._pinged = now
            for member in members:
                if member.silence < 60 * BEAT:  # or the line would fill up
                    member.line.send(Beat())
        for key, _ in events:
            if key.data:
                self._receive(key.data)
                continue
            with contextlib.suppress(ConnectionError):
                connection, _ = self._server.accept()
                connection.settimeout(5.0)
                self._selector.register(connection, selectors.EVENT_READ, _Member(Line(connection)))

    def _receive(self, member: _Member) -> None:
        lines = member.line.receive()
        sound = lines is not None and (member.hello is not None or len(member.line.unread) < _MOST_TEXT)
        for line in lines or ():
            sound = sound and self._take(member, line)
        if not sound:
            self._selector.unregister(member.line.socket)
            member.line.socket.close()
            if member.hello:
                self._dead.append(member)

    def _take(self, member: _Member, line: bytes) -> bool:
        try:
            message = _decode(line)
        except ValueError:
            member.dump = (member.dump + line.decode(errors="replace") + "\n")[:_MOST_TEXT]
            return member.hello is not None
        if member.hello is None:
            return isinstance(message, Hello) and self._admit(member, message)
        member.silence = 0.0
        if isinstance(message, Beat):
            member.moved = message.moved
        elif isinstance(message, Done):
            self._answers[message.rank] = message.answer
        elif isinstance(message, Failed):
            self._failures.append(message)
        elif isinstance(message, Stack):
            member.stack = message.text
        return True

    def _admit(self, member: _Member, hello: Hello) -> bool:
        if not secrets.compare_digest(hello.token.encode(), self._token.encode()):
            return False
        fault = ""
        if hello.version != __version__:
            fault = f"runs shardkeep {hello.version}, and rank 0 runs {__version__}"
        elif any(rank in self._members or not 0 <= rank < self._settings.processes for rank in hello.ranks):
            fault = f"was started twice, or is not one of {self._settings.processes} ranks"
        if fault:
            self._failures.append(Failed("", f"On host {hello.host}, {name_ranks(hello.ranks)} {fault}.", []))
            return False
        member.hello, member.ranks = hello, hello.ranks
        self._members |= dict.fromkeys(hello.ranks, member)
        member.line.send(Welcome(self._settings))
        return True

    def _silent(self, seconds: float) -> list[int]:
        return [rank for rank, member in self._members.items() if member.silence > seconds]

    def _check(self) -> None:
        status = self.launch.status() if self.launch else None
        if not (self._dead or self._failures or self.terminated or status is not None or self._silent(self.patience)):
            return
        # One fault causes others, and word of those can come first.
        silent = self._silent(self.patience if self._dead else max(self.patience / 2, 4 * BEAT))
        silent = silent or self._silent(self.patience)
        until = time.monotonic() + 2 * _TICK
        while time.monotonic() < until:
            self._listen(_TICK / 2)
        if self._dead:
            ranks = self._dead[0].ranks
            raise self._error(f"{self._name(ranks)} died while {self._phase}.", ranks)
        if silent:
            seconds = self._members[silent[0]].silence
            raise self._error(
                f"{self._name(silent)} gave no sign of life for {seconds:.0f} s while {self._phase}: frozen or cut "
                "off.",
                silent,
            )
        if self._failures:
            failure = self._failures[0]
            kind = ERROR_TYPES.get(failure.kind, CheckpointError)
            if "progress" in failure.message or "did not call" in failure.message:
                raise self._error(failure.message, failure.ranks)
            raise kind(failure.message, ranks=failure.ranks)
        if self.terminated or not self.launch:
            raise CheckpointError(f"Ended by a signal while {self._phase}.")
        raise self._error(f"{self.launch.name} ended with status {status} while {self._phase}.", [])

    def _name(self, ranks: Iterable[int]) -> str:
        ranks = sorted(ranks)
        hellos = [self._hello(rank) for rank in ranks]
        pids = {hello.pid for hello in hellos}
        process = f", pid {hellos[0].pid}" if len(pids) == 1 else ""
        return f"{name_ranks(ranks).capitalize()} (host {some(dict.fromkeys(h.host for h in hellos), 4)}{process})"

    def _error(self, message: str, ranks: Sequence[int]) -> CheckpointError:
        """With the stacks of the first few of the ranks, and with what the launcher printed."""
        members = list(dict.fromkeys(self._members[rank] for rank in ranks if rank in self._members))
        for member in members:
            if member not in self._dead:
                member.line.send(AskStack())
                self._wake(member)
        members = members[:_MOST_STACKS]
        until = time.monotonic() + _STACK_WAIT
        while time.monotonic() < until and not all(member.stack or member in self._dead for member in members):
            self._listen(_TICK)
        parts = [message]
        for member in members:
            if text := member.stack or "\n".join(member.dump.strip().splitlines()[:80]):
                parts.append(f"Stack of {name_ranks(member.ranks)}:\n{textwrap.indent(text, '  ')}")
        if self.launch and (output := self.launch.output()):
            parts.append(f"Output of the launch:\n{textwrap.indent(output, '  ')}")
        return CheckpointError("\n".join(parts), ranks=ranks)

    def _wake(self, member: _Member) -> None:
        """A stopped process can neither give its stack nor end itself. Its line is open, so the pid is its own."""
        assert member.hello is not None
        if member.hello.space == control.pid_space():
            with contextlib.suppress(OSError):
                os.kill(member.hello.pid, signal.SIGCONT)
            return
        near = [each for each in self._members.values() if each.hello and each.hello.space == member.hello.space]
        min(near, key=lambda each: each.silence).line.send(Wake(member.hello.pid))
