"""A DeepSpeed ZeRO-3 checkpoint with 2 GiB of weights goes to Hugging Face, from the page cache. It needs DeepSpeed."""

import os
import time

import torch
import torch.distributed as dist
from harness import llama, machine
from harness.contenders import sync
from harness.ranks import launch
from harness.suite import Limit, Ratio, Row, interleave
from harness.trials import remove

import shardkeep

SIZE = 2 << 30
REPEATS = 3

_CONTENDERS = ("shardkeep", "zero_to_fp32")
ROWS = [
    Row("zero3-to-hf", _CONTENDERS, (Ratio("zero_to_fp32", 1),)),
    Row("zero3-to-hf-memory", _CONTENDERS, (Limit(256),), "MiB"),
]


def measure(plan):
    source, target = plan.directory / "source", plan.directory / "target"
    os.environ.update(DS_ACCELERATOR="cpu")
    launch(plan.ranks, _save, plan.scaled(SIZE), source)

    def turn(name):
        remove(target)
        machine.warm(source)
        if name != "shardkeep":  # for its tensors, and for its files in the page cache
            machine.recycle_memory(plan.scaled(SIZE) * 22 // 10)
        return dict(zip((row.name for row in ROWS), launch(1, _convert, name, source, target), strict=True))

    return interleave(plan, turn)


def _save(size, path):
    """The optimizer has no state, which would triple the files and which neither contender reads."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None
    model = llama.on_meta(size // 2).to_empty(device="cpu")  # in bfloat16, whose master weights are twice as large
    for weight in model.parameters():
        weight.data.uniform_()
    config = {"train_batch_size": dist.get_world_size(), "zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}
    optimizer = torch.optim.SGD(model.parameters())
    config["zero_allow_untested_optimizer"] = True
    deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].save_checkpoint(path)


def _convert(name, source, target):
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as theirs

    convert, taken = shardkeep.convert, []  # its modules load here, as the peer's have

    def work():
        start = time.perf_counter()
        if name == "shardkeep":
            convert(source, target, to="hf")
        else:
            theirs(source, target, safe_serialization=True)
            sync(*target.iterdir(), target)
        taken.append(time.perf_counter() - start)

    memory = machine.extra_memory(work)
    return taken[0], memory
