"""Coordination needs a Store of any kind and nothing else, and leaves no more in it as time goes by."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from faults import PATIENT, attempt, call, key_count, mark, state_at, steps_in, wait_for
from ranks import run_ranks, serve_store
from thread_ranks import TIMEOUT, ThreadJob, is_on_time, virtual_time
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import shardkeep
from shardkeep import CheckpointError, StateError
from shardkeep._comm.channel import Channel
from shardkeep._comm.messages import Identity
from shardkeep._comm.rendezvous import LateJoiner
from shardkeep._comm.store_collective import StoreCollective


def serve_classic_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False)


@pytest.fixture(params=["tcp", "classic tcp", "prefix", "file", "hash"])
def store(request, tmp_path):
    makers = {
        "tcp": serve_store,
        "classic tcp": serve_classic_store,
        "prefix": lambda: dist.PrefixStore("job", dist.PrefixStore("group", serve_store())),
        "file": lambda: dist.FileStore(str(tmp_path / "store")),
        "hash": dist.HashStore,
    }
    return makers[request.param]()


def in_threads(store, job, world_size=3):
    """Every use is a new job on the same Store."""
    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(job, [Channel(store, rank, world_size) for rank in range(world_size)]))


def pool_blobs(channel, blob, step=None, timeout=TIMEOUT, raises=False):
    with StoreCollective(channel, Identity("save", step), timeout) as group_call:
        if raises:
            raise OSError("no luck")
        return group_call.gather(blob, b"".join, (bytes, bytes))


def test_every_kind_of_store_carries_calls_and_failures(store, clock):
    job = ThreadJob(clock, store=store)

    def main(rank):
        channel = job.channels[rank]
        assert pool_blobs(channel, b"%d" % rank, 1) == b"012"
        with pytest.raises(CheckpointError, match="rank 1 .* no luck"):
            pool_blobs(channel, b"", 2, raises=rank == 1)
        with pytest.raises(CheckpointError, match="different calls"):
            pool_blobs(channel, b"", 30 if rank else 3)
        job.barrier()
        if rank == 2:
            job.wait_for("gave up")
        else:
            outcome = attempt(pool_blobs, channel, b"", 4)
            job.mark("gave up")
            assert outcome.ranks == [2] and is_on_time(outcome.seconds)
        assert pool_blobs(channel, b"%d" % rank * 20_000, 5) == b"0" * 20_000 + b"1" * 20_000 + b"2" * 20_000

    job.run(main)


def test_every_kind_of_store_carries_more_than_its_largest_value(store):
    def job(channel):
        return pool_blobs(channel, b"%d" % channel.rank * (9 << 20)) == b"0" * (9 << 20) + b"1" * (9 << 20)

    assert in_threads(store, job, 2) == [True, True]


@pytest.mark.parametrize("came", [(0,), (1, 2), (0, 1, 2)], ids=str)
def test_a_new_job_ignores_the_keys_of_a_dead_one(store, clock, came):
    dead = ThreadJob(clock, store=store)
    dead.run(lambda rank: rank in came and attempt(pool_blobs, dead.channels[rank], b"old", timeout=1))
    job = ThreadJob(clock, store=store)
    # This process is older than the abort record, so it cannot tell the record by its age. The ranks that were in the
    # dead job's epoch go first.
    for rank in came:
        job.channels[rank].join_epoch(store)
    assert job.run(lambda rank: pool_blobs(job.channels[rank], b"new")) == [b"new" * 3] * 3


def test_a_new_rank_tells_a_dead_jobs_abort_record_by_its_age(tmp_path):
    store = serve_store()
    with virtual_time():
        assert attempt(pool_blobs, Channel(store, 0, 2), b"old").ranks == [1]

    def job(rank, port):
        wait = LateJoiner._wait_for
        LateJoiner._wait_for = lambda *args: (mark(tmp_path / "seen"), wait(*args))[1]
        if rank == 0:  # it was in the old epoch, so its call would open a new one before rank 1 has seen the old one
            wait_for(tmp_path / "seen")
        return pool_blobs(Channel(dist.TCPStore("127.0.0.1", port), rank, 2), b"new")

    time.sleep(0.05)  # the kernel reports a process's age in hundredths of a second
    assert run_ranks(2, job, store.port, init=False) == [b"newnew"] * 2


def test_calls_of_one_round_leave_no_keys_behind(store):
    together = threading.Barrier(3)

    def job(channel):
        counts = []
        for _ in range(3):
            for _ in range(5):
                pool_blobs(channel, b"")
            together.wait(PATIENT)
            counts.append(store.num_keys())
            together.wait(PATIENT)
        return counts

    assert len(set(in_threads(store, job)[0])) == 1


@pytest.mark.parametrize("kind", ["served by rank 0", "served by another process", "file"])
def test_keys_stay_flat_over_saves_loads_and_failures(tmp_path, kind):
    path = tmp_path / "checkpoint"

    def job(rank):
        if kind == "file":
            dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=3)
        counts = []
        for step in range(6):
            state = state_at(step, rank) | {"long": "x" * 20_000 * (step + 1)}
            bad = {"bad": object()} if rank == step % 3 else state
            assert attempt(shardkeep.save, bad, path, overwrite=True).error is StateError
            assert attempt(shardkeep.save, state, path, overwrite=True).error is None
            assert call("load", path, rank).error is None
            assert call("save", path, rank, step).error is None
            counts.append(key_count())
        return counts

    counts = run_ranks(3, job, init=kind != "file", store_in_rank0=kind == "served by rank 0")[0]
    assert len(set(counts)) == 1, counts
    assert steps_in(path) == [5] * 3


def test_no_collective_runs_on_the_training_group(tmp_path):
    whole = torch.arange(24.0).view(4, 6)

    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        rows = DTensor.from_local(whole.chunk(2)[rank].clone(), mesh, [Shard(0)])
        columns = DTensor.from_local(torch.zeros(4, 3), mesh, [Shard(1)])

        def refuse(*args, **options):
            raise AssertionError("a collective ran")

        for module in (dist, dist.distributed_c10d):
            for name in dir(module):
                if name.endswith(("_object", "_object_list")) or name == "new_group":
                    setattr(module, name, refuse)
        before = dist.group.WORLD._get_sequence_number_for_group()
        shardkeep.save({"weight": rows, "step": 3}, tmp_path)
        shardkeep.load({"weight": columns}, tmp_path, share_reads=True)
        assert dist.group.WORLD._get_sequence_number_for_group() == before
        dist.barrier()
        assert dist.group.WORLD._get_sequence_number_for_group() > before
        assert torch.equal(columns.to_local(), whole.chunk(2, 1)[rank])

    run_ranks(2, job)


FILE_STORE_JOB = """
import atexit, sys, threading, torch
# This runs after shardkeep's own handlers, which are registered later.
atexit.register(lambda: print(*(thread.name for thread in threading.enumerate()), sep=","))
folder, rank, how = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
torch.distributed.barrier()
if "checkpoints" in how:
    import shardkeep
    state = {"weight": torch.ones(3)}
    shardkeep.save_async(state, f"{folder}/checkpoint").wait()
    shardkeep.load(state, f"{folder}/checkpoint", share_reads=True)
