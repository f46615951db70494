"""DTensors, Shards and replicas, compared with the whole tensors that they were cut from."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from models import assert_equal, refusal
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep as sk


def numbers(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)


def place(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def stored_bytes(path):
    """The bytes of float32 tensors in each data file, read from the safetensors headers."""
    sizes = []
    for file in sorted(path.glob("*/*.safetensors")):
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        spans = [entry["data_offsets"] for entry in header.values() if entry.get("dtype") == "F32"]
        sizes.append(sum(stop - start for start, stop in spans))
    return sizes


def test_strided_uneven_shards(tmp_path):
    whole = {"nested": numbers(5, 3), "lone": numbers(12, 3), "lone and uneven": numbers(3, 7)}

    def strided(tensors):
        mesh = init_device_mesh("cpu", (2, 2))
        placements = [
            [_StridedShard(0, split_factor=2), Shard(0)],
            [_StridedShard(0, split_factor=3), Replicate()],
            [Shard(0), _StridedShard(1, split_factor=2)],
        ]
        placed = {key: place(tensors[key], mesh, each) for key, each in zip(tensors, placements, strict=True)}
        # As FSDP2 cuts what tensor parallelism left. Before torch 2.10, `distribute_tensor` does not agree with it.
        outer, inner = mesh.get_coordinate()
        placed["nested"].to_local().copy_(tensors["nested"].chunk(2)[inner].chunk(2)[outer])
        return placed

    def load(rank):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        layouts = [lambda tensors: {key: place(tensor, mesh, [Shard(0)]) for key, tensor in tensors.items()}]
        for lay_out in layouts + [strided] * (mesh.size() == 4):
            state = lay_out({key: tensor * 0 for key, tensor in whole.items()})
            sk.load(state, tmp_path)
            for key, expected in lay_out(whole).items():
                assert_equal(state[key].to_local(), expected.to_local())

    run_ranks(4, lambda rank: sk.save(strided(whole), tmp_path))
    assert_equal(sk.read(tmp_path), whole)
    for size in (1, 3, 4):
        run_ranks(size, load)


def test_uneven_shards_that_are_cut_by_the_literal_stride(tmp_path):
    """With two parts, a stride of 3 is no order of mesh dimensions: rows are cut in three, and each third in two.

    Before torch 2.10, they are cut in six at once.
    """
    whole = numbers(8, 2)
    rows = [[0, 1, 3, 4, 6], [2, 5, 7]] if torch.__version__ >= "2.10" else [[0, 1, 4, 5], [2, 3, 6, 7]]

    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        saved, target = (place(tensor, mesh, [_StridedShard(0, split_factor=3)]) for tensor in (whole, whole * 0))
        assert_equal(saved.to_local(), whole[rows[rank]])
        sk.save({"w": saved}, tmp_path / "strided")
        sk.load({"w": target}, tmp_path / "whole")
        assert_equal(target.to_local(), -whole[rows[rank]])

    sk.save({"w": -whole}, tmp_path / "whole")
    run_ranks(2, job)
    assert_equal(sk.read(tmp_path / "strided"), {"w": whole})


@pytest.mark.since(torch="2.10")
def test_the_order_in_which_mesh_dimensions_cut_is_honoured(tmp_path):
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry

    whole = numbers(8, 2)

    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        usual = place(whole, mesh, [Shard(0), Shard(0)])
        spec = DTensorSpec(mesh, usual.placements, usual._spec.tensor_meta, (ShardOrderEntry(0, (1, 0)),))
        local = whole.chunk(2)[rank % 2].chunk(2)[rank // 2]
        sk.save({"usual": usual, "reversed": DTensor(local, spec, requires_grad=False)}, tmp_path)

    run_ranks(4, job)
    assert_equal(sk.read(tmp_path), {"usual": whole, "reversed": whole})


def test_empty_shards_take_part_and_every_element_is_stored_once(tmp_path):
    def lay_out(scale):
        line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
        layouts = [(line, [Shard(0)]), (square, [Shard(0), Shard(0)]), (square, [Replicate(), Shard(0)])]
        return {rows: [place(numbers(rows, 4) * scale, *layout) for layout in layouts] for rows in (1, 5, 0)}

    def job(rank):
        sk.save(lay_out(1), tmp_path)
        state = lay_out(0)
        sk.load(state, tmp_path)
        return {rows: [tensor.full_tensor() for tensor in tensors] for rows, tensors in state.items()}

    expected = {rows: [numbers(rows, 4)] * 3 for rows in (1, 5, 0)}
    assert_equal(run_ranks(4, job), [expected] * 4)
    assert_equal(sk.read(tmp_path), expected)
    assert sum(stored_bytes(tmp_path)) == 3 * (1 + 5) * 4 * 4


def test_tensors_on_sub_meshes(tmp_path):
    def job(rank, groups, loading):
        meshes = [DeviceMesh("cpu", ranks) for ranks in groups]
        state = {n: place(numbers(5, 2) * (0 if loading else n + 1), mesh, [Shard(n)]) for n, mesh in enumerate(meshes)}
        (sk.load if loading else sk.save)(state, tmp_path)
        return {n: tensor.full_tensor() for n, tensor in state.items() if rank in groups[n]}

    run_ranks(4, job, [[0, 1], [2, 3]], False)
    first, second = numbers(5, 2), numbers(5, 2) * 2
    assert_equal(sk.read(tmp_path), {0: first, 1: second})
    assert_equal(run_ranks(3, job, [[1, 2], [0, 1]], True), [{1: second}, {0: first, 1: second}, {0: first}])


def uneven(whole, cuts, declared=True):
    """A DTensor as Megatron-FSDP makes them: cut anywhere, with its offsets in an attribute of the local tensor."""
    start, stop = cuts[dist.get_rank()], cuts[dist.get_rank() + 1]
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tensor = DTensor.from_local(whole[start:stop].clone(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    parameter = nn.Parameter(tensor)
    chunk = SimpleNamespace(offsets=(start, 0), sizes=(stop - start, whole.shape[1]))
    if declared:
        parameter._local_tensor.__create_chunk_list__ = lambda: [chunk]
    return parameter


def test_declared_offsets_override_placements_also_for_optimizer_state(tmp_path):
    whole = numbers(6, 2)

    def build(weight):
        model = nn.ParameterDict({"weight": weight})
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def step(state):
        weight = state["model"]["weight"]
        weight.grad = weight.detach().sin()
        state["optimizer"].step()
        return weight.detach()

    def save(rank):
        state = build(uneven(whole, [0, 5, 6]))
        step(state)
        sk.save(state, tmp_path)

    def load(rank):
        state = build(uneven(whole * 0, [0, 1, 1, 6]))
        sk.load(state, tmp_path)
        return step(state).to_local()

    run_ranks(2, save)
    reference = build(nn.Parameter(whole.clone()))
    torch.testing.assert_close(sk.read(tmp_path)["model"]["weight"], step(reference))
    torch.testing.assert_close(torch.cat(run_ranks(3, load)), step(reference))


def rows(start, stop, shape=(6, 2)):
    return sk.Shard(numbers(8, 2)[start:stop], shape, (start, 0))


def partial_sum(rank):
    return DTensor.from_local(torch.tensor([rank + 1.0]), init_device_mesh("cpu", (2,)), [Partial()])


FAULTS = {
    "undeclared uneven": (lambda rank: uneven(numbers(6, 2), [0, 5, 6], declared=False), r"should hold \[3, 2\]"),
    "partial": (partial_sum, "Partial"),
    "meta": (lambda rank: torch.empty(2, device="meta" if rank else "cpu"), "meta"),
    "meta shards": (lambda rank: place(torch.empty(4, device="meta"), DeviceMesh("cpu", [0, 1]), [Shard(0)]), "meta"),
    "gap": (lambda rank: rows(*[(0, 2), (3, 6)][rank]), r"gap.*\[2, 0\]"),
    "overlap": (lambda rank: rows(*[(0, 4), (3, 6)][rank]), r"overlap.*\[3, 0\]"),
    "gap as large as the overlap": (lambda rank: rows(*[(0, 3), (2, 5)][rank]), "overlap"),
    "all empty": (lambda rank: rows(0, 0), "gap"),
    "outside": (lambda rank: rows(*[(0, 3), (3, 7)][rank]), "does not lie within"),
    "global shapes": (lambda rank: rows(0, 6, (6 + rank, 2)), r"\[6, 2\] on rank 0 and \[7, 2\] on rank 1"),
    "dtypes": (lambda rank: torch.zeros(2, dtype=[torch.float32, torch.int32][rank]), "float32.*int32"),
    "replicas": (lambda rank: torch.tensor([0, 1]) + 2 * rank, "replicas.*differ.*Shard.*PerRank.*stages"),
    "replicated shards": (lambda rank: sk.Shard(torch.tensor([rank]), (1,), (0,)), "replicas.*differ"),
    "weights": (lambda rank: nn.ParameterDict({"w": torch.full((2,), float(rank))}), "replicas.*differ"),
    "one late bit": (lambda rank: torch.cat([torch.zeros(5 << 18), torch.tensor([[0.0, -0.0][rank]])]), "differ"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    root, makers = tmp_path_factory.mktemp("faults"), {name: make for name, (make, _) in FAULTS.items()}

    def job(rank):
        return {name: refusal(sk.save, {"culprit": make(rank)}, root / name) for name, make in makers.items()}

    return root, run_ranks(2, job)


@pytest.mark.parametrize("fault", FAULTS)
def test_every_rank_refuses_by_key(refusals, fault):
    root, by_rank = refusals
    for messages in by_rank:
        assert "'culprit" in messages[fault] and re.search(FAULTS[fault][1], messages[fault]), messages[fault]
    assert not list((root / fault).glob("shardkeep-*.json"))


def test_a_partial_target_is_refused(tmp_path):
    sk.save({"w": torch.ones(1)}, tmp_path)
    for message in run_ranks(2, lambda rank: refusal(sk.load, {"w": partial_sum(rank)}, tmp_path)):
        assert "'w' is a Partial" in message


def test_the_odd_replica_is_blamed_and_per_rank_keeps_all(tmp_path):
    def job(rank):
        tensor = torch.tensor([1.0, float(rank == 1)])
        with pytest.raises(sk.CheckpointError) as caught:
            sk.save({"w": tensor}, tmp_path / "strict")
        sk.save({"w": tensor}, tmp_path / "unchecked", check_replicas=False)
        sk.save({"w": sk.PerRank(tensor)}, tmp_path / "own")
        return caught.value.ranks

    assert run_ranks(3, job) == [[1]] * 3
    assert [tensor.tolist() for tensor in sk.read(tmp_path / "own")["w"]] == [[1, 0], [1, 1], [1, 0]]
    assert sum(stored_bytes(tmp_path / "unchecked")) == 8


def test_sub_mesh_replicas_are_compared_across_meshes(tmp_path):
    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))["ep"]
        return refusal(sk.save, {"experts": place(numbers(4, 2) + rank // 2, mesh, [Shard(0)])}, tmp_path)

    assert all("'experts' differ" in message for message in run_ranks(4, job))


def test_replicas_are_written_once_and_the_writing_is_spread(tmp_path):
    def state():
        return {"large": numbers(3001, 1100), "small": [numbers(100 + n, 100) for n in range(30)]}

    run_ranks(3, lambda rank: sk.save(state(), tmp_path))
    sizes, expected = stored_bytes(tmp_path), state()
    assert sum(sizes) == expected["large"].nbytes + sum(tensor.nbytes for tensor in expected["small"])
    assert len(sizes) == 3 and max(sizes) - min(sizes) < 60_000
    assert_equal(sk.read(tmp_path), expected)


def test_sub_groups_act_apart_and_a_rank_can_act_alone(tmp_path):
    def job(rank):
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        mesh = DeviceMesh.from_group(group, "cpu")
        state = {"w": place(numbers(5, 2) + rank % 2, mesh, [Shard(0)]), "own": sk.PerRank(rank)}
        sk.save(state, tmp_path / str(rank % 2), group=group)
        dist.barrier()
        state = {"w": place(torch.zeros(5, 2), mesh, [Shard(1)]), "own": sk.PerRank(None)}
        sk.load(state, tmp_path / str(1 - rank % 2), group=group)
        assert_equal(state["w"].full_tensor(), numbers(5, 2) + 1 - rank % 2)
        assert state["own"].value == rank ^ 1
        if rank == 3:
            alone = {"w": torch.zeros(5, 2)}
            sk.load(alone, tmp_path / "0", collective=False)
            sk.save(alone, tmp_path / "alone", collective=False)
            assert "gap" in refusal(sk.save, {"w": state["w"]}, tmp_path / "part", collective=False)
        sk.save({"step": 1}, tmp_path / "all")

    run_ranks(4, job)
    assert_equal(sk.read(tmp_path / "alone"), {"w": numbers(5, 2)})
    assert [sk.inspect(tmp_path / name).world_size for name in ("0", "1", "alone", "all")] == [2, 2, 1, 4]
