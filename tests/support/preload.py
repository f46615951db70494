"""What the fork server imports once, so that no rank has to."""

import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.tensor.parallel

from shardkeep import *  # noqa: F403


def _reduce_scatter(output, input, op=dist.ReduceOp.SUM, group=None, async_op=False):
    """In torch 2.8, Gloo takes the sum where it is asked for the average, so FSDP2's gradients grow with the ranks."""
    total = input.clone()
    dist.all_reduce(total, op, group)
    output.copy_(total.chunk(dist.get_world_size(group))[dist.get_rank(group)].view_as(output))


if torch.__version__ < "2.9":
    dist.reduce_scatter_tensor = _reduce_scatter
