"""FSDP2 with fused AdamW, 3 GiB on each GPU, in a job that has only NCCL: async saves beside training, and loads."""

import dataclasses
import functools
import gc
import math
import multiprocessing
import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import machine
from harness.ranks import largest, launch
from harness.suite import Limit, Ratio, Row, interleave
from harness.trials import on_first_rank, remove
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardkeep

SIZE = 3 << 30
REPEATS = 3
SECONDS = 270  # for the timed rounds. On a slow disk, fewer are run.
LAYERS, STEPS = 24, 5

_DCP = ("dcp:thread", "dcp:process")
ROWS = [
    Row("gpu-staging", ("shardkeep", "dcp:thread", "copy"), (Ratio("copy", 0.9),), "ms/GiB"),
    Row("gpu-pause", ("shardkeep", *_DCP), (), "ms"),
    Row("gpu-overlap-pause", ("shardkeep", *_DCP), (), "ms"),
    Row("gpu-time-lost", ("shardkeep", *_DCP), (Ratio("dcp", 3),), "ms"),
    Row("gpu-overlap-time-lost", ("shardkeep", *_DCP), (Ratio("dcp", 3),), "ms"),
    Row("gpu-load", ("shardkeep", "dcp:thread", "copy"), (), "ms/GiB"),
    Row("gpu-memory", ("shardkeep",), (Limit(64),), "MiB"),
]


