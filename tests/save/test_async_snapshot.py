"""An async save holds the state as it was at the call, whatever happens to it afterwards."""

import copy
import os
import threading
import time
from collections import deque
from functools import partial

import models
import numpy as np
import pytest
import torch
import torch.distributed as dist
from async_saves import MIB, held, hurry, noise, slow_copies
from models import Net, assert_equal, joined, plain, read_snapshot
from ranks import run_ranks
from states import Holder, exact

import shardkeep as sk
from shardkeep._save import arena, staging
from shardkeep._save.pipeline import Save


def every_kind(rank):
    torch.manual_seed(0)
    tied, norm = torch.randn(9), torch.nn.BatchNorm1d(3)
    norm.running_mean += rank
    return {
        "plain": torch.randn(70, 1030),
        "views": [torch.randn(40, 50).t(), torch.randn(99)[1::2], torch.randn(5).expand(3, 5)],
        "lazy": torch.randn(7, dtype=torch.complex64).conj(),
        "odd": [torch.tensor(1.5), torch.empty(0, 2), torch.arange(3, dtype=torch.uint8), torch.randn(5).bfloat16()],
        "tied": [tied, tied],
        "numpy": [np.arange(12.0), np.arange(12)[::-1], np.array(["a", "b"])],
        "shard": sk.Shard(torch.full((2, 3), rank + 1.0), (4, 3), (2 * rank, 0)),
        "parts": sk.Parts([sk.Shard(torch.full((1,), at + 1.0), (4,), (at,)) for at in (rank, rank + 2)]),
        "own": sk.PerRank({"tensor": torch.full((4,), rank + 1.0), "list": [rank]}),
        "object": Holder({"same": torch.ones(3), "differs": torch.full((3,), rank + 1.0), "seen": [1, 2]}),
        "norm": norm,
        "values": {"list": [1], "large": list(range(3000)), "deque": deque([1]), "bytes": bytearray(b"ab")},
        "generator": torch.Generator().manual_seed(3),
        "rng": sk.RNG(),
    }


def spoil(value):
    if isinstance(value, torch.Tensor):
        value.untyped_storage().fill_(7)
    elif isinstance(value, np.ndarray):
        value[:] = 7
    elif isinstance(value, dict | list):
        for each in list(value.values() if isinstance(value, dict) else value):
            spoil(each)
        value.clear()
    elif isinstance(value, deque | bytearray):
        value.append(7)
    elif isinstance(value, torch.Generator):
        value.manual_seed(7)
    elif hasattr(value, "state_dict"):
        spoil(value.state_dict())
    elif isinstance(value, sk.Shard | sk.PerRank | sk.Parts):
        spoil([getattr(value, name, None) for name in ("tensor", "value", "parts")])
    elif isinstance(value, sk.RNG):
        torch.manual_seed(7)


@pytest.mark.parametrize("route", ["little", "planned", "late"])
def test_every_kind_of_state_is_saved_as_it_was(route, tmp_path):
    caps = [None, 0, 100, MIB]

    def rank(rank):
        hurry(0.01 if route == "late" else 20)
        slow_copies(0.001)
        if route != "little":
            staging._LITTLE = 0
        sk.save(every_kind(rank), tmp_path / "expected")
        for cap in caps:
            state = every_kind(rank)
            if route == "late" and rank == 1:
                time.sleep(0.1)
            with held(Save, "_decide_commit"):
                pending = sk.save_async(state, tmp_path / str(cap), staging_bytes=cap, overlap=cap == MIB)
                spoil(state)
            pending.wait()

    run_ranks(2, rank)
    for cap in caps:
        assert sk.diff(tmp_path / "expected", tmp_path / str(cap)).ok, cap
    saved = sk.read(tmp_path / "None")
    for key in ("plain", "views", "lazy", "odd", "tied", "numpy", "values"):
        assert exact(saved[key]) == exact(every_kind(0)[key])


@pytest.mark.parametrize("overlap", [False, True])
def test_adams_counter_belongs_to_the_same_step_as_the_weights(overlap, tmp_path):
    run = plain(Net(0)).train([1])
    expected = run.snapshot()
    with held(Save, "write"):
        pending = sk.save_async(run.state(), tmp_path, overlap=overlap)
        run.train([2])
        assert not pending.done()
    pending.wait()
    assert_equal(read_snapshot(tmp_path), expected)
    assert expected["head.weight:step"] == 1


