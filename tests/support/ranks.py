"""Run a function as the ranks of a real job: separate processes, a TCPStore and a Gloo group, all on loopback.

Ranks are forked from a server that has imported torch already, so a job starts in a fraction of a second. The function
may be a closure. Every job has a deadline, and leaves no process behind.
"""

import functools
import gc
import multiprocessing
import os
import socket
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

import cloudpickle
import torch
import torch.distributed as dist

from shardkeep._save import folder

_context = multiprocessing.get_context("forkserver")
_PRELOAD = ["ranks", "preload"]
_context.set_forkserver_preload(_PRELOAD)
#: One choice for all tests with Hugging Face's libraries, so that they share a fork server.
HUGGING_FACE = ("hf_models", "peft", "accelerate", "torchdata.stateful_dataloader")
_connect = forkserver.connect_to_new_process
# Starting a process polls all the others, and of two threads that poll one process, one gets a wrong exit code.
_processes = threading.RLock()


@functools.cache
def _server_with(modules):
    """Another fork server, for jobs whose ranks would each take seconds to import a library."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*_PRELOAD, *modules])
    return server


@dataclass
class Died:
    """The result of a rank that exited, or was killed, before its function returned."""

    exitcode: int


def run_ranks(world_size, function, *args, **options):
    """Return `function(rank, *args)` of every rank. An exception or a death in any of them fails the test."""
    with Job(world_size, function, *args, **options) as job:
        results = job.results()
    deaths = {rank: result for rank, result in enumerate(results) if isinstance(result, Died)}
    assert not deaths, f"ranks died: {deaths}"
    return results


class Job:
    """For tests that kill or freeze ranks.

    The Store is served by this process, as torchrun's agent does it, or by rank 0 with `store_in_rank0`, or by
    the `StoreProcess` at `port`. The modules in `preload` are imported before the ranks are forked. By default
    those are the `PRELOAD` of the test's module.
    """

    def __init__(
        self,
        world_size,
        function,
        *args,
        deadline=90,
        store_in_rank0=False,
        group_timeout=60,
        init=True,
        port=None,
        backend="gloo",
        preload=(),
    ):
        preload = preload or getattr(function, "__globals__", {}).get("PRELOAD")
        self._deadline = time.monotonic() + deadline
        self._results = {}
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = port or listener.getsockname()[1]
        self.store = None if store_in_rank0 or port else serve_store(listener)
        payload = cloudpickle.dumps((function, args, folder._CLEAN_UP_WAIT))  # which conftest.py sets
        self.processes, self._pipes = [], []
        for rank in range(world_size):
            receiver, sender = _context.Pipe()
            own_listener = listener if store_in_rank0 and rank == 0 else None
            settings = (rank, world_size, self.port, own_listener, group_timeout, init and backend, dict(os.environ))
            self.processes.append(_context.Process(target=_main, args=(payload, sender, *settings)))
            connect = _server_with(preload).connect_to_new_process if preload else _connect
            with _processes, mock.patch.object(forkserver, "connect_to_new_process", connect):
                self.processes[-1].start()
            self._pipes.append(receiver)
            sender.close()
        listener.close()

    def results(self, ranks=None):
        """Wait for some ranks, by default all. Ranks stay alive after they return, until the job is closed."""
        ranks = range(len(self.processes)) if ranks is None else ranks
        while pending := [rank for rank in ranks if rank not in self._results]:
            ready = wait([self._pipes[rank] for rank in pending], max(0, self._deadline - time.monotonic()))
            assert ready, f"ranks {pending} did not finish in time"
            for pipe in ready:
                rank = self._pipes.index(pipe)
                try:
                    succeeded, result = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    with _processes:
                        self.processes[rank].join(5)
                    succeeded, result = True, Died(self.processes[rank].exitcode)
                assert succeeded, f"rank {rank} raised:\n{result}"
                self._results[rank] = result
        return [self._results[rank] for rank in ranks]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _end(self.processes, self._pipes)
        self.store = None


class StoreProcess:
    """A Store with a process to itself, which a test may kill or freeze."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.port = listener.getsockname()[1]
            self._pipe, other_end = _context.Pipe()
            self._process = _context.Process(target=_serve, args=(listener, other_end))
            with _processes, other_end:
                self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _end([self._process], [self._pipe])


def _serve(listener, pipe):
    _store = serve_store(listener)
    pipe.poll(None)
    os._exit(0)


def _end(processes, pipes):
    for process in processes:
        process.kill()
    for process in processes:
        wait([process.sentinel])
    with _processes:
        for process, pipe in zip(processes, pipes, strict=True):
            process.join()
            process.close()
            pipe.close()


def as_under_torchrun(rank):
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], OMP_NUM_THREADS="1")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", CUDA_VISIBLE_DEVICES="")


def serve_store(listener=None):
    listener = listener or socket.create_server(("127.0.0.1", 0), backlog=1024)
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _main(payload, pipe, rank, world_size, port, listener, group_timeout, backend, environment):
    gc.freeze()  # or each collection would go through all that the fork server imported, and copy its pages
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    try:
        if backend == "nccl":
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            torch.cuda.set_device(rank)
        if backend:
            store = serve_store(listener) if listener else dist.TCPStore("127.0.0.1", port)
            timeout = timedelta(seconds=group_timeout)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        function, args, folder._CLEAN_UP_WAIT = cloudpickle.loads(payload)
        # Megatron Core 0.21 replaces this function, and the test's process would import it to unpickle a tensor.
        load_from_bytes = torch.storage._load_from_bytes
        result = function(rank, *args)
        torch.storage._load_from_bytes = load_from_bytes
        reply = cloudpickle.dumps((True, result))
    except BaseException:
        reply = cloudpickle.dumps((False, traceback.format_exc()))
    sys.stdout.flush()
    pipe.send_bytes(reply)
    pipe.poll(None)  # other ranks may still need this one's sockets; this returns if the test's process dies
    os._exit(0)
