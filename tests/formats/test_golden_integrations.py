"""What the first release saved on two ranks through DCP, Megatron's API and Lightning resumes on other layouts."""

import argparse

import pytest
import torch
import torch.distributed.checkpoint as dcp
from folders import TESTS
from golden.make_integrations import linear, train
from lightning_jobs import run, server  # noqa: F401
from ranks import run_ranks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from shardkeep.integrations.dcp import ShardkeepReader
from shardkeep.megatron import dist_checkpointing
from shardkeep.megatron.dist_checkpointing.mapping import ShardedObject, ShardedTensor

# ruff: noqa: F811

GOLDEN = TESTS / "golden" / "v1-integrations"


def test_through_dcp():
    def job(rank):
        model, optimizer = linear(0)
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optim": moments, "progress": {"step": 0, "seen": []}}
        dcp.load(state, storage_reader=ShardkeepReader(GOLDEN / "dcp"))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        assert state["progress"] == {"step": 2, "seen": [3, (4, "five")]}
        train(model, optimizer, 3)
        torch.testing.assert_close(model.weight.full_tensor(), linear(5)[0].weight.full_tensor())

    run_ranks(3, job)


def test_through_megatron():
    path = GOLDEN / "megatron"
    template = {
        "weight": ShardedTensor.from_rank_offsets("layers.weight", torch.zeros(4, 6), (0, 0, 1), prepend_axis_num=1),
        "moment": ShardedTensor.from_rank_offsets("moment", torch.zeros(3, 4)),
        "rng": [ShardedObject("rng", None, (2,), (rank,)) for rank in range(2)],
    }
    loaded = dist_checkpointing.load(template, path)
    assert torch.equal(loaded.pop("weight"), torch.arange(24.0).view(4, 6))
    assert torch.equal(loaded.pop("moment"), torch.arange(12.0).view(3, 4))
    assert loaded["rng"] == [{"seed": 10}, {"seed": 11}]
    assert (loaded["args"], loaded["iteration"]) == (argparse.Namespace(lr=0.5), 7)
    assert dist_checkpointing.load_content_metadata(path) == {"distrib_optim_sharding_type": "dp_reshardable"}


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_through_lightning_and_fabric(run, kind):
    def resume(lit):
        fabric = lit.FabricRun(kind, seed=7)
        fabric.fabric.load(GOLDEN / "fabric", fabric.state)
        return lit.fit(kind, 3, resume=GOLDEN / "trainer/last.ckpt"), fabric.train(3)

    unbroken = pytest.approx(run(2, lambda lit: lit.fit("stock-ddp", 3))[0][4:], rel=1e-4)
    assert run(3, resume)[0] == (unbroken, unbroken)
