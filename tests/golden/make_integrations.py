"""Write one checkpoint for each integration: `PYTHONPATH=tests/support python tests/golden/make_integrations.py NEW`.

Each has its own layout of keys, which is as much a promise as the format. `v1-integrations` was made by this script,
and is never made again.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
from unittest import mock

import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from shardkeep.integrations.dcp import ShardkeepWriter
from shardkeep.megatron import dist_checkpointing
from shardkeep.megatron.dist_checkpointing.mapping import ShardedObject, ShardedTensor


def linear(steps):
    """A sharded model and its optimizer. Every rank has the same batch, so the world size changes no weight."""
    model = torch.nn.Linear(3, 4, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.AdamW(fully_shard(model).parameters(), lr=0.125)
    return train(model, optimizer, steps)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.tensor([1.0, -2.0, 4.0])) - torch.arange(4.0) * 2).square().sum().backward()
        optimizer.step()
    return model, optimizer


def _through_dcp(rank):
    weights, moments = get_state_dict(*linear(2))
    state = {"model": weights, "optim": moments, "progress": {"step": 2, "seen": [3, (4, "five")]}}
    dcp.save(state, storage_writer=ShardkeepWriter("dcp"))


def _through_megatron(rank):
    columns, flat = torch.arange(24.0).view(4, 6).chunk(2, 1)[rank], (slice(0, 5), slice(5, 12))[rank]
    state = {
        "weight": ShardedTensor.from_rank_offsets(
            "layers.weight", columns, (0, 0, 1), (2, rank, 2), prepend_axis_num=1
        ),
        "moment": ShardedTensor.from_rank_offsets_flat(
            "moment", torch.arange(12.0)[flat], (3, 4), flattened_range=flat
        ),
        "rng": ShardedObject("rng", {"seed": 10 + rank}, (2,), (rank,)),
        "args": argparse.Namespace(lr=0.5),
        "iteration": 7,
    }
    if rank == 0:
        os.mkdir("megatron")
    dist.barrier()
    dist_checkpointing.save(state, "megatron", content_metadata={"distrib_optim_sharding_type": "dp_reshardable"})


def _through_lightning(rank):
    import lightning_runs as lit

    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
    lit.fit("fsdp", 1, lit.keeper(dirpath="trainer", save_top_k=0, every_n_train_steps=lit.STEPS))
    run = lit.FabricRun("ddp")
    run.train(1)
    run.fabric.save("fabric", run.state)


def make(destination):
    ranks._context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, mock.patch("socket.gethostname", lambda: "node"):
        for save in (_through_dcp, _through_megatron, _through_lightning):
            ranks.run_ranks(2, lambda rank, save=save: (os.chdir(folder), save(rank)), store_in_rank0=True)
        shutil.copytree(folder, destination)


if __name__ == "__main__":
    make(sys.argv[1])
