"""Ways to stop an async save at a chosen point, and to widen its races."""

import contextlib
import threading
import time
from unittest import mock

import torch

from shardkeep._save import arena, staging

MIB = 1 << 20


def noise(size, seed=0):
    return torch.randint(1 << 62, (size // 8,), generator=torch.Generator().manual_seed(seed))


@contextlib.contextmanager
def held(owner, name):
    """Calls of `owner.name` wait until the block ends. Gives an event that is set when one has begun."""
    entered, released, original = threading.Event(), threading.Event(), getattr(owner, name)

    def waiting(*args, **options):
        entered.set()
        assert released.wait(20), f"the caller waited for {name}"
        return original(*args, **options)

    with mock.patch.object(owner, name, waiting):
        try:
            yield entered
        finally:
            released.set()


def hurry(seconds):
    """For the rest of this process, other ranks count as late after `seconds`."""
    staging._GRACE = seconds


def slow_copies(seconds):
    """For the rest of this process, each copy to the arena starts late."""
    original = arena.copy_memory

    def slow(*args):
        time.sleep(seconds)
        original(*args)

    arena.copy_memory = slow
