"""Under torchrun: the first attempt loses a rank in its second save, and the next attempt resumes."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist
from faults import call, state_at

import shardkeep
from shardkeep._comm.process_groups import side_channel
from shardkeep._storage.posix_files import PosixWriter
from shardkeep._torch_internals import group_store

signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a forked worker has the agent's handler
path = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
assert side_channel(dist.group.WORLD).store_rank is None, "a rank would be blamed for the agent's Store"
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    shardkeep.save(state_at(1, rank), path)
    if rank == 1:
        PosixWriter.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    call("save", path, rank, 2)
else:
    assert group_store(dist.group.WORLD).check(["shardkeep/main/2/0/2/0/verdict"]), "no stale keys to test with"
    state = state_at(0, rank)
    shardkeep.load(state, path, timeout=60)
    assert state[f"step{rank}"] == 1
    shardkeep.save(state_at(3, rank), path, overwrite=True, timeout=60)
