"""Async saves of a model and its AdamW state, 2 GiB in 300 DTensors, at rest and beside training."""

import ctypes
import gc
import math
import mmap
import multiprocessing
import os
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import machine
from harness.contenders import Raw
from harness.ranks import largest, launch, timed
from harness.suite import Limit, Ratio, Row, interleave
from harness.trials import on_first_rank, remove
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardkeep
from shardkeep._torch_internals import group_store

SIZE = 2 << 30
REPEATS = 5
LAYERS, BATCH, STEPS, SAVES = 100, 16, 10, 100

_OVERLAP, _DCP = "shardkeep:overlap", ("dcp:thread", "dcp:process")
_TIMED = [
    Row("pause", ("shardkeep", *_DCP, "copy"), (Ratio("copy", 1 / 1.2),)),
    Row("durable", ("shardkeep", *_DCP, "raw"), (Ratio("raw", 0.9),)),
    Row("cpu-time", ("shardkeep", "dcp:thread", "copy"), (Limit(0.306),)),
    Row("overlap-pause", (_OVERLAP, *_DCP), (Ratio("dcp", 10),), subject=_OVERLAP),
    Row("time-lost", ("shardkeep", _OVERLAP, *_DCP), (Ratio("dcp", 3),)),
]
_COUNTED = [
    Row("beyond-share", ("shardkeep",), (Limit(64),), "MiB"),
    Row("more-memory", ("shardkeep",), (Limit(4),), "MiB"),  # one buffer of the ring
    *(Row(f"more-{unit}", ("shardkeep",), (Limit(0),), unit) for unit in ("threads", "descriptors", "keys")),
]
ROWS = _TIMED + _COUNTED


