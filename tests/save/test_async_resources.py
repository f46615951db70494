"""What async saves take from the process, and that they give it back."""

import gc
import os
import re
import sys
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from async_saves import MIB, held, hurry, noise
from models import Net, assert_equal, plain
from ranks import Died, Job, run_ranks

import shardkeep as sk
from shardkeep._formats.native import writer
from shardkeep._save import arena, replica_check, staging
from shardkeep._save.pipeline import Save
from shardkeep._torch_internals import group_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def kept():
    return sum(each.size for each in arena._spare)


def test_memory_is_flat_with_the_collector_off(tmp_path):
    def rank(rank):
        gc.disable()
        sizes = []
        for step in range(20):
            state = {"x": torch.full((32 * MIB,), float(step))}
            sk.save_async(state, tmp_path, overwrite=True).wait()
            sizes.append(resident())
        return sizes

    (sizes,) = run_ranks(1, rank)
    assert max(sizes) - sizes[0] < 32 * MIB  # a quarter of one copy


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_a_kept_handle_does_not_keep_the_state(overlap, fails, tmp_path):
    run, tensor = plain(Net(0)).train([0]), noise(20 * MIB)
    alive = [weakref.ref(tensor), weakref.ref(run.optimizer.state[run.model.head.weight]["exp_avg"])]
    gc.disable()
    try:
        with mock.patch.object(writer, "write_file", (lambda *_: 1 / 0) if fails else writer.write_file):
            pending = sk.save_async(run.state() | {"x": tensor}, tmp_path, overlap=overlap)
            del tensor
            run.optimizer.state.clear()
            pending._thread.join()
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()
    assert pending.abort() == fails


@pytest.mark.parametrize("room", [0, 1])
def test_at_a_limit_on_threads_those_that_started_do_the_work(tmp_path, room):
    start, started = threading.Thread.start, []

    def limited(thread):
        if thread.name == "shardkeep-io":
            if len(started) == room:
                raise RuntimeError("can't start new thread")
            started.append(thread)
        start(thread)

    weight = torch.arange(6 * MIB, dtype=torch.int32)
    with mock.patch.object(threading.Thread, "start", limited):
        sk.save({"w": weight}, tmp_path)
        assert len(started) == room and not any(thread.is_alive() for thread in started)
        assert_equal(sk.read(tmp_path)["w"], weight)


def test_threads_descriptors_and_store_keys_are_flat_over_100_saves(tmp_path):
    def rank(rank):
        run, counts = plain(Net(0)).train([0]), []
        for step in range(100):
            pending = sk.save_async({"model": run.model.head, "step": step}, tmp_path, overwrite=True, overlap=True)
            if step % 10 == 3:
                pending.abort()
            else:
                pending.wait()
            if step in (9, 99):
                for thread in threading.enumerate():
                    if thread.name in ("shardkeep-save", "shardkeep-work"):
                        thread.join(5)
                dist.barrier()
                keys = group_store(dist.group.WORLD).num_keys()
                counts.append((len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), keys))
                dist.barrier()
        return counts

    for early, late in run_ranks(2, rank):
        assert all(after <= before for before, after in zip(early, late, strict=True)), (early, late)


