"""Run a function as the ranks of a job on this machine.

Ranks are forked, so that torch is imported once and there is no helper process to outlive the command. The parent must
therefore have no threads, and must not have computed with torch.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from shardkeep._errors import CheckpointError, as_checkpoint_error, name_ranks

T = TypeVar("T")

_DEADLINE = 120
_LOOPBACK = "127.0.0.1"
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_job(function: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Run `function(path)` on one rank for each path, and return the results. No rank outlives the call."""
    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    try:
        # Signals are blocked until each new process is in `processes`, so that none escapes the clean-up.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            with socket.create_server((_LOOPBACK, 0)) as listener:
                for rank in range(len(paths)):
                    receiver, sender = context.Pipe(duplex=False)
                    pipes.append(receiver)
                    with sender:
                        process = context.Process(target=_rank, args=(function, paths, rank, listener, sender))
                        process.start()
                    processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return _results(pipes)
    finally:
        # Rank 0 serves the Store, so it is killed last.
        for each in reversed(processes):
            each.kill()
        for each in processes:
            each.join()
        for pipe in pipes:
            pipe.close()


def _results(pipes: list[Connection]) -> list[Any]:
    results: dict[int, Any] = {}
    deadline = time.monotonic() + _DEADLINE
    while pending := [rank for rank in range(len(pipes)) if rank not in results]:
        ready = wait([pipes[rank] for rank in pending], max(0, deadline - time.monotonic()))
        if not ready:
            raise CheckpointError(f"The demo's {name_ranks(pending)} did not finish in {_DEADLINE} s.", ranks=pending)
        for rank in pending:
            if pipes[rank] in ready:
                try:
                    failure, results[rank] = pipes[rank].recv()
                except EOFError:
                    failure = "its process died."
                if failure:
                    raise CheckpointError(f"The demo's rank {rank} failed: {failure}", ranks=[rank])
    return [results[rank] for rank in range(len(pipes))]


def _rank(
    function: Callable[[str], object], paths: Sequence[str], rank: int, listener: socket.socket, pipe: Connection
) -> None:
    # Ctrl-C reaches every process of the terminal. SIGINT stays blocked here, because the parent ends the ranks.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    orphaned = threading.Thread(target=_exit_with_parent, daemon=True)
    orphaned.start()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Up to torch 2.9, Gloo prints a line for each connection.
    try:
        _join_group(rank, len(paths), listener)
        pipe.send((None, function(paths[rank])))
    except Exception as error:
        pipe.send((str(as_checkpoint_error(error)), None))
    orphaned.join()  # The other ranks may still need this rank's sockets.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _join_group(rank: int, world_size: int, listener: socket.socket) -> None:
    import torch
    import torch.distributed as dist

    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    port, timeout = listener.getsockname()[1], timedelta(seconds=_DEADLINE)
    # Without our socket, the Store would listen on every interface.
    own = listener.detach() if rank == 0 else None
    listener.close()
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=rank == 0, timeout=timeout, wait_for_workers=False, master_listen_fd=own
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)
