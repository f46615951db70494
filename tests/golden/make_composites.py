"""Write the golden checkpoint of tensor subclasses and sparse tensors, into the directory that is the argument.

`v1-composites` was made by this script, with `PYTHONPATH=tests/support`. It is never made again.
"""

import socket
import sys

import torch
from ranks import run_ranks
from subclasses import Packed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardkeep as sk

DENSE = [[0.0, 2.0, 0.0], [3.0, 0.0, 4.0]]


def sharded(local):
    return DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)], run_check=False)


def save(rank, path):
    from torchao.optim.subclass_8bit import OptimState8bit

    codes = torch.arange(8, dtype=torch.uint8).view(2, 4) + 8 * rank
    moment = OptimState8bit(codes, torch.tensor([1.0, 2.0]) + 2 * rank, torch.arange(16.0), True, torch.float32)
    state = {"whole": Packed.of(2, 7), "stacked": sharded(Packed.of(1, rank)), "blocks": sharded(moment)}
    socket.gethostname = lambda: "node"
    sk.save(state | {"coo": torch.tensor(DENSE).to_sparse(), "csr": torch.tensor(DENSE).to_sparse_csr()}, path)


if __name__ == "__main__":
    run_ranks(2, save, sys.argv[1])
