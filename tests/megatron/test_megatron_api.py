"""Megatron's API on our engine, with no Megatron: private disks, the stored tree, and where we go beyond it."""

import argparse
import inspect
import itertools
import os
import pickle
import sys
import threading
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

import shardkeep as sk
from shardkeep.megatron import _choosing, _install
from shardkeep.megatron import dist_checkpointing as dc
from shardkeep.megatron.dist_checkpointing.core import CheckpointingException
from shardkeep.megatron.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from shardkeep.megatron.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest
from shardkeep.megatron.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper

shard = ShardedTensor.from_rank_offsets
WHOLE = torch.arange(120.0).view(2, 6, 10)


def test_two_nodes_of_eight_ranks_save_to_private_disks_and_load(tmp_path):
    for node in range(2):
        (tmp_path / str(node)).mkdir()
    args = argparse.Namespace(**{f"option_{n}": n for n in range(900)})

    def work(rank):
        path, values = tmp_path / str(rank // 8), torch.arange(160).chunk(16)
        dc.save({"weight": shard("weight", values[rank], (0, rank, 16)), "args": args}, path)
        for index in (rank, 15 - rank):  # the second lies on the other node
            loaded = dc.load({"weight": shard("weight", torch.empty(10), (0, index, 16))}, path)
            assert torch.equal(loaded["weight"], values[index].float())
        if rank == 15:
            assert dc.load_common_state_dict(path) == {"args": args}
            assert dc.load_tensors_metadata(path)["weight"].global_shape == (160,)
        assert not any(name.startswith("megatron") for name in sys.modules)

    run_ranks(16, work)
    assert [len(list((tmp_path / node).glob("*/rank-*"))) for node in "01"] == [8, 8]


def flat_ranges(source, axis, cuts):
    return [
        ShardedTensor.from_rank_offsets_flat(
            "w", block.flatten()[a:b], tuple(block.shape), (0, layer, 2), (axis + 1, n, 2),
            prepend_axis_num=1, flattened_range=slice(a, b),
        )
        for layer in range(2)
        for n, block in enumerate(source[layer].chunk(2, axis))
        for a, b in itertools.pairwise(cuts)
    ]  # fmt: skip


def test_flattened_ranges_are_stored_in_the_true_shape_beside_objects_and_common_state(tmp_path):
    state = {"model": {"w": flat_ranges(WHOLE, 1, [0, 7, 7, 23, 30]), "o": ShardedObject("rng", [5], (1, 1), (0, 0))}}
    dc.save(state | {"iteration": 3}, tmp_path)
    tree = sk.read(tmp_path)
    assert torch.equal(tree.pop("w"), WHOLE) and tree == {"rng/shard_0.0_1.1": [5], "iteration": 3}
    assert torch.equal(dc.load({"w": shard("w", torch.empty(2, 6, 10))}, tmp_path)["w"], WHOLE)
    wanted = flat_ranges(WHOLE, 0, [0, 11, 11, 30])
    loaded = dc.load({"w": [each.without_data() for each in wanted]}, tmp_path)["w"]
    assert [each.tolist() for each in loaded] == [each.data.tolist() for each in wanted]


@pytest.mark.parametrize("dim", [0, 1])
def test_narrowed_flattened_ranges_make_up_the_narrowed_blocks(dim, tmp_path):
    dc.save({"w": [each.narrow(dim, 1, 2) for each in flat_ranges(WHOLE, 1, [0, 7, 23, 30])]}, tmp_path)
    expected = torch.cat([block.narrow(dim + 1, 1, 2) for block in WHOLE.chunk(2, 2)], 2)
    assert torch.equal(sk.read(tmp_path)["w"], expected)


def test_a_cast_warns_only_if_it_can_lose_information(tmp_path, caplog):
    dc.save({"w": shard("w", WHOLE)}, tmp_path)
    dc.load({"w": shard("w", WHOLE.double())}, tmp_path)
    assert not caplog.text
    assert torch.equal(dc.load({"w": shard("w", WHOLE.bfloat16() * 0)}, tmp_path)["w"], WHOLE.bfloat16())
    assert "'w' (float32 to bfloat16)" in caplog.text


def test_a_refused_load_leaves_the_template_alone(tmp_path):
    dc.save({"a": shard("a", WHOLE), "b": shard("b", WHOLE)}, tmp_path)
    grown = torch.ones(3, 6, 10)
    with pytest.raises(CheckpointingException, match=r"'b' has the global shape \(2, 6, 10\)"):
        dc.load({"a": shard("a", grown, allow_shape_mismatch=True), "b": shard("b", torch.ones(4))}, tmp_path)
    assert grown.eq(1).all()


def test_every_rank_raises_and_the_next_save_works(tmp_path):
    def work(rank):
        def state(**fields):
            return {"w": shard("w", WHOLE[rank], (0, rank, 2), prepend_axis_num=1, **fields)}

        with pytest.raises(FileNotFoundError, match="absent"):
            dc.save(state(), tmp_path / "absent")
        with pytest.raises(CheckpointingException, match="'w' on ranks 0, 1.*a gap"):
            dc.save(state(replica_id=rank), tmp_path)
        with pytest.raises(CheckpointingException, match="'w' has no data"):
            dc.save({"w": state()["w"].without_data()} if rank else state(), tmp_path)
        dc.save(state(), tmp_path)
        with pytest.raises(CheckpointingException, match="'other'"):
            dc.load(state() | ({"x": shard("other", WHOLE)} if rank else {}), tmp_path, strict="raise_unexpected")

    run_ranks(2, work)
    assert torch.equal(sk.read(tmp_path)["w"], WHOLE)


def test_the_fully_parallel_wrapper_spreads_replicated_writes(tmp_path):
    def work(rank):
        strategy = FullyParallelSaveStrategyWrapper(dc.serialization.get_default_save_sharded_strategy())
        for name, chosen in [("main", None), ("spread", strategy)]:
            (tmp_path / name).mkdir(exist_ok=True)
            dc.save({key: shard(key, WHOLE.clone(), replica_id=rank) for key in "ab"}, tmp_path / name, chosen)

    run_ranks(2, work)
    assert [len(list(tmp_path.glob(f"{name}/*/rank-*"))) for name in ("main", "spread")] == [1, 2]
    assert all(torch.equal(value, WHOLE) for value in sk.read(tmp_path / "spread").values())


def test_a_strategy_of_the_users_own_is_refused(tmp_path):
    class Mine(dc.strategies.torch.TorchDistSaveShardedStrategy):
        pass

    with pytest.raises(CheckpointingException, match="Mine"):
        dc.save({}, tmp_path, FullyParallelSaveStrategyWrapper(Mine()))


def test_common_state_with_large_tensors_loads(tmp_path):
    dc.save({"top": torch.arange(1 << 18), "w": shard("w", WHOLE)}, tmp_path)
    assert torch.equal(dc.load_common_state_dict(tmp_path)["top"], torch.arange(1 << 18))
    assert list(dc.load_tensors_metadata(tmp_path)) == ["w"]


def test_removing_tensors_frees_their_space_and_keeps_the_rest(tmp_path):
    state = {key: shard(key, value) for key, value in {"optimizer.m": torch.ones(1 << 18), "w": WHOLE}.items()}
    dc.save(state | {"o": ShardedObject("o", "kept", (1,), (0,)), "top": torch.ones(2)}, tmp_path)
    dc.remove_sharded_tensors(tmp_path, "optimizer")
    assert sorted(dc.serialization.load_sharded_metadata(tmp_path)) == ["o/shard_0_1", "w"]
    assert torch.equal(sk.read(tmp_path)["w"], WHOLE) and list(dc.load_common_state_dict(tmp_path)) == ["top"]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 1 << 16 and sk.verify(tmp_path).ok


def test_a_request_is_finalized_once_it_has_ended_on_all_ranks_and_never_if_it_failed():
    def work(rank):
        queue, release, log = AsyncCallsQueue(), threading.Event(), []

        def slow(first, second, third, *, named):
            assert rank == 0 or release.wait(30)
            log.append((first, second, third, named))

        queue.schedule_async_request(
            AsyncRequest(slow, (1, None, 3), [lambda: log.append("end")], {"named": 4}, lambda: 2)
        )
        queue.schedule_async_request(AsyncRequest(lambda: 1 / rank, (), [lambda: log.append("never")]))
        assert queue.maybe_finalize_async_calls() == [] and queue.get_num_unfinalized_calls() == 2
        release.set()
        with pytest.raises(CheckpointingException, match="ZeroDivisionError"):
            queue.close()
        assert log == [(1, 2, 3, 4), "end"] and queue.get_num_unfinalized_calls() == 0

    run_ranks(2, work)


def test_an_aborted_save_runs_no_finalizer_and_leaves_the_old_checkpoint(tmp_path):
    def work(rank):
        def state(value):
            return {"w": shard("w", torch.full((4,), value), (0, rank, 2))}

        dc.save(state(1), tmp_path)
        queue, release, sync = AsyncCallsQueue(), threading.Event(), os.fsync
        os.fsync = lambda descriptor: (release.wait(30), sync(descriptor))
        request = dc.save(state(2), tmp_path, async_sharded_save=True)
        request.add_finalize_fn(lambda: pytest.fail("finalized"))
        queue.schedule_async_request(request)
        queue.close(abort=True)
        release.set()
        dist.barrier()
        return queue.get_num_unfinalized_calls()

    assert run_ranks(2, work) == [0, 0]
    assert sk.read(tmp_path)["w"].tolist() == [1] * 8


def test_a_request_on_another_queue_is_refused_unless_the_save_was_told_of_it(tmp_path):
    data = WHOLE.clone()
    request = dc.save({"w": shard("w", data)}, tmp_path, async_sharded_save=True)
    for misuse in (lambda: pickle.dumps(request.async_fn), request.finalize_fns[0]):
        with pytest.raises(sk.CheckpointError, match="install"):
            misuse()
    request = dc.save({"w": shard("w", data)}, tmp_path, async_sharded_save=True, async_strategy="nvrx")
    data.zero_()
    pickle.loads(pickle.dumps(request.async_fn))(*request.async_fn_args)  # what a worker process does
    request.execute_finalize_fns(validate_matching_call_idx=False)
    assert torch.equal(sk.read(tmp_path)["w"], WHOLE)


def test_install_follows_the_signatures_of_later_releases(tmp_path):
    def save(sharded_state_dict, checkpoint_dir, sharded_strategy=None, validate_access_integrity=True, novel=None):
        raise AssertionError("not routed")

    real = types.SimpleNamespace(mapping=None, core=types.SimpleNamespace(CheckpointingException=LookupError))
    routed = _install._Router(real).route(save, dc.save)
    assert inspect.signature(routed) == inspect.signature(save)
    twice = {name: shard("w", WHOLE) for name in "ab"}
    with pytest.raises(LookupError, match="overlap"):
        routed(twice, tmp_path, None, True)
    with pytest.raises(sk.CheckpointError, match="'novel'"):
        routed(twice, tmp_path, novel=1)
    routed(twice, tmp_path, None, False, None)
    assert torch.equal(sk.read(tmp_path)["w"], WHOLE)


def test_shards_travel_to_rank_0_only_when_some_ranks_have_changed(tmp_path):
    whole = torch.arange(12.0).reshape(3, 4)

    def job(rank):
        def save(step, cut, replica=0):
            rows = whole[:cut] if rank == 0 else whole[cut:]
            part = ShardedTensor("w", rows + step, rows.dtype, rows.shape, whole.shape, (cut * rank, 0), None)
            state = {"w": part, "both": shard("both", whole + step, replica_id=replica), "step": step}
            (tmp_path / str(step)).mkdir(exist_ok=True)
            dc.save(state, tmp_path / str(step))
            return decide.call_count

        with mock.patch.object(_choosing, "_decide", wraps=_choosing._decide) as decide:
            counts = [save(0, 1, rank), save(1, 1, rank), save(2, 2, rank), save(3, 2, rank)]
            for _ in range(2):  # only rank 1's shard changes, to a second main replica
                with pytest.raises(sk.CheckpointError, match="'both'"):
                    save(9, 2, 0)
            return [*counts, save(4, 2, 1 - rank)]

    assert run_ranks(2, job)[0] == [1, 1, 2, 2, 5]
    for step in range(5):
        saved = sk.read(tmp_path / str(step))
        assert (
            saved["step"] == step and torch.equal(saved["w"], whole + step) and torch.equal(saved["both"], whole + step)
        )