fused = partial(models.adamw, fused=True)
LAYOUTS = {
    "ddp": models.ddp,
    "ddp-fused": partial(models.ddp, make=fused),
    "fsdp2": models.fsdp2,
    "fsdp2-fused": partial(models.fsdp2, make=fused),
    "fsdp2-foreach": partial(models.fsdp2, make=partial(models.adamw, foreach=True)),
    "fsdp1": partial(models.fsdp1, use_orig_params=False),
    "fsdp1-originals": partial(models.fsdp1, use_orig_params=True),
    "zero": models.zero,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_overlap_runs_forward_and_backward_before_the_copy_and_the_step_after(layout, tmp_path):
    def rank(rank):
        run = LAYOUTS[layout](Net(0)).train([0])
        slow_copies(0.001)
        expected = {}
        for step, cap in enumerate([None, 700], 1):
            expected[step] = run.snapshot()
            with held(Save, "plan"):
                pending = sk.save_async(run.state(), tmp_path / str(step), overlap=True, staging_bytes=cap)
                run.backward(step)
            run.optimizer.step()
            pending.wait()
        return expected

    results = run_ranks(2, rank)
    for step in (1, 2):
        assert_equal(read_snapshot(tmp_path / str(step)), joined(each[step] for each in results))


@pytest.mark.clocked
def test_a_late_rank_holds_neither_the_call_nor_the_step(tmp_path):
    def rank(rank):
        hurry(0.01)
        staging._LITTLE = 0
        run = plain(Net(0), fused).train([0])
        expected = run.snapshot()
        if rank == 1:
            dist.barrier()
        pending = sk.save_async(run.state(), tmp_path, overlap=True, timeout=10)
        run.model.first.scale.zero_()
        run.train([1, 2])
        if rank == 0:
            dist.barrier()
        pending.wait()
        return expected

    expected = joined(run_ranks(2, rank))
    assert_equal(read_snapshot(tmp_path), expected)


def test_a_step_that_was_compiled_before_the_save_waits(tmp_path):
    def rank(rank):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        model(torch.ones(2)).sum().backward()
        slow_copies(0.1)
        for number in range(2):
            step()
            expected = copy.deepcopy(dict(model.state_dict()))
            pending = sk.save_async({"model": model, "optimizer": optimizer}, tmp_path / str(number), overlap=True)
            step()
            pending.wait()
            assert_equal(dict(sk.read(tmp_path / str(number))["model"]), expected)

    run_ranks(1, rank)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1-originals"])
def test_a_change_that_version_counters_show_fails_the_save_on_all_ranks(layout, tmp_path):
    def rank(rank):
        run = LAYOUTS[layout](Net(0)).train([0])
        weight = next(each for each in run.model.parameters() if each.numel())
        for tensor in (weight, run.optimizer.state[weight]["exp_avg"]):
            with held(Save, "plan"), torch.no_grad():
                pending = sk.save_async(run.state(), tmp_path / "ckpt", overlap=True)
                if rank == 0:
                    tensor.mul_(2)
            with pytest.raises(sk.CheckpointError, match=r"embed\.weight.*changed while being copied") as caught:
                pending.wait()
            assert caught.value.ranks == [0]
            if rank == 1:
                with torch.no_grad():
                    tensor.mul_(2)

    run_ranks(2, rank)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_overlap_defers_neither_buffers_nor_other_models_and_survives_a_swap_of_data(tmp_path):
    run, average = plain(Net(0)).train([0]), Net(1)
    expected, expected_average = run.snapshot(), copy.deepcopy(dict(average.state_dict()))
    with held(Save, "plan"):
        pending = sk.save_async(run.state() | {"average": average}, tmp_path, overlap=True)
        run.model.first.scale.zero_()
        spoil(average)
        run.model.head.weight.data = torch.zeros_like(run.model.head.weight)
    pending.wait()
    assert_equal(read_snapshot(tmp_path), expected)
    assert_equal(dict(sk.read(tmp_path)["average"]), expected_average)


def test_an_optimizer_that_takes_no_hooks_is_copied_at_the_call(tmp_path):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.state = inner.param_groups, inner.state
            self.state_dict, self.step = inner.state_dict, inner.step

    run = plain(Net(0), lambda parameters: Wrapper(fused(parameters))).train([0])
    expected = run.snapshot()
    with held(Save, "plan"):
        pending = sk.save_async(run.state(), tmp_path, overlap=True)
        run.train([1])
    pending.wait()
    assert_equal(read_snapshot(tmp_path), expected)


def test_a_copy_that_outlives_its_aborted_save_cannot_spoil_the_next(tmp_path, monkeypatch):
    model = torch.nn.Linear(300, 300, bias=False)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    entered, release, finished, copy_memory = *(threading.Event() for _ in range(3)), arena.copy_memory

    def stuck(*args):
        entered.set()
        release.wait(20)
        copy_memory(*args)
        finished.set()

    monkeypatch.setattr(arena, "copy_memory", stuck)
    pending = sk.save_async(state, tmp_path, overlap=True)
    assert entered.wait(20) and pending.abort()
    monkeypatch.undo()
    with held(Save, "write"):
        pending = sk.save_async({"next": noise(4096)}, tmp_path)
        release.set()
        assert finished.wait(20)
    pending.wait()
    assert_equal(sk.read(tmp_path), {"next": noise(4096)})


def test_threads_that_save_at_once_do_not_share_memory(tmp_path):
    together = threading.Barrier(2)

    class Meeting(Holder):
        def state_dict(self):
            together.wait(20)
            return self.state

    def save(number):
        pending[number] = sk.save_async(Meeting({"x": noise(MIB, number)}), tmp_path / str(number))

    pending, threads = {}, [threading.Thread(target=save, args=(number,)) for number in range(2)]
    with held(Save, "write"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for number in range(2):
        pending[number].wait()
        assert_equal(dict(sk.read(tmp_path / str(number))), {"x": noise(MIB, number)})


def test_a_small_file_is_saved_as_it_was(tmp_path):
    (file := tmp_path / "config").write_text("old")
    with held(Save, "plan"):
        pending = sk.save_async({"step": 1}, tmp_path / "ckpt", files={"config": file})
        file.unlink()
    pending.wait()
    assert [path.read_text() for path in (tmp_path / "ckpt").glob("*/files/config")] == ["old"]


def test_a_large_file_that_changes_after_the_call_fails_the_save(tmp_path):
    (file := tmp_path / "large").touch()
    os.truncate(file, 33 * MIB)
    with held(Save, "plan"):
        pending = sk.save_async({"step": 1}, tmp_path / "ckpt", files={"large": file})
        file.write_text("new")
    with pytest.raises(sk.CheckpointError, match="'large'.* changed"):
        pending.wait()
