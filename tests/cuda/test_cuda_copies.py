"""The CUDA path, compared with the same data on the CPU."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from async_saves import MIB, hurry, noise
from devices import DEVICE, gpu_only, needs_device
from models import assert_equal, plain, read_snapshot
from nodes import data_file, flip
from ranks import run_ranks
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import shardkeep as sk
from shardkeep._io import device_copy
from shardkeep._save import arena
from shardkeep.integrations.dcp import ShardkeepReader, ShardkeepWriter

pytestmark = needs_device

DELAY = 1_000_000_000  # GPU cycles, about half a second: far longer than a small save takes to reach its copies

VIEWS = {
    "contiguous": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.t(),
    "columns": lambda tensor: tensor[:, 3:-5],
    "stepped": lambda tensor: tensor[1::2, ::3],
}


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def as_bytes(tensor):
    return tensor.cpu().view(torch.uint8)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
)
def test_every_bit_comes_back(dtype, tmp_path):
    sizes = {"one": 1, "small": 1001, "several requests": 9 * MIB // dtype.itemsize + 3}
    saved = {name: torch.randint(256, (size * dtype.itemsize,), dtype=torch.uint8) for name, size in sizes.items()}
    sk.save({name: data.to(DEVICE).view(dtype) for name, data in saved.items()}, tmp_path)
    assert_equal({name: as_bytes(tensor) for name, tensor in sk.read(tmp_path).items()}, saved)
    target = {name: torch.zeros_like(data, device=DEVICE).view(dtype) for name, data in saved.items()}
    sk.load(dict(target), tmp_path)
    assert_equal({name: as_bytes(tensor) for name, tensor in target.items()}, saved)


def test_scalar_empty_and_bool_tensors_beside_cpu_ones(tmp_path):
    saved = {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "mask": random(7) > 0}
    sk.save({"gpu": {name: tensor.to(DEVICE) for name, tensor in saved.items()}, "cpu": saved}, tmp_path)
    assert_equal(sk.read(tmp_path), {"gpu": saved, "cpu": saved})
    target = {name: torch.zeros_like(tensor, device=DEVICE) for name, tensor in saved.items()}
    sk.load({"cpu": target}, tmp_path)
    assert_equal({name: tensor.cpu() for name, tensor in target.items()}, saved)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_tensors(view, tmp_path):
    data = random(2501, 3003)
    sk.save({"w": view(data.to(DEVICE))}, tmp_path)
    assert_equal(sk.read(tmp_path)["w"], view(data))
    memory, expected = torch.zeros_like(data, device=DEVICE), torch.zeros_like(data)
    sk.load({"w": view(memory)}, tmp_path)
    view(expected).copy_(view(data))
    assert_equal(memory.cpu(), expected)


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().t(), lambda z: z.conj().imag], ids=["z", "t", "imag"])
@pytest.mark.parametrize("save", [sk.save, lambda *args: sk.save_async(*args).wait()], ids=["sync", "async"])
def test_lazy_conjugates(view, save, tmp_path):
    data = random(1201, 1103, dtype=torch.complex64)
    save({"w": view(data.to(DEVICE))}, tmp_path)
    assert_equal(sk.read(tmp_path)["w"], view(data).clone())
    memory, expected = torch.zeros_like(data, device=DEVICE), torch.zeros_like(data)
    sk.load({"w": view(memory)}, tmp_path)
    view(expected).copy_(view(data))
    assert_equal(memory.cpu(), expected)


@pytest.mark.parametrize(("saved", "loaded"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_casts(saved, loaded, tmp_path):
    data = random(2501, 1103).to(saved)
    sk.save({"w": data.to(DEVICE)}, tmp_path)
    target = torch.zeros(1103, 2501, dtype=loaded, device=DEVICE).t()
    sk.load({"w": target}, tmp_path, cast=True)
    assert_equal(target.cpu(), data.to(loaded))


def test_rows_load_as_columns(tmp_path):
    def job(rank):
        data = random(2501, 1103)
        sk.save({"w": sk.Shard(data.chunk(2)[rank].to(DEVICE), data.shape, (1251 * rank, 0))}, tmp_path)
        columns = torch.zeros_like(data.chunk(2, 1)[rank], device=DEVICE)
        sk.load({"w": sk.Shard(columns, data.shape, (0, 552 * rank))}, tmp_path)
        assert_equal(columns.cpu(), data.chunk(2, 1)[rank])

    run_ranks(2, job)


def test_shards_come_from_another_nodes_disk_and_past_a_damaged_copy(tmp_path):
    def job(rank):
        data = random(4000, 1103)
        rows = sk.Shard(data.chunk(2)[rank].to(DEVICE), data.shape, (2000 * rank, 0))
        sk.save_async({"w": rows}, tmp_path / str(rank), replicas=2).wait()
        flip(data_file(tmp_path / str(rank), rank))
        dist.barrier()
        loaded = torch.zeros_like(data, device=DEVICE)
        assert sk.load({"w": loaded}, tmp_path / str(rank)).peer_bytes
        assert_equal(loaded.cpu(), data)

    run_ranks(2, job)


def test_replicas_that_differ_in_one_element_are_refused(tmp_path):
    def job(rank):
        state = {"w": random(2501, 1103).to(DEVICE)}
        sk.save(state, tmp_path / "alike")
        state["w"][-1, -1] += rank
        with pytest.raises(sk.CheckpointError, match="'w'"):
            sk.save_async(state, tmp_path / "unlike").wait()

    run_ranks(2, job)


@pytest.mark.parametrize(
    "write",
    [torch.save, save_file, lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True)],
    ids=["torch.save", "safetensors", "dcp"],
)
def test_other_formats_that_were_saved_from_the_device(write, tmp_path):
    saved, path = {"w": random(2501, 1103), "b": random(7, dtype=torch.bfloat16)}, tmp_path / "model.safetensors"
    path = path if write is save_file else tmp_path / "saved"
    write({name: tensor.to(DEVICE) for name, tensor in saved.items()}, path)
    assert_equal(sk.read(path), saved)
    target = {name: torch.zeros_like(tensor, device=DEVICE) for name, tensor in saved.items()}
    sk.load(dict(target), path)
    assert_equal({name: tensor.cpu() for name, tensor in target.items()}, saved)


@pytest.mark.parametrize("option", ["foreach", "fused", pytest.param("capturable", marks=gpu_only)])
def test_optimizer_state_goes_to_the_device_where_torch_keeps_it(option, tmp_path):
    def step(run):
        run.model.weight.grad = run.model.weight.detach().sin()
        run.optimizer.step()
        return run.snapshot()

    make = partial(torch.optim.AdamW, **{option: True})
    unbroken, run = (plain(torch.nn.Linear(5, 7, bias=False).to(DEVICE), make) for _ in range(2))
    step(unbroken)
    sk.save(unbroken.state(), tmp_path)
    sk.load(run.state(), tmp_path)
    assert_equal(run.snapshot(), unbroken.snapshot())
    assert_equal(step(run), step(unbroken))


@pytest.fixture(params=["default", "side"])
def warm_tensor(request, tmp_path):
    """Zeros, with the given stream current. Pinning and first launches synchronize, so they are done beforehand."""
    tensor = torch.ones(8 * MIB, device="cuda")
    sk.save({"w": tensor}, tmp_path / "ones")
    sk.load({"w": tensor}, tmp_path / "ones")
    tensor.fill_(0)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()):
        yield tensor
    torch.cuda.synchronize()


@gpu_only
def test_a_save_waits_for_work_queued_on_the_callers_stream(warm_tensor, tmp_path):
    torch.cuda._sleep(DELAY)
    warm_tensor.fill_(7)
    sk.save({"w": warm_tensor}, tmp_path / "sevens")
    assert (sk.read(tmp_path / "sevens")["w"] == 7).all()


@gpu_only
def test_a_load_comes_after_queued_work_and_before_later_work(warm_tensor, tmp_path):
    torch.cuda._sleep(DELAY)
    warm_tensor.fill_(7)
    sk.load({"w": warm_tensor}, tmp_path / "ones")
    assert (warm_tensor == 1).all()


@gpu_only
def test_nothing_synchronizes_the_whole_device(warm_tensor, tmp_path):
    # Of another priority, so that it cannot be the pooled stream that a copy runs on.
    unrelated = torch.cuda.Stream(priority=-1)
    with torch.cuda.stream(unrelated):
        torch.cuda._sleep(10 * DELAY)
    sk.save({"w": warm_tensor}, tmp_path / "zeros")
    sk.load({"w": warm_tensor}, tmp_path / "zeros")
    assert not unrelated.query()


@gpu_only
@pytest.mark.parametrize(("name", "limit"), [("contiguous", 0), ("transposed", 64 * MIB)])
def test_extra_gpu_memory_is_bounded(name, limit, tmp_path):
    state = {"w": VIEWS[name](torch.ones(8192, 8192, device="cuda"))}
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sk.save(state, tmp_path)
    sk.load(state, tmp_path)
    assert torch.cuda.max_memory_allocated() - before <= limit


@gpu_only
def test_an_async_save_takes_queued_work_and_no_later_work(warm_tensor, tmp_path):
    sk.save_async({"w": warm_tensor}, tmp_path / "pins the arena").wait()
    torch.cuda._sleep(DELAY)
    warm_tensor.fill_(7)
    pending = sk.save_async({"w": warm_tensor}, tmp_path / "sevens")
    warm_tensor.fill_(8)
    pending.wait()
    assert (sk.read(tmp_path / "sevens")["w"] == 7).all()


@gpu_only
def test_pinned_buffers_work_after_a_fork(tmp_path):
    def job(rank):
        tensor = torch.ones(8 * MIB, device="cuda")
        sk.save({"w": tensor}, tmp_path / "ones")
        hold, release = os.pipe()
        if (child := os.fork()) == 0:
            os.close(release)
            os.read(hold, 1)
            os._exit(0)
        sk.save({"w": torch.full((8 * MIB,), 2.0)}, tmp_path / "twos")  # the host writes to the buffers
        sk.load({"w": tensor}, tmp_path / "twos")
        os.close(release)
        os.waitpid(child, 0)
        return bool((tensor == 2).all())

    assert run_ranks(1, job, init=False) == [True]


@gpu_only
def test_a_save_inside_a_graph_capture_is_refused(tmp_path):
    tensor, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor += 1
        with pytest.raises(sk.CheckpointError, match="outside the capture"):
            sk.save({"w": tensor}, tmp_path)
    graph.replay()
    assert tensor.tolist() == [1, 1, 1]


@gpu_only
def test_a_rank_on_another_device_opens_no_context_on_the_first(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def job(rank):
        torch.cuda.set_device(1)
        state = {"w": torch.ones(2501, 3003, device="cuda").t(), "rng": sk.RNG()}
        sk.save(state, tmp_path / "a")
        sk.save_async(state, tmp_path / "b").wait()
        sk.load(state, tmp_path / "b")
        return torch._C._cuda_hasPrimaryContext(0)

    assert run_ranks(1, job, init=False) == [False]


@gpu_only
def test_the_arena_is_pinned_once_and_unpinned_when_it_goes(tmp_path):
    def is_pinned():
        return torch.frombuffer(arena._spare[0]._memory, dtype=torch.uint8).is_pinned()

    arena._spare.clear()
    state = {"x": noise(32 * MIB).cuda()}
    with mock.patch.object(arena, "pin", wraps=arena.pin) as pin:
        sk.warm_staging(state)
        assert is_pinned()
        sk.save_async(state, tmp_path / "first").wait()
        assert pin.call_count == 1
        for size in (64, 96):  # a new mapping may get the old address, which must be free to pin again
            state = {"x": noise(size * MIB).cuda()}
            sk.save_async(state, tmp_path / str(size)).wait()
            assert is_pinned()
            assert_equal(sk.read(tmp_path / str(size))["x"], noise(size * MIB))


@gpu_only
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("cap", [None, 5 * MIB])
def test_cuda_state_is_saved_as_of_the_work_queued_before_the_call(overlap, cap, tmp_path):
    model = torch.nn.Linear(2100, 2100).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(2100, device="cuda")).sum().backward()
    other = torch.zeros(3000, 1500, device="cuda").t()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        optimizer.step()
        other.add_(1)
        expected = model.weight.detach().clone()
        state = {"model": model, "optimizer": optimizer, "other": other}
        pending = sk.save_async(state, tmp_path, overlap=overlap, staging_bytes=cap)
        other.add_(1)
        optimizer.step()
    pending.wait()
    torch.cuda.synchronize()
    saved = read_snapshot(tmp_path)
    assert_equal(saved["weight"], expected.cpu())
    assert saved["weight:step"] == 1
    assert_equal(sk.read(tmp_path)["other"], torch.ones(1500, 3000))


@gpu_only
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, sk.PerRank], ids=["shared", "per rank"])
@pytest.mark.parametrize("save", [sk.save, lambda *args: sk.save_async(*args).wait()], ids=["sync", "async"])
def test_a_save_waits_for_a_copy_to_the_host(warm_tensor, save, wrap, tmp_path):
    host = torch.zeros(warm_tensor.shape).pin_memory()
    torch.cuda._sleep(DELAY)
    save({"w": wrap(host.copy_(warm_tensor.fill_(7), non_blocking=True))}, tmp_path / "sevens")
    sk.load({"w": wrap(loaded := torch.zeros(host.shape))}, tmp_path / "sevens")
    assert (loaded == 7).all()


@gpu_only
def test_a_late_rank_causes_no_pinning(tmp_path):
    def job(rank):
        state = {str(number): noise(16 * MIB, number).cuda() for number in range(4)}
        hurry(20)
        sk.save_async(state, tmp_path / "on time").wait()
        hurry(20 if rank else 0.01)
        with mock.patch.object(arena, "pin") as pin:
            if rank == 1:
                dist.barrier()
            pending = sk.save_async(state, tmp_path / "late")
            if rank == 0:
                dist.barrier()
            pending.wait()
        return pin.call_count, torch.frombuffer(arena._spare[0]._memory, dtype=torch.uint8).is_pinned()

    assert run_ranks(2, job) == [(0, True)] * 2
    assert_equal(sk.read(tmp_path / "late"), {str(number): noise(16 * MIB, number) for number in range(4)})


@gpu_only
def test_a_failure_to_pin_is_a_warning_and_spoils_no_later_launch(caplog):
    device_copy._say_unpinned.cache_clear()
    memory = torch.zeros(MIB).pin_memory()
    assert not device_copy.pin(memory.data_ptr(), memory.nbytes, torch.device("cuda", 0))
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert torch.ones(3, device="cuda").sum().item() == 3


@gpu_only
@pytest.mark.parametrize("alike", [True, False])
def test_at_another_world_size_ranks_that_were_seeded_alike_drop_out_alike(alike, tmp_path):
    def save(rank):
        torch.manual_seed(0)
        first = torch.rand(64, device="cuda")
        sk.save({"rng": sk.RNG()}, tmp_path)
        return first.tolist()

    def resume(rank):
        torch.manual_seed(0 if alike else rank)
        sk.load({"rng": sk.RNG()}, tmp_path)
        drawn, ones = torch.rand(64, device="cuda"), torch.ones(64, device="cuda")
        if alike:
            ones = DTensor.from_local(ones, init_device_mesh("cuda", (2,)), [Replicate()])
        dropped = torch.nn.functional.dropout(ones)
        return drawn.tolist(), (dropped.to_local() if alike else dropped).tolist()

    (first,), (one, other) = run_ranks(1, save), run_ranks(2, resume)
    assert (one == other) == alike and first not in (one[0], other[0])


class Doubling(dcp.DefaultLoadPlanner):
    def commit_tensor(self, item, tensor):
        tensor.mul_(2)


@gpu_only
@pytest.mark.parametrize(("planner", "factor"), [(dcp.DefaultLoadPlanner, 3), (Doubling, 6)])
def test_dcps_api_on_a_side_stream(planner, factor, tmp_path):
    data = random(4, 5)
    with torch.cuda.stream(torch.cuda.Stream()):
        dcp.save({"w": data.cuda() * 3}, storage_writer=ShardkeepWriter(tmp_path), no_dist=True)
        target = {"w": torch.zeros(4, 5, device="cuda")}
        dcp.load(target, storage_reader=ShardkeepReader(tmp_path), planner=planner(), no_dist=True)
        assert_equal(target["w"].cpu(), data * factor)
