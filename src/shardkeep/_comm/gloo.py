"""A private, disposable Gloo group of two ranks. It shares nothing with the job's own groups but their Store."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardkeep._comm.endpoint import Endpoint
from shardkeep._comm.store_client import Store, peek
from shardkeep._errors import CheckpointError
from shardkeep._torch_internals import gloo_options

_CONNECT_TIMEOUT = 30.0
_UNUSED_TAG = 1 << 20
_FAILED = "failed"
FOREVER = 7 * 86400.0
ADVICE = "Ranks trade bytes over Gloo: set GLOO_SOCKET_IFNAME to a network interface that all nodes share."


class _RendezvousStore(dist.Store):
    """The Store that Gloo trades addresses through. Its waits poll, so that they end when `check` raises."""

    def __init__(self, call: Endpoint, name: str, check: Callable[[], None]) -> None:
        super().__init__()
        self._call, self._name, self._check = call, name, check
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        full = self._call.key(f"{self._name}/{key}")
        self._call.discard_later(full)
        self._values[key] = bytes(value)
        self._call.client.run(lambda store: store.set(full, bytes(value)), self._call.timeout, self._check)

    def get(self, key: str) -> bytes:
        call, started = self._call, time.monotonic()
        full, failed = (call.key(f"{self._name}/{each}") for each in (key, _FAILED))

        def look(store: Store) -> tuple[bytes | None, bytes | None]:
            value = peek(store, full)
            return value, peek(store, failed) if value is None else None

        while key not in self._values:
            self._check()
            value, failure = call.client.run(look, call.timeout, self._check)
            if failure:
                raise RuntimeError(failure.decode(errors="replace"))
            if value is None:
                time.sleep(min(0.2, max(2e-4, (time.monotonic() - started) / 8)))
            else:
                self._values[key] = value
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


class GlooPair:
    """A Gloo group of two ranks. Both ranks construct it with the same `name`, one as side 0 and one as side 1.

    Gloo's failures are `RuntimeError`s. A failure that is this rank's fault, and not its peer's, is a
    `CheckpointError`.
    """

    def __init__(self, call: Endpoint, name: str, side: int, check: Callable[[], None]) -> None:
        self._other = 1 - side
        self._rendezvous_store = _RendezvousStore(call, name, check)  # Gloo does not keep it alive
        gloo: Any = dist.ProcessGroupGloo
        try:
            device = _device(call)
        except RuntimeError as error:
            cause = first_line(error)
            self._rendezvous_store.set(
                _FAILED, cause.encode(errors="replace")
            )  # or the other side would wait out its timeout
            raise CheckpointError(f"Cannot open a connection for other ranks. {ADVICE} ({cause})") from error
        options = gloo_options(device, timedelta(seconds=min(call.timeout, _CONNECT_TIMEOUT)))
        self._group = gloo(self._rendezvous_store, side, 2, options)

    def send(self, data: memoryview, tag: int) -> Any:
        return self._group.send([torch.frombuffer(data, dtype=torch.uint8)], self._other, tag)

    def receive(self, buffer: memoryview, tag: int) -> Any:
        """Post a receive of at most the buffer's size."""
        return self._group.recv([torch.frombuffer(buffer, dtype=torch.uint8)], self._other, tag)

    def cut(self) -> None:
        """End every wait on both sides. A receive cannot be cancelled, but one that expires closes the connection."""
        with contextlib.suppress(RuntimeError):
            wait(self.receive(memoryview(bytearray(1)), _UNUSED_TAG), 0.001)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def wait(work: Any, seconds: float) -> None:
    work.wait(timedelta(seconds=min(seconds, FOREVER)))  # a `timedelta` cannot hold every timeout


def _device(endpoint: Endpoint) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if address := endpoint.listens_on:
        return gloo.create_device(hostname=address, lazy_init=False)
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=interfaces.split(",")[0], lazy_init=False)
    return gloo.create_device(hostname=own_address(endpoint.store_address), lazy_init=False)


def route_to(store_address: str) -> str:
    """Return the address by which this host reaches the Store, or nothing if it has no route."""
    host, _, port = store_address.rpartition(":")
    with contextlib.suppress(OSError, ValueError):
        family, _, _, _, address = socket.getaddrinfo(host, int(port), type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # sends nothing; only looks up the route
            return str(probe.getsockname()[0])
    return ""


def own_address(store_address: str) -> str:
    """Return an address at which other hosts reach this one. Gloo would use the host name, often a loopback one."""
    if (own := route_to(store_address)) and not ipaddress.ip_address(own).is_loopback:
        return own
    with contextlib.suppress(OSError):
        return str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    return "127.0.0.1"
