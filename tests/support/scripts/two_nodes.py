"""Under torchrun on two nodes of two ranks: save, load in another layout, lose the link in a save, and go on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from faults import TIMEOUT, attempt, mark, wait_for
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import shardkeep
from shardkeep._storage.posix_files import PosixWriter

path, notes = Path(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (4,))
interface = os.environ.pop("GLOO_SOCKET_IFNAME")  # as on a cluster that trains over NCCL


def whole(step):
    return torch.arange(64.0 * 64).view(64, 64) + step


def save_rows(step, **options):
    rows = DTensor.from_local(whole(step).chunk(4)[rank].clone(), mesh, [Shard(0)])
    shardkeep.save({"weight": rows}, path, overwrite=True, **options)


def load_columns(step):
    columns = DTensor.from_local(torch.zeros(64, 16), mesh, [Shard(1)])
    report = shardkeep.load({"weight": columns}, path, timeout=60)
    assert torch.equal(columns.to_local(), whole(step).chunk(4, 1)[rank])
    assert report.peer_bytes > 0


def write_as_the_link_goes(*args):
    if rank == 0 and not (notes / "cut").exists():
        wait_for(*(notes / f"writing{each}" for each in range(1, 4)))
        subprocess.run(["ip", "link", "set", interface, "down"], check=True)
        mark(notes / "cut")
    mark(notes / f"writing{rank}")
    wait_for(notes / "cut")
    write(*args)


save_rows(1, timeout=60)
load_columns(1)

write, PosixWriter.write = PosixWriter.write, write_as_the_link_goes
dist.barrier()
outcome = attempt(save_rows, 2, timeout=TIMEOUT)
PosixWriter.write = write
seconds = outcome.ended - wait_for(notes / "cut")
(notes / f"outcome{rank}.json").write_text(json.dumps([seconds, outcome.ranks, outcome.message]))
mark(notes / f"failed{rank}")
if rank == 0:
    wait_for(*(notes / f"failed{each}" for each in range(4)))
    subprocess.run(["ip", "link", "set", interface, "up"], check=True)
    mark(notes / "mended")
wait_for(notes / "mended")

load_columns(1)
save_rows(3, timeout=60)
load_columns(3)
mark(notes / f"done{rank}")
wait_for(*(notes / f"done{each}" for each in range(4)))
