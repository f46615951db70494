"""Tools for the tests of failing ranks: many small jobs side by side, and a record of how each call ended."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist

import shardkeep
from shardkeep._comm import clock
from shardkeep._torch_internals import group_store

#: Long enough that a busy machine does not look like a frozen rank.
TIMEOUT = 3.0
PATIENT = 60.0
HOST = socket.gethostname()


@dataclass
class Outcome:
    """How a call ended. Times are virtual, or else of the monotonic clock, which a machine's processes share."""

    started: float
    ended: float
    error: type | None = None
    message: str = ""
    ranks: list = field(default_factory=list)

    @property
    def seconds(self):
        return self.ended - self.started


def attempt(function, *args, **options):
    started = clock.now()
    try:
        function(*args, **options)
    except (shardkeep.CheckpointError, KeyboardInterrupt) as error:
        return Outcome(started, clock.now(), type(error), str(error), getattr(error, "ranks", []))
    return Outcome(started, clock.now())


def state_at(step, rank):
    """Every rank has something of its own to write and to read."""
    return {f"rank{rank}": torch.full((8,), float(100 * step + rank)), f"step{rank}": step}


def call(operation, path, rank, step=1, **options):
    if operation == "save":
        return attempt(shardkeep.save, state_at(step, rank), path, overwrite=True, **options)
    return attempt(shardkeep.load, state_at(-1, rank), path, **options)


def steps_in(path, world_size=3):
    """The step that each rank's part of a checkpoint is from."""
    saved = shardkeep.read(path)
    steps = [saved[f"step{rank}"] for rank in range(world_size)]
    assert [saved[f"rank{rank}"].tolist() for rank in range(world_size)] == [
        [100.0 * step + rank] * 8 for rank, step in enumerate(steps)
    ]
    return steps


def mark(path):
    """Leave the time in a file, for other processes to wait for."""
    scratch = path.with_name(f"{path.name}.{os.getpid()}")
    scratch.write_text(repr(time.monotonic()))
    scratch.rename(path)


def wait_for(*paths, seconds=PATIENT):
    """Wait for the files, and return the latest of the times that `mark` left."""
    deadline = time.monotonic() + seconds
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline, f"no process made {paths}"
        time.sleep(0.02)
    return max(float(path.read_text()) for path in paths)


def key_count():
    store = group_store(dist.group.WORLD)
    dist.barrier()
    count = store.num_keys()
    dist.barrier()
    return count


def side_by_side(scenario, cases, at_once=12):
    """A fixture that maps each case to the future of `scenario(folder, *case)`. The cases run side by side."""

    @pytest.fixture(scope="module")
    def runs(request, quick_folder):
        selected = [getattr(item, "callspec", None) for item in request.session.items if item.module is request.module]
        wanted = [case for case in cases if any(spec and case in spec.params.values() for spec in selected)]
        with ThreadPoolExecutor(at_once) as pool:
            return {case: pool.submit(scenario, quick_folder(), *case) for case in wanted}

    return runs


def label(case):
    return "-".join(map(str, case))