if rank or "destroys" in how:
    torch.distributed.destroy_process_group()
"""


def test_a_file_store_is_removed_at_exit_as_it_is_without_shardkeep(tmp_path):
    """The next job whose rendezvous used a file left behind would read this one's addresses."""

    def leaves_the_file(*how):
        """On the way, check the cause: Python does not free a Store while a thread is left."""
        folder = tmp_path / "-".join(["job", *how])
        folder.mkdir()

        def run(rank):
            command = [sys.executable, "-c", FILE_STORE_JOB, folder, str(rank), *how]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
            done = subprocess.run(command, env=environment, timeout=120, check=True, stdout=subprocess.PIPE, text=True)
            assert done.stdout.splitlines()[-1] == "MainThread"

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run, range(2)))
        return (folder / "store").exists()

    assert not leaves_the_file("checkpoints", "destroys")
    # Where a rank does not destroy its group, some builds of torch leave the file by themselves. On those, only
    # the check of the threads can fail.
    assert not leaves_the_file("checkpoints") or leaves_the_file()


def test_a_timeout_that_means_never(tmp_path):
    whole, timeout = torch.arange(4 << 20, dtype=torch.int32), sys.maxsize

    def job(rank):
        shardkeep.save({"w": whole}, tmp_path, timeout=timeout)
        shardkeep.load(state := {"w": torch.zeros_like(whole)}, tmp_path, timeout=timeout, share_reads=True)
        return torch.equal(state["w"], whole)

    assert run_ranks(2, job) == [True, True]
