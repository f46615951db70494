"""Bytes between ranks: shared reads, what a transfer costs a process, and peers that fail."""

import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import PATIENT
from nodes import LARGE, failure_of, load_and_check, state_of, watch_reads, whole
from ranks import Job, run_ranks, serve_store

import shardkeep as sk
from shardkeep._load import stripes
from shardkeep._storage.posix import PosixDirectory

MIB = 1 << 20
HUGE = (8192, 4096)  # 128 MiB: more than all owners keep


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`a` and `b` are private directories with 32 MiB, and `shared` has 128 MiB."""
    root = tmp_path_factory.mktemp("transfers")

    def rank(rank):
        sk.save(state_of(LARGE), root / "ab"[rank])
        sk.save(state_of(HUGE), root / "shared")

    run_ranks(2, rank)
    return root


@pytest.mark.parametrize(
    ("remote", "share_reads", "times"), [(False, True, 1), (True, None, 1), (False, None, 3), (True, False, 3)]
)
def test_rows_to_columns_are_read_once_where_that_is_chosen(saved, remote, share_reads, times):
    def rank(rank):
        PosixDirectory.is_remote, stripes._LAG_TIMEOUT = remote, PATIENT  # a rank that lags too far reads again
        reads = watch_reads()
        load_and_check(saved / "shared", HUGE, 1, share_reads=share_reads)
        return sum(reads)

    assert sum(run_ranks(3, rank)) == pytest.approx(times * 128 * MIB, abs=MIB)


@pytest.mark.parametrize(("nodes", "share_reads"), [("aaaabbbb", None), ("abx", True)])
def test_replicas_on_private_directories_are_read_once(saved, nodes, share_reads):
    def rank(rank):
        stripes._LAG_TIMEOUT = PATIENT
        reads, target = watch_reads(), {"w": torch.zeros(LARGE, dtype=torch.int32)}
        sk.load(target, saved / nodes[rank], share_reads=share_reads)
        assert torch.equal(target["w"], whole(LARGE))
        return sum(reads)

    assert sum(run_ranks(len(nodes), rank)) == pytest.approx(32 * MIB, abs=MIB)


def delay_stripes(wait):
    from shardkeep._load.peer_files import PeerFiles

    real = PeerFiles.read_stripe
    PeerFiles.read_stripe = lambda *args: (wait(), real(*args))[1]


@pytest.mark.clocked
def test_a_slow_rank_causes_no_second_read(saved):
    def rank(rank):
        reads = watch_reads()
        if rank == 1:
            delay_stripes(lambda: time.sleep(0.05))
        load_and_check(saved / "shared", HUGE, 1, share_reads=True)
        return sum(reads)

    assert sum(run_ranks(3, rank)) == pytest.approx(128 * MIB, abs=MIB)


def test_a_rank_that_stands_still_does_not_hold_up_the_others(saved, tmp_path):
    def rank(rank):
        from shardkeep._io.tensor_reads import Reads

        def wait():
            while len(list(tmp_path.iterdir())) < 2:
                time.sleep(0.01)

        stripes._LAG_TIMEOUT = 0.1
        reads, run = watch_reads(), Reads.run
        Reads.run = lambda *args: (run(*args), (tmp_path / str(rank)).touch())
        if rank == 1:
            delay_stripes(wait)
        load_and_check(saved / "shared", HUGE, 1, share_reads=True)
        return sum(reads)

    assert sum(run_ranks(3, rank)) > 129 * MIB


def test_a_rank_that_was_left_behind_holds_nobody_up_until_it_has_caught_up(monkeypatch):
    monkeypatch.setattr(stripes, "_LAG_TIMEOUT", 0)
    monkeypatch.setattr(stripes, "owners", lambda plan: [((0, number), 0, [0, 1]) for number in range(8)])
    owner = stripes.Stripes(lambda number, offset, buffer: len(buffer), lambda: False)
    owner.expect(None, 0)

    def is_kept_for(rank, number):
        with owner.visit((0, number), rank, 1) as data:
            return data is not None

    assert all(is_kept_for(0, number) for number in range(6))
    assert [is_kept_for(1, number) for number in range(8)] == [False] * 6 + [True] * 2
    owner.clear()


def test_share_reads_is_checked(saved):
    with pytest.raises(sk.CheckpointError, match="share_reads must be"):
        sk.load({"step": 0}, saved / "shared", share_reads="no")


def kib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("share_reads", [False, True])
def test_memory_does_not_grow_with_the_bytes_traded(saved, share_reads):
    def rank(rank):
        target = {"w": torch.ones(HUGE, dtype=torch.int32)}
        Path("/proc/self/clear_refs").write_text("5")
        before = kib("VmRSS")
        report = sk.load(target, saved / ("shared", "absent")[rank], share_reads=share_reads)
        return (kib("VmHWM") - before) << 10, report.peer_bytes

    results = run_ranks(2, rank)
    assert results[1][1] >= 128 * MIB
    assert all(extra < 96 * MIB for extra, _ in results)


def test_threads_descriptors_and_keys_do_not_pile_up(tmp_path):
    def rank(rank):
        sk.save(state_of(), tmp_path / "abc"[rank])
        store, counts = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])), []
        for _ in range(8):
            load_and_check(tmp_path / "bca"[rank], dim=1)
            dist.barrier()
            counts.append([*(len(os.listdir(f"/proc/self/{each}")) for each in ("task", "fd")), store.num_keys()])
            dist.barrier()
        return counts, [thread.name for thread in threading.enumerate() if "peers" in thread.name]

    for counts, threads in run_ranks(3, rank):
        assert not threads
        for column in zip(*counts, strict=True):
            assert min(column[-3:]) <= max(column[:3]), counts


def test_more_peers_than_connections(tmp_path):
    def rank(rank):
        from shardkeep._comm import transport

        transport._MOST_OPEN = transport._MOST_SERVED = 2
        transport._LINGER = 0.02
        sk.save(state_of(), tmp_path / str(rank))
        load_and_check(tmp_path / str(rank), dim=1)

    run_ranks(6, rank)


@pytest.mark.parametrize(
    ("fate", "victim", "share_reads"),
    [(signal.SIGKILL, 1, False), (signal.SIGSTOP, 1, False), (signal.SIGKILL, 0, True), (signal.SIGSTOP, 0, True)],
)
@pytest.mark.clocked
def test_a_peer_that_fails_in_a_transfer_is_named_alone(saved, fate, victim, share_reads):
    def rank(rank):
        large = []

        def strike(size):
            large.extend([size] * (size > MIB))
            if len(large) >= 3:
                os.kill(os.getpid(), fate)

        if rank == victim:
            watch_reads(strike)
        target = state_of(LARGE, 1)
        dist.barrier()
        started = time.monotonic()
        failure = failure_of(sk.load, target, saved / "abx"[rank], timeout=1.5, share_reads=share_reads)
        return failure, time.monotonic() - started

    with Job(3, rank, deadline=30) as job:
        for (_, message, ranks, modified), seconds in job.results([rank for rank in range(3) if rank != victim]):
            assert ranks == [victim] and f"rank {victim}" in message.lower() and modified
            assert seconds < 1.5 + 2 + 1  # the timeout, the promised margin, and the time until the strike


def test_a_peers_storage_error_names_the_peer(saved):
    def rank(rank):
        def fail(size):
            raise OSError(5, "Input/output error")

        if rank == 2:
            watch_reads(fail)
        return failure_of(
            sk.load,
            {"w": sk.Shard(torch.zeros(LARGE, dtype=torch.int32)[: 4096 * (rank == 0)], LARGE, (0, 0))},
            saved / "xab"[rank],
        )

    assert all(ranks == [2] and "EIO" in message for _, message, ranks, _ in run_ranks(3, rank))


@pytest.mark.parametrize("victim", [0, 1])  # the rank that answers, and the one that asks
def test_the_message_when_gloo_cannot_connect(saved, victim):
    def rank(rank):
        if rank == victim:
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
        failure = failure_of(sk.load, {"norm": torch.zeros(9)}, saved / ("shared", "absent")[rank])
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        sk.load({"norm": torch.zeros(9)}, saved / ("shared", "absent")[rank])
        return failure

    for _, message, ranks, modified in run_ranks(2, rank, deadline=30):
        assert "GLOO_SOCKET_IFNAME" in message and "no-such-card" in message
        assert (ranks, modified) == ([victim], False)


def test_shared_reads_fall_back_to_storage_when_gloo_cannot_connect(tmp_path):
    def rank(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
        sk.save(state_of(), tmp_path)
        return load_and_check(tmp_path, dim=1, share_reads=True).peer_bytes

    assert run_ranks(2, rank, deadline=30) == [0, 0]


SCRIPT = """
import sys, torch, torch.distributed as dist, shardkeep as sk
dist.init_process_group("gloo")
state = {"w": torch.zeros(4096, 2048, dtype=torch.int32)}
print(sk.load(state, sys.argv[1]).peer_bytes > 0, int(state["w"][-1, -1]))
"""


def test_a_plain_script_exits_cleanly_after_a_load_from_peers(saved):
    store = serve_store()
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    job["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, saved / node], env=os.environ | job | {"RANK": rank}, **pipes)
        for rank, node in ("0b", "1a")
    ]
    try:
        for process in processes:
            out, err = process.communicate(timeout=60)
            assert (process.returncode, out.splitlines()[-1], err) == (0, f"True {int(whole(LARGE)[-1, -1])}", "")
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_team_on_distant_storage_reads_ahead_and_reads_each_byte_once(saved, world_size):
    """Each rank has far more threads than a connection has lanes."""

    def rank(rank):
        PosixDirectory.is_remote, PosixDirectory.latency, stripes._LAG_TIMEOUT = True, 0.03, PATIENT
        arrived, together = itertools.count(), threading.Barrier(10)
        reads = watch_reads(lambda size: size > MIB and next(arrived) < together.parties and together.wait(30))
        target = {"w": torch.zeros(HUGE, dtype=torch.int32)}
        sk.load(target, saved / "shared", timeout=30)
        assert torch.equal(target["w"], whole(HUGE))
        return sum(reads)

    assert sum(run_ranks(world_size, rank)) == pytest.approx(128 * MIB, abs=MIB)
