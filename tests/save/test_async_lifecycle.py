"""How an async save ends: by itself, by an abort, by a failure, or with the program."""

import contextlib
import errno
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from async_saves import MIB, held, noise
from models import assert_equal
from ports import free_port
from ranks import Died, Job, run_ranks

import shardkeep as sk
from shardkeep import _progress as progress
from shardkeep._formats.native import writer
from shardkeep._save.folder import SaveFolder
from shardkeep._save.pipeline import Save
from shardkeep._torch_internals import group_store


def sharded(rank, value):
    return {"x": sk.Shard(torch.full((4,), float(value)), (8,), (4 * rank,))}


def files_in(path):
    return sorted(each for each in path.rglob("*") if each.is_file())


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def full_disk():
    return mock.patch.object(writer, "write_file", side_effect=OSError(errno.ENOSPC, "No space left on device"))


def test_it_commits_by_itself_and_a_timed_wait_leaves_it_running(tmp_path):
    with held(Save, "write"):
        pending = sk.save_async({"step": 3}, tmp_path)
        with pytest.raises(TimeoutError, match="still under way"):
            pending.wait(0.01)
        assert not pending.done()
    until(lambda: list(tmp_path.glob("shardkeep-*.json")))
    assert sk.read(tmp_path) == {"step": 3}
    assert set(pending.wait().seconds) == {"pause", "wait", "plan", "stage", "write", "commit"}
    assert pending.done() and not pending.abort()
    assert pending.wait().bytes == sum(file.stat().st_size for file in files_in(tmp_path))


def test_a_load_waits_for_the_pending_save(tmp_path):
    sk.save_async({"x": noise(20 * MIB)}, tmp_path)
    target = {"x": noise(20 * MIB, 1)}
    sk.load(target, tmp_path)
    assert_equal(target["x"], noise(20 * MIB))


def test_collectives_run_beside_50_saves(tmp_path):
    def rank(rank):
        before = dist.group.WORLD._get_sequence_number_for_group()
        for step in range(50):
            pending = sk.save_async(sharded(rank, step), tmp_path, overwrite=True)
            dist.barrier()
            dist.all_reduce(total := torch.tensor(step + rank))
            assert total == 2 * step + 1
        pending.wait()
        assert dist.group.WORLD._get_sequence_number_for_group() == before + 100

    run_ranks(2, rank)
    assert sk.read(tmp_path)["x"].tolist() == [49] * 8


def test_a_writer_that_raises_fails_all_ranks_and_the_next_save_works(tmp_path):
    def rank(rank):
        with full_disk() if rank == 1 else contextlib.nullcontext():
            pending = sk.save_async(sharded(rank, 1), tmp_path)
            with pytest.raises(sk.CheckpointError, match=r"rank 1 \(host .*No space left") as caught:
                pending.wait()
        assert caught.value.ranks == [1]
        sk.save_async(sharded(rank, 2), tmp_path).wait()

    run_ranks(2, rank)
    assert sk.read(tmp_path)["x"].tolist() == [2] * 8
    assert len(files_in(tmp_path)) == 3


@pytest.mark.clocked
def test_a_writer_that_exits_is_named(tmp_path):
    def rank(rank):
        sk.save(sharded(rank, 1), tmp_path)
        if rank == 1:
            writer.write_file = lambda *_: os._exit(9)
        with pytest.raises(sk.CheckpointError, match=r"Rank 1 .*dead") as caught:
            sk.save_async(sharded(rank, 2), tmp_path, overwrite=True, timeout=1).wait()
        sk.save_async({"alone": 1}, tmp_path / "next", collective=False).wait()
        return caught.value.ranks

    with Job(2, rank) as job:
        assert job.results() == [[1], Died(9)]
    assert sk.read(tmp_path)["x"].tolist() == [1] * 8


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [({"x": object()}, {}, "'x'"), ({}, {"staging_bytes": -1}, "staging_bytes"), ({}, {"timeout": 0}, "timeout")],
)
def test_bad_input_on_one_rank_is_raised_by_wait_on_all(state, options, message, tmp_path):
    def rank(rank):
        pending = sk.save_async(state, tmp_path, **options) if rank else sk.save_async({}, tmp_path)
        with pytest.raises(sk.CheckpointError, match=f"rank 1 .*{message}"):
            pending.wait()

    run_ranks(2, rank)


