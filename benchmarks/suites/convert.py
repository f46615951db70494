"""Convert a DCP checkpoint of 2 GiB in one process, from the page cache: time, and extra memory."""

import math
import time
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
from harness import machine
from harness.contenders import Raw
from harness.ranks import launch, timed
from harness.states import State, llama_shapes
from harness.suite import Limit, Ratio, Row, interleave
from harness.trials import remove

import shardkeep

SIZE = 2 << 30
REPEATS = 5

_PEER = "dcp_to_torch_save"
_FORMATS = {"shardkeep": "shardkeep", "to-hf": "hf", "to-dcp": "dcp"}  # Megatron's is written as DCP's is
_ONE_TENSOR = "convert-one-tensor-memory"
ROWS = [
    *(Row(f"convert-{to}", (name, _PEER, "raw"), (Ratio("raw", 0.9),), subject=name) for name, to in _FORMATS.items()),
    *(Row(f"convert-{to}-memory", (name, _PEER), (Limit(256),), "MiB", name) for name, to in _FORMATS.items()),
    Row(_ONE_TENSOR, ("to-bfloat16",), (Limit(256),), "MiB", "to-bfloat16"),
    Row("average-memory", ("average",), (Limit(256),), "MiB", "average"),
]


def measure(plan):
    source, single, target = (plan.directory / name for name in ("source", "single", "target"))
    launch(plan.ranks, _save, plan.scaled(SIZE), source)
    if plan.rows_of("to-bfloat16"):
        launch(1, _save_one_tensor, plan.scaled(SIZE), single)

    def turn(name):
        remove(target)
        if name == "to-bfloat16":
            return {_ONE_TENSOR: launch(1, _convert, single, target, "hf", "bfloat16", 0)[1]}
        if name == "average":
            return {"average-memory": launch(1, _average, source, target)}
        if name == "raw":
            return dict.fromkeys(plan.rows_of(name), launch(1, _write_raw, plan.scaled(SIZE), target))
        machine.warm(source)
        # The peer needs new memory for its tensors, and for its file in the page cache.
        room = plan.scaled(SIZE) * 22 // 10 if name == _PEER else 0
        seconds, memory = launch(1, _convert, source, target, _FORMATS.get(name), None, room)
        return {row: memory if row.endswith("memory") else seconds for row in plan.rows_of(name)}

    return interleave(plan, turn)


def _save(size, path):
    dcp.save({"model": State(llama_shapes(size)).fill().tensors}, checkpoint_id=path)


def _save_one_tensor(size, path):
    """float32 in 32 columns, which is the worst case: it needs both a cast and large windows."""
    side = 32 * max(1, round(math.sqrt(size / 4) / 32))
    column = torch.rand(side, side // 32)
    shards = [shardkeep.Shard(column, (side, side), (0, at)) for at in range(0, side, side // 32)]
    shardkeep.save({"weight": shardkeep.Parts(shards)}, path)


def _average(source, target):
    average = shardkeep.average
    return machine.extra_memory(lambda: average([source] * 3, target))


def _write_raw(size, path):
    return timed(Raw().save, SimpleNamespace(nbytes=size), path)


def _convert(source, target, to, dtype, room):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    convert, taken = shardkeep.convert, []  # its modules load here, as the peer's have

    def work():
        start = time.perf_counter()
        if to:
            convert(source, target, to=to, dtype=dtype)
        else:
            dcp_to_torch_save(source, target / "model.pt")
        taken.append(time.perf_counter() - start)

    target.mkdir()
    if room:
        machine.recycle_memory(room)
    memory = machine.extra_memory(work)
    return taken[0], memory
