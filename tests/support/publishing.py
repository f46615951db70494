"""Weights that any process can compute for any version, so that a subscriber can check what it got by itself."""

import torch
import torch.distributed as dist

import shardkeep as sk

SHAPES = {"embedding": (700, 1024), "experts": (3, 10, 50), "norm": (7,), "frozen": (64, 64)}


def weights(version, shapes=SHAPES):
    """Each version differs from the last in about 1% of the elements, by a unit or two in the last place."""
    made = {}
    for number, (name, shape) in enumerate(shapes.items()):
        generator = torch.Generator().manual_seed(number)
        bits = torch.randn(shape, generator=generator).bfloat16().view(torch.int16)
        if name != "frozen":
            phases, sizes = (torch.randint(low, high, shape, generator=generator) for low, high in ((0, 100), (1, 3)))
            bits ^= ((version + phases) // 100 % 2 * sizes).short()
        made[name] = bits.view(torch.bfloat16)
    return made


def cut(tensors, axis):
    """This rank's shards, as views."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def shard(tensor):
        at = axis % tensor.ndim
        start, stop = (tensor.shape[at] * each // size for each in (rank, rank + 1))
        offset = [start * (each == at) for each in range(tensor.ndim)]
        return sk.Shard(tensor.narrow(at, start, stop - start), tensor.shape, offset)

    return dict(tensors) if axis is None else {name: shard(tensor) for name, tensor in tensors.items()}


def state_at(version, axis=None, dtype=torch.bfloat16, shapes=SHAPES):
    tensors = {name: each.to(dtype) for name, each in weights(version, shapes).items()}
    return {"model": cut(tensors, axis), "version": version}


def blank(axis=None, dtype=torch.bfloat16, shapes=SHAPES):
    return {"model": cut({name: torch.zeros(each, dtype=dtype) for name, each in shapes.items()}, axis), "version": -1}


def holds(state, version, axis=None, shapes=SHAPES):
    for name, expected in cut(weights(version, shapes), axis).items():
        ours, theirs = (getattr(each, "tensor", each) for each in (state["model"][name], expected))
        if not torch.equal(ours.double().view(torch.int64), theirs.double().view(torch.int64)):
            return False
    return state["version"] == version


def versions_in(root):
    return sorted(int(each.name.removeprefix("step-")) for each in root.glob("step-*"))


def size_of(root, version):
    return sum(each.stat().st_size for each in (root / f"step-{version:08d}").rglob("*") if each.is_file())
