"""The line between the supervisor and each process that runs ranks: one JSON message a line, over TCP.

It needs no torch, so it works from a process's first moment, and it does not depend on the Store, whose host may be
the rank that hangs. A line that is no message is text that `faulthandler` wrote.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import resource
import secrets
import socket
import threading
from typing import Literal

import msgspec

from shardkeep._bench.settings import Settings
from shardkeep._errors import CheckpointError

#: Tells a process that the supervisor started where to call.
ADDRESS_VARIABLE = "SHARDKEEP_BENCH_ADDRESS"
BEAT = 0.5

Action = Literal["mark", "survey", "unmark", "prepare", "connect", "remove", "write", "evict", "read"]


class Address(msgspec.Struct, frozen=True):
    hosts: list[str]
    port: int
    token: str


class _Message(msgspec.Struct, tag=True):
    pass


class Hello(_Message):
    """`space` is equal for processes to which a pid means the same."""

    token: str
    version: str
    ranks: list[int]
    host: str
    pid: int
    space: str


class Beat(_Message):
    moved: int = 0  # bytes, in this step


class Done(_Message):
    rank: int
    answer: msgspec.Raw


class Failed(_Message):
    kind: str
    message: str
    ranks: list[int]


class Stack(_Message):
    text: str


class Welcome(_Message):
    settings: Settings


class Step(_Message):
    """Work for some ranks. `numbers` are checkpoints, or ranks for "survey" and "evict"."""

    action: Action
    ranks: list[int] = []
    checkpoint: int = 0
    numbers: list[int] = []
    port: int = 0
    host: str = ""  # of the Store, unless that is the supervisor's


class AskStack(_Message):
    pass


class Wake(_Message):
    """Continue a stopped process on the same host, so that it can give its stack and end."""

    pid: int


class End(_Message):
    failed: bool


Up = Hello | Beat | Done | Failed | Stack
Down = Welcome | Beat | Step | AskStack | Wake | End


class Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.unread = b""
        self._lock = threading.Lock()

    def send(self, message: Up | Down) -> None:
        """A broken line is noticed by its reader."""
        data = msgspec.json.encode(message) + b"\n"
        with self._lock, contextlib.suppress(OSError):
            self.socket.sendall(data)

    def receive(self) -> list[bytes] | None:
        """The whole lines that have come, or None at the end. Call it when the socket is readable."""
        try:
            data = self.socket.recv(1 << 20)
        except OSError:
            data = b""
        *lines, self.unread = (self.unread + data).split(b"\n")
        return lines if data else None


def new_token() -> str:
    return secrets.token_hex(16)


def listen(local: bool, port: int = 0) -> socket.socket:
    try:
        if not local and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("127.0.0.1" if local else "", port), backlog=4096)
    except OSError as error:
        raise CheckpointError(f"Cannot listen on port {port}: {error}. Set MASTER_PORT to a free one.") from error


def peer_of(connection: socket.socket) -> str:
    return str(connection.getpeername()[0]).removeprefix("::ffff:")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_this_host(host: str) -> bool:
    own = socket.gethostname()
    return host in ("localhost", "127.0.0.1", "::1", own, own.partition(".")[0])


def pid_space() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def allow_many_files() -> int:
    """Raise the limit on descriptors as far as it goes, and give it. The usual 1,024 is too few for 512 ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 1 << 20 if hard == resource.RLIM_INFINITY else hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