def test_no_child_process_and_no_shared_memory_even_after_a_kill(tmp_path):
    def rank(rank):
        def shared():
            return [line for line in Path("/proc/self/maps").read_text().splitlines() if line.split()[1][3] == "s"]

        before = shared()
        with held(Save, "commit") as entered:
            sk.save_async({"x": torch.ones(32 * MIB)}, tmp_path)
            assert entered.wait(20)
            with pytest.raises(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
            assert shared() == before
            assert not [link for link in Path("/proc/self/fd").iterdir() if "/dev/shm" in os.path.realpath(link)]
            os.kill(os.getpid(), 9)

    with Job(1, rank) as job:
        assert job.results() == [Died(-9)]
    assert not list(tmp_path.glob("*.json"))


def test_a_rank_stages_only_its_share_in_memory_that_was_warmed(tmp_path):
    def rank(rank):
        hurry(20)
        state = {str(number): noise(8 * MIB, number) for number in range(8)}
        before = resident()
        sk.warm_staging(state)
        assert 32 * MIB <= kept() < 33 * MIB and resident() - before >= 31 * MIB
        with mock.patch.object(arena, "allocate", side_effect=AssertionError):
            for _ in range(2):
                sk.save_async(state, tmp_path, overwrite=True).wait()

    run_ranks(2, rank)
    assert_equal(sk.read(tmp_path), {str(number): noise(8 * MIB, number) for number in range(8)})


def test_the_replicas_copied_for_a_late_rank_are_not_kept(tmp_path):
    def rank(rank):
        hurry(20 if rank else 0.01)
        if rank == 1:
            dist.barrier()
        pending = sk.save_async({"x": torch.ones(20 * MIB)}, tmp_path)
        if rank == 0:
            dist.barrier()
        pending.wait()
        return kept()

    assert max(run_ranks(2, rank)) < 42 * MIB


def test_a_late_rank_leaves_the_arena_as_it_was(tmp_path):
    def rank(rank):
        hurry(20)
        state = {str(number): noise(16 * MIB, number) for number in range(4)}
        sk.save_async(state, tmp_path / "on time").wait()
        memory = arena._spare[0]._memory
        hurry(20 if rank else 0.01)
        if rank == 1:
            dist.barrier()
        pending = sk.save_async(state, tmp_path / "late")
        state["0"].zero_()
        if rank == 0:
            dist.barrier()
        pending.wait()
        return arena._spare[0]._memory is memory

    assert run_ranks(2, rank) == [True, True]
    assert_equal(sk.read(tmp_path / "late"), {str(number): noise(16 * MIB, number) for number in range(4)})


@pytest.mark.parametrize("check", [True, False])
def test_a_long_wait_for_the_hashes_of_replicas_is_explained_once(check, tmp_path):
    def rank(rank):
        def slow(*args, real=replica_check.hash_replicas):
            time.sleep(0.5)
            return real(*args)

        hurry(20)
        staging._SLOW_HASHING, replica_check.hash_replicas = 0.4, slow
        with mock.patch.object(staging.log, "warning") as warning:
            for step in range(2):
                sk.save_async({"x": noise(64 * MIB)}, tmp_path / str(step), check_replicas=check).wait()
        return ["check_replicas" in call.args[0] for call in warning.call_args_list]

    assert run_ranks(2, rank) == [[True] * check, []]


def test_a_cap_bounds_the_arena_and_shrinks_one_that_was_larger(tmp_path):
    state = {"large": noise(12 * MIB), **{str(number): noise(MIB, number) for number in range(10)}}
    sk.warm_staging(state)
    for cap in (4 * MIB, 0):
        sk.save_async(state, tmp_path / str(cap), staging_bytes=cap).wait()
        assert cap <= kept() <= cap + 8192
        assert_equal(sk.read(tmp_path / str(cap)), state)


def test_a_forked_worker_does_not_share_the_arena(tmp_path):
    def rank(rank):
        sk.warm_staging({"x": torch.ones(1).expand(16 * MIB)})
        before = resident()
        if (child := os.fork()) == 0:
            os._exit(resident() > before - 48 * MIB)
        return os.waitpid(child, 0)[1]

    assert run_ranks(1, rank) == [0]


@pytest.mark.parametrize(("pins", "attempts"), [(True, 1), (False, 0)])
def test_pinning_that_failed_is_not_tried_at_every_save(pins, attempts):
    own = arena.Arena(pins)
    with mock.patch.object(arena, "pin", return_value=False) as pin:
        for _ in range(3):
            own.reserve([mock.Mock(nbytes=4096, is_cuda=True)])
    assert pin.call_count == attempts


def test_pinned_memory_is_unpinned_after_its_last_copy_has_gone(monkeypatch):
    unpinned = []
    monkeypatch.setattr(arena, "pin", lambda *_: True)
    monkeypatch.setattr(arena, "_unpin", lambda mapping, *_: unpinned.append(mapping.closed))
    own = arena.Arena()
    own.reserve([mock.Mock(nbytes=4096, is_cuda=True)])
    (copy,) = own.copy([torch.ones(8)], None)
    del own
    assert unpinned == [] and copy.tolist() == [1] * 8
    del copy
    assert unpinned == [False]
