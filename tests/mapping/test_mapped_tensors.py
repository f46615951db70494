"""Mapped tensors against the same operations in torch, under a conversion's reader and under a load's matcher."""

import random

import pytest
import torch

import shardkeep as sk
from shardkeep._core.boxes import Box, whole
from shardkeep._formats.registry import open_source
from shardkeep._io.device_copy import Fence
from shardkeep._io.tensor_reads import Reads
from shardkeep._mapping.mapped_tensors import concatenate, stack
from shardkeep._mapping.mapping import Mapping
from shardkeep._mapping.streaming import TensorReader
from shardkeep._state.capture import Capture
from shardkeep._state.match import Match
from shardkeep._state.options import LoadOptions

SAVED = {name: torch.arange(60.0).view(3, 4, 5) + 100 * number for number, name in enumerate("abc")}


@pytest.fixture
def mapping(tmp_path):
    sk.save(SAVED, tmp_path)
    return Mapping(open_source(tmp_path))


def random_operation(rng, pairs):
    """Apply one operation to mapped tensors of one shape, and to the real tensors that they stand for."""
    shape = pairs[0][1].shape
    axis, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    start = rng.randrange(shape[axis])
    stop, row = rng.randint(start + 1, shape[axis]), rng.randrange(shape[0])
    groups = [tuple(zip(*rng.sample(pairs, 2), strict=True)) for _ in pairs]
    match rng.randrange(6):
        case 0:
            return [
                (mapped.narrow(axis, start, stop), real.narrow(axis, start, stop - start)) for mapped, real in pairs
            ]
        case 1:
            return [(concatenate(mapped, axis), torch.cat(real, axis)) for mapped, real in groups]
        case 2:
            return [(stack(mapped), torch.stack(real)) for mapped, real in groups]
        case 3 if len(shape) > 1:
            return [(mapped.select(row), real[row]) for mapped, real in pairs]
        case 4:
            return [
                (mapped.padded(shape[0] + 2), torch.cat([real, torch.zeros(2, *shape[1:])])) for mapped, real in pairs
            ]
    return [(mapped.transposed(axis, other), real.transpose(axis, other)) for mapped, real in pairs]


def test_any_box_of_any_expression_reads_what_torch_computes(mapping):
    for seed in range(100):
        rng = random.Random(seed)
        pairs = [(mapping.tensor(key, mapping.tree[key]), real) for key, real in SAVED.items()]
        for _ in range(rng.randint(1, 5)):
            pairs = random_operation(rng, pairs)
        mapped, real = pairs[0]
        assert torch.equal(TensorReader(mapping.source).tensor(mapped), real), seed
        offset = tuple(map(rng.randrange, real.shape))
        box = Box(offset, tuple(rng.randint(1, size - at) for size, at in zip(real.shape, offset, strict=True)))
        target = torch.full(box.shape, -1.0)
        Reads(mapping.source, list(mapped.reads(box, target))).run(Fence())
        assert torch.equal(target, real[box.within(whole(real.shape))]), seed


def test_a_load_fills_a_shard_of_a_fused_tensor_under_a_new_name(mapping):
    parts = [mapping.tensor(key, mapping.tree[key]) for key in "ab"]
    mapping.put_tensor("fused/weight", concatenate(parts, 1).transposed(0, 2))
    expected, shard = torch.cat([SAVED["a"], SAVED["b"]], 1).transpose(0, 2), torch.zeros(5, 4, 3)
    capture = Capture({"weight": sk.Shard(shard, expected.shape, (0, 2, 0))}, loading=True)
    match = Match(capture, mapping, LoadOptions(rename={"fused/weight": "weight"}), 0, 1, None)
    Reads(mapping.source, match.read_items).run(Fence())
    assert torch.equal(shard, expected[:, 2:6])
