"""Real ranks on loopback, and timing across them."""

import gc
import multiprocessing
import os
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch.distributed.checkpoint", "torch.distributed.tensor"])


def launch(world_size, function, *args, backend="gloo"):
    """Give rank 0's `function(*args)`, run in new processes that form a group. This process serves the Store."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    processes, pipes, results = [], [], {}
    try:
        for rank in range(world_size):
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_main, args=(rank, world_size, store.port, backend, theirs, function, args)
            )
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        while len(results) < world_size:
            for pipe in wait([pipe for rank, pipe in enumerate(pipes) if rank not in results]):
                rank = pipes.index(pipe)
                try:
                    failure, results[rank] = pipe.recv()
                except EOFError:
                    failure = "its process died"
                if failure:
                    raise RuntimeError(f"Rank {rank} failed: {failure}")
        return results[0]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _main(rank, world_size, port, backend, pipe, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ["LOCAL_WORLD_SIZE"] = str(world_size)  # these two as under torchrun
    torch.set_num_threads(1)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=world_size)
        reply = None, function(*args)
    except BaseException:
        reply = traceback.format_exc(), None
    sys.stdout.flush()
    pipe.send(reply)
    pipe.poll(None)  # other ranks may still need this one's sockets


def largest(figure):
    """The largest of the ranks' figures."""
    figures = torch.tensor(figure, dtype=torch.float64, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.item()


def timed(work, *args):
    """The slowest rank's seconds for `work(*args)`, from a common start. The collector runs as it would in a job."""
    gc.collect()  # so that no contender pays for another's garbage
    dist.barrier()
    start = time.perf_counter()
    work(*args)
    return largest(time.perf_counter() - start)
