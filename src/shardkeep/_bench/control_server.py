"""The supervisor's end of the control connections: it admits the processes that connect, and keeps what they send."""

from __future__ import annotations

import contextlib
import secrets
import selectors
import socket
import time
from dataclasses import dataclass

import msgspec

from shardkeep import __version__
from shardkeep._bench import control
from shardkeep._bench.control import HEARTBEAT_INTERVAL, Connection, Done, Failed, Heartbeat, Hello, Stack, Welcome
from shardkeep._bench.settings import Settings
from shardkeep._errors import name_ranks

_MOST_DUMP = 1 << 20
_MESSAGE_TIMEOUT = 5.0


@dataclass(eq=False)
class Member:
    """A process that runs ranks. `stack` is its answer to `AskStack`, and `dump` is what its faulthandler wrote."""

    connection: Connection
    hello: Hello
    silence: float = 0.0
    moved: int = 0
    stack: str = ""
    dump: str = ""


class ControlServer:
    """The state of all members. It has no thread, so the state changes only in `poll`."""

    def __init__(self, settings: Settings, listener: socket.socket, token: str) -> None:
        self._settings, self._listener, self._token = settings, listener, token
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._last_poll = self._last_heartbeat = time.monotonic()
        self.members: dict[Connection, Member] = {}
        self.by_rank: dict[int, Member] = {}
        self.answers: dict[int, msgspec.Raw] = {}
        self.failures: list[Failed] = []
        self.dead: list[Member] = []

    def stop_admitting(self) -> None:
        self._selector.unregister(self._listener)

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            if key.data:
                key.data.close()
        self._selector.close()

    def silent(self, seconds: float) -> list[int]:
        return [rank for rank, member in self.by_rank.items() if member.silence > seconds]

    def poll(self, wait: float, heartbeat: bool = True) -> None:
        events = self._selector.select(wait)
        now = time.monotonic()
        # A long gap means that the supervisor itself was stopped, which is no rank's fault.
        passed, self._last_poll = min(now - self._last_poll, 1.0), now
        for member in self.members.values():
            member.silence += passed
        if heartbeat and now - self._last_heartbeat > HEARTBEAT_INTERVAL:
            self._last_heartbeat = now
            for member in self.members.values():
                if member.silence < 60 * HEARTBEAT_INTERVAL:  # a frozen member's buffer would fill up
                    member.connection.send(Heartbeat())
        for key, _ in events:
            if key.data is None:
                with contextlib.suppress(ConnectionError):
                    connection = Connection(self._listener.accept()[0], control.ToSupervisor)
                    self._selector.register(connection.socket, selectors.EVENT_READ, connection)
            elif not (self._receive(self.members[key.data]) if key.data in self.members else self._admit(key.data)):
                self._selector.unregister(key.fileobj)
                key.data.close()

    def _receive(self, member: Member) -> bool:
        """Take in what a member has sent, and return whether it is still connected."""
        for message in member.connection.receive_all():
            match message:
                case None:
                    self.dead.append(member)
                    return False
                case str(text):
                    member.dump = (member.dump + text)[:_MOST_DUMP]
                    continue  # a stuck process dumps too, so this is no sign of life
                case Heartbeat(moved):
                    member.moved = moved
                case Done(rank, answer):
                    self.answers[rank] = answer
                case Failed() as failure:
                    self.failures.append(failure)
                case Stack(text):
                    member.stack = text
            member.silence = 0.0
        return True

    def _admit(self, connection: Connection) -> bool:
        """Read a `Hello`, and return whether its sender is now a member. The read never waits for a stranger."""
        hello = connection.receive()
        if not isinstance(hello, Hello) or not secrets.compare_digest(hello.token.encode(), self._token.encode()):
            return False
        fault = ""
        if hello.version != __version__:
            fault = f"runs shardkeep {hello.version}, and rank 0 runs {__version__}"
        elif any(rank in self.by_rank or not 0 <= rank < self._settings.processes for rank in hello.ranks):
            fault = f"was started twice, or is not one of {self._settings.processes} ranks"
        if fault:
            self.failures.append(Failed("", f"On host {hello.host}, {name_ranks(hello.ranks)} {fault}.", []))
            return False
        member = self.members[connection] = Member(connection, hello)
        self.by_rank |= dict.fromkeys(hello.ranks, member)
        connection.set_timeout(_MESSAGE_TIMEOUT)
        connection.send(Welcome(self._settings))
        return True
