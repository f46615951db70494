"""Jobs of two ranks that end as a script does: with no barrier, and no teardown. Rank 0 serves the Store.

Usage: plain_exit.py FOLDER ENDING... Ranks are forked, to import torch once, and each leaves through Python's own exit.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from ports import free_port

from shardkeep import load, save
from shardkeep._comm.call_keys import CallKeys


def keep_trying(call_keys, store, own):
    """As on a busy machine: the abort that a rank owes a lost Store is still inside torch when the script ends."""
    until = time.monotonic() + 0.5
    while time.monotonic() < until:
        dist.HashStore().check(["key"])


def train(folder, ending, rank):
    dist.init_process_group("gloo")
    state = {"weight": torch.ones(1000)}
    save(state, folder / "first")
    if ending == "load":
        load(state, folder / "first", share_reads=True)
    elif ending == "bad state":
        save({"weight": object()} if rank == 0 else state, folder / "second")
    elif ending != "save":
        dist.barrier()
        if ending == "server killed, slow abort":
            CallKeys.abort = keep_trying
        if rank == (1 if ending == "peer killed" else 0):
            os.kill(os.getpid(), signal.SIGSTOP if ending == "server frozen" else signal.SIGKILL)
        save(state, folder / "second", timeout=2)


def fork_ranks(root, endings):
    """Gives a rank's arguments in the rank, and None in the parent once all have ended."""
    pids = {}
    for ending in endings:
        port = free_port()
        (root / ending).mkdir()
        for rank in range(2):
            pids[ending, rank] = os.fork()
            if not pids[ending, rank]:
                os.dup2(os.open(root / ending / f"stderr{rank}", os.O_WRONLY | os.O_CREAT), 2)
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE="2")
                return root / ending, ending, rank
    codes = {ending: [None, None] for ending in endings}
    for (ending, rank), pid in reversed(pids.items()):
        if (ending, rank) == ("server frozen", 0):
            os.kill(pid, signal.SIGKILL)
        codes[ending][rank] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    (root / "codes.json").write_text(json.dumps(codes))
    return None


if arguments := fork_ranks(Path(sys.argv[1]), sys.argv[2:]):
    train(*arguments)
