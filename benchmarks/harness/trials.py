"""One timed save or load, with the disk and the page cache put in a known state first. All ranks call these."""

import gc
import os
import shutil

import torch.distributed as dist

from harness import machine
from harness.ranks import timed


def on_first_rank(work, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        work(*args)
    dist.barrier()


def remove(path):
    if path.exists():
        shutil.rmtree(path)
    os.sync()  # or the next save would wait for the removal's journal


def time_save(contender, state, path):
    on_first_rank(remove, path)
    _make_room(contender, state)
    return timed(contender.save, state, path)


def time_load(contender, target, path, *, cold):
    """The target is zeroed before, and checked after."""
    target.clear()
    gc.collect()  # a file that is still mapped cannot be evicted
    on_first_rank(machine.evict if cold else machine.warm, path)
    if cold:
        _make_room(contender, target)
    seconds = timed(contender.load, target, path)
    if contender.keeps_data:
        target.check(type(contender).__name__)
    return seconds


def _make_room(contender, state):
    if contender.buffered:
        machine.recycle_memory(state.nbytes * 13 // 10)
