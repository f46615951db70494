"""The supervisor sends steps to the ranks, shows their progress, and names a rank that dies or stalls."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from shardkeep._bench import control
from shardkeep._bench.control import HEARTBEAT_INTERVAL, AskStack, End, Step, Wake
from shardkeep._bench.control_server import ControlServer, Member
from shardkeep._bench.launch import Launch
from shardkeep._bench.settings import Settings
from shardkeep._bench.sizing import amount
from shardkeep._errors import ERROR_TYPES, CheckpointError, name_ranks, some

T = TypeVar("T")

_TICK = 0.1
_STACK_WAIT = 1.5
_MOST_STACKS = 3
_STALLS = ("No progress in", "made no progress", "did not call")  # the engine's failures that a stack explains


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket, token: str, show: Callable[[str], None]) -> None:
        self._settings, self._show = settings, show
        self._server = ControlServer(settings, listener, token)
        self._by_rank = self._server.by_rank
        self._phase = "starting"
        self.launch: Launch | None = None
        #: The seconds for which a process may be silent.
        self.timeout = settings.import_timeout
        #: Whether SIGTERM or SIGHUP has arrived.
        self.terminated = False

    @property
    def hosts(self) -> list[str]:
        return [self._by_rank[rank].hello.host for rank in range(self._settings.processes)]

    def address_of(self, rank: int) -> str:
        """Return the address at which other ranks reach `rank`, or "" if that is the supervisor's address."""
        member = self._by_rank[rank]
        return "" if member.hello.pid_space == control.pid_space() else member.connection.peer

    def wait_for_ranks(self, timeout: float, advice: str) -> None:
        everyone = range(self._settings.processes)

        def absent() -> list[int]:
            return [rank for rank in everyone if rank not in self._by_rank]

        if not self._wait("starting the ranks", absent, lambda waited: waited > timeout):
            asked = self._settings.placement() if self._settings.hosts else []
            where = f" (host {some(dict.fromkeys(asked[rank] for rank in absent()), 4)})" if asked else ""
            raise self._error(
                f"No answer from {name_ranks(absent())}{where} within {timeout:g} s. {len(self._by_rank)} of "
                f"{len(everyone)} ranks answered.{advice}",
                absent(),
            )
        self._server.stop_admitting()

    def step(self, phase: str, steps: Sequence[Step], kind: type[T], *, total: int = 0, limit: float = 0) -> list[T]:
        """Run steps, and return the answers in the order of their ranks.

        `total` is the bytes to move, and `limit` the most seconds to wait. Zero means none.
        """
        self._server.answers = {}
        ranks = [rank for step in steps for rank in step.ranks]
        for member in self._by_rank.values():
            member.moved = 0
        for step in steps:
            shares: dict[Member, list[int]] = {}
            for rank in step.ranks:
                shares.setdefault(self._by_rank[rank], []).append(rank)
            for member, share in shares.items():
                member.connection.send(msgspec.structs.replace(step, ranks=share))
        ended: list[float] = []

        def pending() -> list[int]:
            return [rank for rank in ranks if rank not in self._server.answers]

        def overdue(waited: float) -> bool:
            if total and self._server.answers:  # once a rank is done, the engine no longer watches the others
                ended.append(waited)
            return bool(limit and waited > limit) or bool(ended and waited - ended[0] > 2 * self.timeout)

        if not self._wait(phase, pending, overdue, total):
            raise self._error(f"{self._name(pending())} did not finish {phase} in time.", pending())
        return [msgspec.json.decode(self._server.answers[rank], type=kind) for rank in ranks]

    def pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._server.poll(min(_TICK, seconds))
            self._check()

    def end(self, failed: bool) -> None:
        for member in self._server.members.values():
            member.connection.send(End(failed))
        # A close with unread heartbeats would reset the connection, and could lose the last message.
        until = time.monotonic() + (0.1 if failed else 5.0)
        while time.monotonic() < until and len(self._server.dead) < len(self._server.members):
            self._server.poll(0.02, heartbeat=False)
        if self.launch:
            self.launch.end(0.0 if failed else 10.0)
        self._server.close()

    def _wait(
        self, phase: str, pending: Callable[[], list[int]], overdue: Callable[[float], bool], total: int = 0
    ) -> bool:
        self._phase = phase
        started, due = time.monotonic(), 1.0
        while pending():
            self._server.poll(_TICK)
            self._check()
            waited = time.monotonic() - started
            if pending() and overdue(waited):
                return False
            if waited >= due and pending():
                due = waited + (1.0 if waited < 5 else 5.0)
                self._show(f"{phase}: {self._progress(pending(), total, waited)}")
        return True

    def _progress(self, pending: list[int], total: int, waited: float) -> str:
        quiet = self._server.silent(4 * HEARTBEAT_INTERVAL)
        silent = f"; nothing heard from {name_ranks(quiet)}" if quiet else ""
        if not total:
            return f"waiting for {name_ranks(pending)}, {waited:.0f} s{silent}"
        moved = sum(member.moved for member in self._server.members.values())
        return f"{moved / total:.0%} of {amount(total)}, {amount(moved / waited)}/s, {waited:.0f} s{silent}"

    def _check(self) -> None:
        """Raise if a rank has died, frozen or failed, or if the launcher has ended."""
        status = self.launch.status() if self.launch else None
        server = self._server
        if not (server.dead or server.failures or self.terminated or status is not None or server.silent(self.timeout)):
            return
        # One fault causes others, whose reports can arrive first.
        silent = server.silent(self.timeout if server.dead else max(self.timeout / 2, 4 * HEARTBEAT_INTERVAL))
        silent = silent or server.silent(self.timeout)
        until = time.monotonic() + 2 * _TICK
        while time.monotonic() < until:
            server.poll(_TICK / 2)
        if server.dead:
            ranks = server.dead[0].hello.ranks
            raise self._error(f"{self._name(ranks)} died while {self._phase}.", ranks)
        if silent:
            seconds = self._by_rank[silent[0]].silence
            raise self._error(
                f"{self._name(silent)} gave no sign of life for {seconds:.0f} s while {self._phase}: frozen or cut "
                "off.",
                silent,
            )
        if server.failures:
            failure = server.failures[0]
            kind = ERROR_TYPES.get(failure.kind, CheckpointError)
            is_stall = kind is CheckpointError and any(words in failure.message for words in _STALLS)
            if is_stall:
                raise self._error(failure.message, failure.ranks)
            raise kind(failure.message, ranks=failure.ranks)
        if self.terminated or not self.launch:
            raise CheckpointError(f"Ended by a signal while {self._phase}.")
        raise self._error(f"{self.launch.name} ended with status {status} while {self._phase}.", [])

    def _name(self, ranks: Iterable[int]) -> str:
        ranks = sorted(ranks)
        hellos = [self._by_rank[rank].hello for rank in ranks]
        pids = {hello.pid for hello in hellos}
        process = f", pid {hellos[0].pid}" if len(pids) == 1 else ""
        return f"{name_ranks(ranks).capitalize()} (host {some(dict.fromkeys(h.host for h in hellos), 4)}{process})"

    def _error(self, message: str, ranks: Sequence[int]) -> CheckpointError:
        """Return an error with `message`, the stacks of the first few `ranks`, and the launcher's output."""
        members = list(dict.fromkeys(self._by_rank[rank] for rank in ranks if rank in self._by_rank))
        for member in members:
            if member not in self._server.dead:
                member.connection.send(AskStack())
                self._wake(member)
        members = members[:_MOST_STACKS]
        until = time.monotonic() + _STACK_WAIT
        while time.monotonic() < until and not all(member.stack or member in self._server.dead for member in members):
            self._server.poll(_TICK)
        parts = [message]
        for member in members:
            if text := member.stack or "\n".join(member.dump.strip().splitlines()[:80]):
                parts.append(f"Stack of {name_ranks(member.hello.ranks)}:\n{textwrap.indent(text, '  ')}")
        if self.launch and (output := self.launch.output()):
            parts.append(f"Output of the launch:\n{textwrap.indent(output, '  ')}")
        return CheckpointError("\n".join(parts), ranks=ranks)

    def _wake(self, member: Member) -> None:
        """Continue a member in case it is stopped. Its connection is open, so its pid has not been reused."""
        if member.hello.pid_space == control.pid_space():
            with contextlib.suppress(OSError):
                os.kill(member.hello.pid, signal.SIGCONT)
            return
        near = [each for each in self._by_rank.values() if each.hello.pid_space == member.hello.pid_space]
        min(near, key=lambda each: each.silence).connection.send(Wake(member.hello.pid))