def test_a_failure_is_logged_once_if_nobody_asks_and_is_still_raised(tmp_path, caplog):
    with full_disk(), caplog.at_level(logging.ERROR):
        pending = sk.save_async({"x": torch.ones(1)}, tmp_path)
        until(pending.done)
        for _ in range(2):
            with pytest.raises(sk.CheckpointError, match="No space left"):
                pending.wait()
    assert ["No space left" in record.getMessage() for record in caplog.records] == [True]


def test_a_failure_behind_a_late_abort_is_logged(tmp_path, caplog):
    def fail(*_):
        entered.set()
        until(lambda: pending._asking)
        raise OSError(errno.EIO, "Input/output error")

    entered = threading.Event()
    with mock.patch.object(SaveFolder, "remove_superseded", fail):
        with held(Save, "plan"):
            pending = sk.save_async({"x": 1}, tmp_path)
        assert entered.wait(20) and not pending.abort()
    assert "Input/output error" in caplog.text and "committed all the same" in caplog.text


def test_a_thread_that_cannot_start_fails_the_save_and_not_the_next(tmp_path):
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        pending = sk.save_async({"x": 1}, tmp_path)
    with pytest.raises(sk.CheckpointError, match="can't start new thread"):
        pending.wait(20)
    sk.save_async({"x": 2}, tmp_path).wait()
    assert sk.read(tmp_path) == {"x": 2}


@pytest.mark.parametrize(("aborter", "dead"), [(0, None), (2, None), (1, 0), (0, 2)])
@pytest.mark.clocked
def test_an_abort_on_one_rank_stops_all_and_leaves_the_earlier_checkpoint(aborter, dead, tmp_path):
    def rank(rank):
        def endless(*args):
            if rank != dead:
                write_file(*args)
            store.add("writing", 1)
            if rank == dead:
                os._exit(9)
            while True:
                progress.tick()
                time.sleep(0.005)

        state = {"x": sk.Shard(torch.ones(1), (3,), (rank,))}
        sk.save(state, tmp_path)
        before, store = files_in(tmp_path), group_store(dist.group.WORLD).clone()
        dist.barrier()
        write_file, writer.write_file = writer.write_file, endless
        state["x"].tensor.zero_()
        pending = sk.save_async(state, tmp_path, overwrite=True)
        if rank == aborter:
            until(lambda: store.add("writing", 0) == 3)
            assert pending.abort()
        with pytest.raises(sk.CheckpointError, match=f"Rank {aborter} .*aborted"):
            pending.wait(5)  # the save's own timeout is 300 s
        return before

    with Job(3, rank) as job:
        results = job.results()
    assert [isinstance(result, Died) for result in results] == [rank == dead for rank in range(3)]
    assert files_in(tmp_path) == results[aborter]
    assert sk.read(tmp_path)["x"].tolist() == [1] * 3