class Training:
    """Each rank runs its own rows of every layer, as with experts, so a step's time is not Gloo's."""

    def __init__(self, size):
        torch.set_flush_denormal(True)  # tiny moments would make some steps far slower than others
        ranks = dist.get_world_size()
        mesh = init_device_mesh("cpu", (ranks,))
        width = max(2, round(math.sqrt(size / 12 / LAYERS / ranks)))
        shards = (torch.randn(width, width) / width for _ in range(LAYERS))
        self.model = torch.nn.ParameterList(DTensor.from_local(shard, mesh, [Shard(0)]) for shard in shards)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self._batch = torch.randn(BATCH, width)
        self.step()

    def step(self):
        x = self._batch
        for weight in self.model:
            x = x + (x @ weight.to_local()).tanh()
        self.optimizer.zero_grad(set_to_none=False)
        loss = x.square().mean()
        loss.backward()
        dist.all_reduce(loss.detach())
        self.optimizer.step()

    def shards(self):
        slots = (slots[name] for slots in self.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq"))
        return [tensor.detach().to_local() for tensor in (*self.model, *slots)]


class Shardkeep:
    """`start` gives a function that waits until the save is durable, and gives any pause that it counted."""

    buffered = False

    def __init__(self, overlap=False):
        self._overlap = overlap

    def start(self, training, path):
        state = {"model": training.model, "optimizer": training.optimizer}
        pending = shardkeep.save_async(state, path, overwrite=True, overlap=self._overlap)
        return lambda: pending.wait().seconds["pause"]


class Dcp:
    """With a reused stager, the plan cache, four writer threads and a process group of its own."""

    buffered = True

    def __init__(self, kind):
        self._kind, self._group = kind, dist.new_group(backend="gloo")
        shared = kind == AsyncCheckpointerType.PROCESS
        self._stager = staging.DefaultStager(staging.StagingOptions(False, shared, False, False))
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def start(self, training, path):
        future = dcp.async_save(
            {"model": training.model.state_dict(), "optimizer": training.optimizer.state_dict()},
            storage_writer=dcp.FileSystemWriter(path, thread_count=4),
            planner=self._planner,
            process_group=self._group,
            async_checkpointer_type=self._kind,
            async_stager=self._stager,
        )
        return lambda: future.result() and 0.0


class Copy:
    """The floor: each shard by `memmove`, into memory that has been touched."""

    buffered = False
    _targets = None

    def start(self, training, path):
        if self._targets is None:
            self._sources = training.shards()
            self._targets = [torch.zeros_like(shard) for shard in self._sources]
        for target, source in zip(self._targets, self._sources, strict=True):
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        return lambda: 0.0


class RawWrite:
    """The disk's speed, with no copy before it."""

    buffered = False

    def __init__(self):
        self._raw = Raw()

    def start(self, training, path):
        self._raw.save(SimpleNamespace(nbytes=sum(shard.nbytes for shard in training.shards())), path)
        return lambda: 0.0


CONTENDERS = {
    "shardkeep": Shardkeep,
    _OVERLAP: lambda: Shardkeep(overlap=True),
    "dcp:thread": lambda: Dcp(AsyncCheckpointerType.THREAD),
    "dcp:process": lambda: Dcp(AsyncCheckpointerType.PROCESS),
    "copy": Copy,
    "raw": RawWrite,
}


def measure(plan):
    names = {row.name for row in plan.rows}
    samples = launch(plan.ranks, _time, plan) if names & {row.name for row in _TIMED} else {}
    if names & {row.name for row in _COUNTED}:
        samples |= {name: {"shardkeep": [figure]} for name, figure in launch(plan.ranks, _count, plan).items()}
    return samples


def _time(plan):
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # for the group of DCP's child processes
    training, path = Training(plan.scaled(SIZE)), plan.directory / "checkpoint"
    size = sum(shard.nbytes for shard in training.shards())
    contenders = {name: CONTENDERS[name]() for name in plan.contenders}

    def trial(contender, steps):
        """The pause, and the seconds and CPU time until the save is durable and `steps` steps are done."""
        on_first_rank(remove, path)
        if contender.buffered:
            machine.recycle_memory(size * 13 // 10)
        gc.collect()
        dist.barrier()
        start, used = time.perf_counter(), time.process_time()
        finish = contender.start(training, path)
        pause = time.perf_counter() - start
        train(steps)
        pause = max(pause, finish())
        total, used = time.perf_counter() - start, time.process_time() - used
        return largest(pause), largest(total), largest(used)

    def train(steps):
        for _ in range(steps):
            training.step()

    def turn(name):
        rows, figures = plan.rows_of(name), {}
        if {"pause", "durable", "cpu-time"} & {*rows}:
            figures["pause"], figures["durable"], figures["cpu-time"] = trial(contenders[name], 0)
        if "overlap-pause" in rows or "time-lost" in rows:
            alone = timed(train, STEPS // 2) * 2
            figures["overlap-pause"], total, _ = trial(contenders[name], STEPS)
            figures["time-lost"] = total - alone
        return figures

    try:
        for contender in contenders.values():
            trial(contender, 0)  # fills plan caches and staging memory
        return interleave(plan, turn)
    finally:
        for child in multiprocessing.active_children():
            child.kill()


def _count(plan):
    """The peak of a process's first save, and then the growth from the tenth save to the last, of a 64th the size."""
    path = plan.directory / "counted"

    def save(training):
        Shardkeep().start(training, path)()

    def counts():
        time.sleep(0.1)  # for threads that have done their work to end
        dist.barrier()
        keys = group_store(dist.group.WORLD).num_keys()
        dist.barrier()
        return {
            "more-memory": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / machine.MIB,
            "more-threads": len(os.listdir("/proc/self/task")),
            "more-descriptors": len(os.listdir("/proc/self/fd")),
            "more-keys": keys,
        }

    full, small = Training(plan.scaled(SIZE)), Training(plan.scaled(SIZE // 64))
    beyond = machine.extra_memory(save, full) - sum(shard.nbytes for shard in full.shards()) / machine.MIB
    for number in range(SAVES):
        if number == 10:
            early = counts()
        save(small)
    return {"beyond-share": largest(beyond)} | {name: largest(late - early[name]) for name, late in counts().items()}
