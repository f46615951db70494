"""Who serves the job's Store: that rank must leave a call last, and is the one to name when the Store is lost."""

from __future__ import annotations

import contextlib
import os
import socket
import stat

import torch.distributed as dist

from shardkeep._comm.channel import Channel
from shardkeep._torch_internals import init_method


def find_store_host(channel: Channel) -> None:
    store = channel.store
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        channel.store_address = f"{store.host}:{store.port}"
        if _agent_serves() and os.environ.get("MASTER_PORT") == str(store.port):
            return  # a worker that the agent forked holds the listening socket too
        channel.hosts_store = _listens_on(store.port)
        channel.store_rank = dist.get_rank() if channel.hosts_store else 0 if _torch_serves_from_rank0() else None


def _torch_serves_from_rank0() -> bool:
    """Whether torch started the Store on rank 0. The host of a user's own Store is unknown until the rendezvous."""
    return init_method().startswith(("env:", "tcp:")) and not _agent_serves()


def _agent_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _listens_on(port: int) -> bool:
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and _listening_port(descriptor) == port:
                    return True
    return False


def _listening_port(descriptor: int) -> int | None:
    # With a default timeout set, wrapping a socket would switch it to non-blocking under its owner.
    flags = getattr(socket, "SOCK_NONBLOCK", 0)
    # A duplicate, since a wrapper that an interrupt leaves behind closes its descriptor when it is freed.
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM | flags, fileno=os.dup(descriptor)) as own:
        address = own.getsockname()
        listening = isinstance(address, tuple) and own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return int(address[1]) if listening else None
