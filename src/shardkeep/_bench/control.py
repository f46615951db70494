"""The control messages between the supervisor and each process that runs ranks, and the connection that carries them.

They do not go through torch's Store: it takes seconds to import, has no authentication, and does not tell when a client
dies. They are JSON, because `multiprocessing`'s own `send` and `recv` would unpickle network data.
"""

from __future__ import annotations

import contextlib
import ipaddress
import math
import multiprocessing.connection
import os
import resource
import secrets
import socket
import struct
import threading
from typing import Literal

import msgspec

from shardkeep._bench.settings import Settings
from shardkeep._errors import CheckpointError

#: The environment variable that holds the `Address`, in the processes that the supervisor starts.
ADDRESS_VARIABLE = "SHARDKEEP_BENCH_ADDRESS"
HEARTBEAT_INTERVAL = 0.5

Action = Literal["mark", "survey", "unmark", "prepare", "connect", "remove", "write", "evict", "read"]


class Address(msgspec.Struct, frozen=True):
    hosts: list[str]
    port: int
    token: str


class _Message(msgspec.Struct, tag=True):
    pass


class Hello(_Message):
    """A process's first message. It must stay small enough for one packet, so the ranks are a range.

    Two processes with the same `pid_space` can signal each other.
    """

    token: str
    version: str
    first_rank: int
    count: int
    host: str
    pid: int
    pid_space: str

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.count)


class Heartbeat(_Message):
    moved: int = 0  # the bytes written or read in this step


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
    """Work for some ranks. `numbers` are checkpoints for "remove", and ranks for "survey" and "evict"."""

    action: Action
    ranks: list[int] = []
    checkpoint: int = 0
    numbers: list[int] = []
    port: int = 0
    host: str = ""  # the Store's host, or empty if that is the supervisor's


class AskStack(_Message):
    pass


class Wake(_Message):
    """A request to continue a stopped process on the receiver's host, so that it can report its stacks and exit."""

    pid: int


class End(_Message):
    failed: bool


ToSupervisor = Hello | Heartbeat | Done | Failed | Stack
ToRanks = Welcome | Heartbeat | Step | AskStack | Wake | End


class Connection:
    """Messages over a `multiprocessing` connection. No call waits for the peer until `set_timeout` allows it.

    The socket is made by the caller, since `multiprocessing`'s `Listener` and `Client` have neither IPv6 nor timeouts.
    """

    def __init__(self, connected: socket.socket, incoming: object) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(False)
        self.socket = connected
        self._frames = multiprocessing.connection.Connection(os.dup(connected.fileno()))
        self._decoder = msgspec.json.Decoder(incoming)
        self._lock = threading.Lock()

    @property
    def peer(self) -> str:
        return str(self.socket.getpeername()[0]).removeprefix("::ffff:")

    def set_timeout(self, seconds: float) -> None:
        """Let a send or a receive wait for so long. `socket.settimeout` would not apply to `multiprocessing`."""
        self.socket.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(seconds), 0))

    def send(self, message: ToSupervisor | ToRanks) -> None:
        """Send from any thread. A broken connection raises nothing here, and shows in `receive`."""
        with self._lock, contextlib.suppress(OSError):
            self._frames.send_bytes(msgspec.json.encode(message))

    def poll(self, seconds: float) -> bool:
        return self._frames.poll(seconds)

    def receive(self) -> object:
        """Return the next message, or None if the connection has ended, has timed out or carries something else.

        `faulthandler` writes plain text between the messages, which is returned as a `str`. That text has no zero
        byte, and the length before each message starts with one.
        """
        try:
            if text := self.socket.recv(4096, socket.MSG_PEEK).partition(b"\0")[0]:
                return self.socket.recv(len(text)).decode(errors="replace")
            return self._decoder.decode(self._frames.recv_bytes())
        except (OSError, EOFError, ValueError, msgspec.DecodeError):
            return None

    def receive_all(self) -> list[object]:
        """Return the results of `receive` for all that has arrived."""
        received: list[object] = []
        while received[-1:] != [None] and self.poll(0):
            received.append(self.receive())
        return received

    def close(self) -> None:
        self._frames.close()
        self.socket.close()


def new_token() -> str:
    return secrets.token_hex(16)


def listen(local: bool, port: int = 0) -> socket.socket:
    try:
        if not local and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("127.0.0.1" if local else "", port), backlog=4096)
    except OSError as error:
        raise CheckpointError(f"Cannot listen on port {port}: {error}. Set MASTER_PORT to a free one.") from error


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
    """Raise the limit on descriptors as far as it goes, and return it. The usual 1,024 is too few for 512 ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 1 << 20 if hard == resource.RLIM_INFINITY else hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
