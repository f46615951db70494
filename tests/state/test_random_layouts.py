"""Random trees, saved on random layouts and loaded on others, compared with the whole tensors."""

import random

import pytest
import torch
import torch.distributed as dist
from models import random_tiling
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardkeep as sk
from shardkeep._core.boxes import whole

DTYPES = [torch.uint8, torch.bfloat16, torch.int16, torch.float32, torch.float64, torch.complex64, torch.complex128]
LARGE = [(1_300_021,), (1201, 1103), (3, 700_001), (600_011, 3), (101, 7, 1999), (1, 2, 1_100_003)]


def random_tensors(seed):
    """By path. They are random bits, NaNs included, and the first two span several blocks and requests."""
    rng, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), {}
    for number in range(30):
        small = tuple(rng.choice([0, *range(1, 12), 37]) for _ in range(rng.randrange(5)))
        shape, dtype = (rng.choice(LARGE), rng.choice(DTYPES[1:5])) if number < 2 else (small, rng.choice(DTYPES))
        size = torch.Size(shape).numel()
        words = torch.empty(size * dtype.itemsize // 8 * 2 + 2, dtype=torch.int64)
        words[: len(words) // 2].random_(-(2**63), None, generator=generator)
        path = (*rng.choices(["a", "b.c", "d/e", 1, "1"], k=rng.randrange(3)), f"t{number}")
        tensors[path] = words.view(dtype)[:size].view(shape)
    return tensors


def nest(leaves):
    tree = {}
    for (*parents, name), leaf in leaves.items():
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = leaf
    return tree


def same_bits(a, b):
    left, right = (torch.empty(t.numel(), dtype=t.dtype).copy_(t.flatten()).view(torch.uint8) for t in (a, b))
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(left, right)


class Layout:
    """One rank's part of a layout. All ranks draw alike from `_shared`; strides are each rank's own choice."""

    def __init__(self, seed, filled):
        self._rank, self._size, self._filled = dist.get_rank(), dist.get_world_size(), filled
        self._shared, self._own = random.Random(seed), random.Random(f"{seed} {self._rank}")
        self._meshes = [init_device_mesh("cpu", shape) for shape in [(self._size,)] + [(2, 2)] * (self._size == 4)]
        self.pieces = []  # each local tensor, the memory around it, and what it should hold

    def place(self, path, tensor):
        kind = self._shared.choice(["dtensor", "boxes", "boxes", "whole"])
        if kind == "whole":
            return self._local(path, tensor) if self._rank in self._some_ranks() else None
        return self._dtensor(path, tensor) if kind == "dtensor" else self._boxes(path, tensor)

    def _some_ranks(self):
        return self._shared.sample(range(self._size), self._shared.randint(1, self._size))

    def _dtensor(self, path, tensor):
        mesh, local = self._shared.choice(self._meshes), tensor
        placements = self._shared.choices([Replicate(), *map(Shard, range(tensor.ndim))], k=mesh.ndim)
        for placement, count, index in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
            if placement.is_shard():
                chunks = local.chunk(count, placement.dim)
                local = chunks[index] if index < len(chunks) else local.narrow(placement.dim, 0, 0)
        return DTensor.from_local(
            self._local(path, local), mesh, placements, shape=tensor.shape, stride=tensor.stride()
        )

    def _boxes(self, path, tensor):
        everything = whole(tensor.shape)
        boxes = random_tiling(self._shared, everything, self._shared.randrange(7))
        mine = [(tensor[box.within(everything)], box.offset) for box in boxes if self._rank in self._some_ranks()]
        if not mine and tensor.ndim:
            mine = [(tensor[:0], everything.offset)]
        shards = [sk.Shard(self._local(path, data), tensor.shape, offset) for data, offset in mine]
        return shards[0] if len(shards) == 1 else sk.Parts(shards) if shards else None

    def _local(self, path, data):
        """A tensor like `data`, with its axes in any order in memory, and perhaps with gaps between its elements."""
        axes = range(data.ndim)
        order = self._own.sample(axes, data.ndim) if self._own.random() < 0.5 else list(axes)
        spaced = self._own.choice([None, None, *axes])
        sizes = [data.shape[axis] * 2 + 1 if axis == spaced else data.shape[axis] for axis in order]
        memory = torch.zeros(sizes, dtype=data.dtype)
        local = memory.permute([order.index(axis) for axis in axes])
        local = local[tuple(slice(1, None, 2) if axis == spaced else slice(None) for axis in axes)]
        self.pieces.append((path, local, memory, data))
        return local.copy_(data) if self._filled else local


def lay_out(seed, layout):
    placed = {path: layout.place(path, tensor) for path, tensor in random_tensors(seed).items()}
    return {"tree": nest({path: leaf for path, leaf in placed.items() if leaf is not None})}


def save(rank, seeds, root):
    for seed in seeds:
        sk.save(lay_out(seed, Layout(f"save {seed}", filled=True)), root / str(seed), timeout=60)


def load(rank, seeds, root):
    for seed in seeds:
        layout = Layout(f"load {seed}", filled=False)
        report = sk.load(lay_out(seed, layout), root / str(seed), timeout=60)
        assert not report.skipped and not report.missing
        for path, local, memory, expected in layout.pieces:
            assert same_bits(local, expected), (seed, path)
            local.zero_()
            assert same_bits(memory, torch.zeros_like(memory)), ("wrote between the elements", seed, path)


@pytest.mark.parametrize(("savers", "loaders"), [(1, 4), (2, 3), (3, 1), (4, 2)])
def test_any_layout_loads_on_any_other(savers, loaders, tmp_path):
    seeds = range(100 * savers, 100 * savers + 4)
    run_ranks(savers, save, seeds, tmp_path)
    for seed in seeds:
        tree = sk.read(tmp_path / str(seed))["tree"]
        for path, expected in random_tensors(seed).items():
            found = tree
            for name in path:
                found = found[name]
            assert same_bits(found, expected), (seed, path)
    run_ranks(loaders, load, seeds, tmp_path)