def test_an_abort_that_races_the_commit_tells_the_truth(tmp_path):
    def rank(rank):
        def timed_commit(self, *args):
            reached.set()
            time.sleep(0.002)
            return commit(self, *args)

        sk.save(sharded(rank, -1), tmp_path)
        commit, Save.commit, current, outcomes = Save.commit, timed_commit, -1, []
        for step, delay in enumerate([None, *(0.0004 * number for number in range(18)), 60]):
            reached, claims = threading.Event(), [None, None]
            with held(Save, "write") if delay is None else contextlib.nullcontext():
                pending, beat = sk.save_async(sharded(rank, step), tmp_path, overwrite=True), None
                if delay is None:
                    pending._call.interrupt(sk.CheckpointError("aborted"))
            if rank == step % 2:
                if delay is not None:
                    reached.wait(20)
                    pending._ended.wait(delay)
                beat = pending.abort()
            try:
                committed = bool(pending.wait())
            except sk.CheckpointError:
                committed = False
            dist.all_gather_object(claims, (beat, committed))
            assert claims[0][1] == claims[1][1] == (not claims[step % 2][0])
            current = step if committed else current
            assert sk.read(tmp_path)["x"].tolist() == [current] * 8
            assert len(files_in(tmp_path)) == 3
            outcomes.append(committed)
            dist.barrier()
        assert not outcomes[0] and outcomes[-1]

    run_ranks(2, rank)


def test_an_interrupt_during_the_call_fails_the_save(tmp_path):
    def rank(rank):
        def interrupting(self, *args):
            os.kill(os.getpid(), signal.SIGINT)
            assert raised.wait(20)
            return plan(self, *args)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        raised, plan = threading.Event(), Save.plan
        with mock.patch.object(Save, "plan", interrupting), pytest.raises(KeyboardInterrupt):
            sk.save_async({"x": noise(20 * MIB)}, tmp_path)
        raised.set()
        sk.save({"x": 1}, tmp_path)

    run_ranks(1, rank)
    assert sk.read(tmp_path) == {"x": 1}


def test_a_forked_child_does_not_wait_for_its_parents_save(tmp_path):
    def rank(rank):
        with held(Save, "commit") as entered:
            pending = sk.save_async({"x": torch.ones(3)}, tmp_path / "parent")
            entered.wait(20)
            child = multiprocessing.get_context("fork").Process(target=sk.load, args=({"x": 0}, tmp_path / "old"))
            child.start()
            child.join(20)
            child.kill()
        pending.wait()
        return child.exitcode

    sk.save({"x": 1}, tmp_path / "old")
    assert run_ranks(1, rank) == [0]
    assert sk.read(tmp_path / "parent")["x"].tolist() == [1] * 3


SCRIPT = """
import atexit, sys, threading
import torch, torch.distributed as dist
import shardkeep as sk
from shardkeep._save.pipeline import Save

def after_main(*args, write=Save.write):
    threading.main_thread().join()
    write(*args)

Save.write = after_main
dist.init_process_group("gloo")
rank = dist.get_rank()
state = {"x": sk.Shard(torch.full((3 << 20,), rank + 1.0), (6 << 20,), (rank * (3 << 20),))}
atexit.register(sk.save_async, {"rank": rank}, f"{sys.argv[1]}/{rank}", collective=False)
sk.save_async(state, sys.argv[1] + "/ckpt")
if rank == 0 or sys.argv[2] == "all":
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("launcher", ["torchrun", "store in rank 0"])
def test_a_script_that_ends_with_a_save_pending_finishes_it(launcher, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if launcher == "torchrun":
        options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        launches = [(["-m", "torch.distributed.run", *options, script, tmp_path, "first"], {})]
    else:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        launches = [([script, tmp_path, "all"], job | {"RANK": rank}) for rank in "01"]
    processes = [
        subprocess.Popen([sys.executable, *arguments], env=environment | extra, stderr=subprocess.PIPE, text=True)
        for arguments, extra in launches
    ]
    try:
        for process in processes:
            errors = process.communicate(timeout=90)[1]
            assert process.returncode == 0 and "Traceback" not in errors and "failed" not in errors, errors
    finally:
        for process in processes:
            process.terminate()
    assert_equal(sk.read(tmp_path / "ckpt")["x"], torch.tensor([1.0, 2.0]).repeat_interleave(3 << 20))
    assert [sk.read(tmp_path / rank) for rank in "01"] == [{"rank": 0}, {"rank": 1}]