class Training:
    def __init__(self, size, device):
        self.is_cuda, self.synchronize = device == "cuda", getattr(torch, device).synchronize
        ranks = dist.get_world_size()
        mesh, policy = init_device_mesh(device, (ranks,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        width = 64 * max(1, round(math.sqrt(size * ranks / 12 / LAYERS) / 64))
        layers = [torch.nn.Linear(width, width, bias=False, device=device) for _ in range(LAYERS)]
        self.model = torch.nn.Sequential(*layers)
        for module in (*layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        # On a GPU, forward and backward take longer than the copy, as they do in a real job.
        self._batch = torch.randn(8 * width if self.is_cuda else 4, width, device=device)
        self.step()
        slots = (slots[name] for slots in self.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq"))
        self.shards = [tensor.detach().to_local() for tensor in (*self.model.parameters(), *slots)]
        self.gib = sum(shard.nbytes for shard in self.shards) / 2**30

    def step(self, before_update=lambda: None):
        self.optimizer.zero_grad()
        self.model(self._batch).float().square().mean().backward()
        before_update()
        self.optimizer.step()

    def own_shards(self):
        return {f"{dist.get_rank()}.{number}": shard for number, shard in enumerate(self.shards)}

    def seconds(self, work, *args):
        """The slowest rank's, from an idle device until it is idle again."""
        gc.collect()
        dist.barrier()
        self.synchronize()
        start = time.perf_counter()
        work(*args)
        self.synchronize()
        return largest(time.perf_counter() - start)


class Saver:
    def save(self, path):
        self.start(path, overlap=False)
        self.pause()


class Shardkeep(Saver):
    def __init__(self, training):
        self._training, self._state = training, {"model": training.model, "optimizer": training.optimizer}

    def stage(self, path):
        """Gives the seconds that it takes to have the shards in host memory. They are not written."""
        state, pending = self._training.own_shards(), []
        seconds = self._training.seconds(lambda: pending.append(shardkeep.save_async(state, path, overwrite=True)))
        pending[0].abort()
        return seconds

    def start(self, path, overlap):
        self._pending = shardkeep.save_async(self._state, path, overlap=overlap)

    def before_update(self):
        pass  # the optimizer's own hook waits

    def done(self):
        return self._pending.done()

    def pause(self):
        return self._pending.wait().seconds["pause"]

    def load(self, path):
        shardkeep.load(self._state, path)


class Dcp(Saver):
    """With a reused stager that is pinned and async, the plan cache, four writer threads and a Gloo group."""

    def __init__(self, kind, training):
        self._kind, self._training, self._group = kind, training, dist.new_group(backend="gloo")
        options = training.is_cuda, kind == AsyncCheckpointerType.PROCESS, True, training.is_cuda
        self._stager, self._bare_stager = (staging.DefaultStager(staging.StagingOptions(*options)) for _ in range(2))
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def _state(self):
        return {"model": self._training.model.state_dict(), "optimizer": self._training.optimizer.state_dict()}

    def stage(self, path):
        state = self._training.own_shards()
        return self._training.seconds(lambda: self._bare_stager.stage(state).result())

    def start(self, path, overlap):
        start = time.perf_counter()
        self._response = dcp.async_save(
            self._state(),
            storage_writer=dcp.FileSystemWriter(path, thread_count=4),
            planner=self._planner,
            process_group=self._group,
            async_checkpointer_type=self._kind,
            async_stager=self._stager,
        )
        self._pause = time.perf_counter() - start
        if not overlap:
            self.before_update()

    def before_update(self):
        start = time.perf_counter()
        self._response.staging_completion.result()
        self._pause += time.perf_counter() - start

    def done(self):
        return self._response.upload_completion.done()

    def pause(self):
        self._response.upload_completion.result()
        return self._pause

    def load(self, path):
        dcp.load(self._state(), checkpoint_id=path, process_group=self._group)


class Copy:
    """The floor: each shard to or from pinned memory, with one wait at the end."""

    def __init__(self, training):
        self._training = training
        self._host = [torch.zeros(shard.shape, pin_memory=training.is_cuda) for shard in training.shards]

    def stage(self, path):
        return self._training.seconds(self._copy, self._host, self._training.shards)

    def save(self, path):
        self.stage(path)

    def load(self, path):
        self._copy(self._training.shards, self._host)

    def _copy(self, targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)


CONTENDERS = {
    "shardkeep": Shardkeep,
    "dcp:thread": functools.partial(Dcp, AsyncCheckpointerType.THREAD),
    "dcp:process": functools.partial(Dcp, AsyncCheckpointerType.PROCESS),
    "copy": Copy,
}


def measure(plan):
    if plan.device == "cpu":
        return launch(1, _measure, plan)
    return launch(min(plan.ranks, torch.cuda.device_count()), _measure, plan, backend="nccl")


def _measure(plan):
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # for the group of DCP's child processes
    training, path = Training(plan.scaled(SIZE), plan.device), plan.directory / "checkpoint"
    contenders = {name: CONTENDERS[name](training) for name in plan.contenders}

    def turn(name, warming=False):
        contender, rows, figures = contenders[name], plan.rows_of(name), {}
        if "gpu-staging" in rows:
            figures["gpu-staging"] = 1e3 * contender.stage(plan.directory / "staged") / training.gib
        for prefix, overlap in [("gpu-", False), ("gpu-overlap-", True)][warming:]:
            if {f"{prefix}pause", f"{prefix}time-lost"} & set(rows):
                figures[f"{prefix}pause"], figures[f"{prefix}time-lost"] = _save(training, contender, path, overlap)
        if {"gpu-load", "gpu-memory"} & set(rows) and not warming:
            on_first_rank(remove, path)
            saving = _extra_memory(training, contender.save, path)
            figures["gpu-load"], loading = _load(training, contender, path)
            figures["gpu-memory"] = largest(max(saving, loading))
        return figures

    try:
        start = time.perf_counter()
        for name in contenders:
            turn(name, warming=True)  # pins memory, and fills plan caches
        affordable = int(SECONDS / (3 * largest(time.perf_counter() - start)))  # a round has three times its saves
        return interleave(dataclasses.replace(plan, repeats=max(1, min(plan.repeats, affordable))), turn)
    finally:
        for child in multiprocessing.active_children():
            child.kill()


def _save(training, contender, path, overlap):
    """The pause, and how much longer the steps took that ran until the save was durable, in milliseconds."""
    steps = 0

    def train(is_done, before_update=lambda: None):
        nonlocal steps
        steps = 0
        while not steps or largest(not is_done()):  # waits for the step's end, as logging a loss does
            training.step(before_update)
            steps += 1

    def save_and_train():
        contender.start(path, overlap)
        train(contender.done, contender.before_update)

    on_first_rank(remove, path)
    step = training.seconds(train, lambda: steps == STEPS) / STEPS
    lost = training.seconds(save_and_train) - steps * step
    return 1e3 * largest(contender.pause()), 1e3 * lost


def _load(training, contender, path):
    """Milliseconds a GiB from the page cache, and the extra memory. The state is zeroed before, and checked after."""
    on_first_rank(machine.warm, path)
    expected, seconds = [shard.clone() for shard in training.shards], []
    for shard in training.shards:
        shard.zero_()
    memory = _extra_memory(training, lambda: seconds.append(training.seconds(contender.load, path)))
    if not all(map(torch.equal, training.shards, expected)):
        raise AssertionError(f"{type(contender).__name__} loaded wrong data.")
    return 1e3 * seconds[0] / training.gib, memory


def _extra_memory(training, work, *args):
    if not training.is_cuda:
        return machine.extra_memory(work, *args)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work(*args)
    return (torch.cuda.max_memory_allocated() - before) / machine.MIB
