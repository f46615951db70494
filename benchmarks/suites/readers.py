"""Four ranks that need the same bytes of a cold checkpoint of 2 GiB: the time, and how often the disk reads each."""

import gc

import torch
import torch.distributed as dist
from harness import machine
from harness.ranks import launch, timed
from harness.states import State, llama_shapes
from harness.suite import Limit, Ratio, Row, interleave
from harness.trials import on_first_rank

import shardkeep

SIZE = 2 << 30
REPEATS = 5
RANKS = 4

_SHARE_READS = {"shardkeep": None, "unshared": False}
# The format that each load reads, and the axis along which its target is cut.
_LOADS = {"columns": ("shardkeep", -1)} | {
    f"replicas-{name}": (name, None) for name in ("shardkeep", "hf", "dcp", "torch")
}
ROWS = [
    row
    for name in _LOADS
    for row in (
        Row(name, tuple(_SHARE_READS), (Ratio("unshared", 1),)),
        Row(f"{name}-read", tuple(_SHARE_READS), (Limit(1.1),), "x"),
    )
]


def measure(plan):
    samples, names = {}, {row.name.removesuffix("-read") for row in plan.rows}
    launch(RANKS, _save, plan)
    for name in filter(names.__contains__, _LOADS):
        saved_as, axis = _LOADS[name]
        path = plan.directory / saved_as
        if saved_as == "torch":
            launch(1, _torch_save, plan.directory / "shardkeep", path)
        elif saved_as != "shardkeep":
            shardkeep.convert(plan.directory / "shardkeep", path, to=saved_as)
        samples |= launch(RANKS, _load, plan, name, path, axis)
    return samples


def _save(plan):
    shardkeep.save({"model": State(llama_shapes(plan.scaled(SIZE))).fill().tensors}, plan.directory / "shardkeep")


def _torch_save(source, path):
    path.mkdir()
    torch.save(shardkeep.read(source), path / "state.pt")


def _load(plan, row, folder, axis):
    state = State(llama_shapes(plan.scaled(SIZE)), axis)
    size = sum(tensor.nbytes for tensor in state.tensors.values())
    path = next(folder.glob("*.pt"), folder)

    def turn(name):
        state.clear()
        gc.collect()
        on_first_rank(machine.evict, folder)
        machine.recycle_memory(size // RANKS * 13 // 10)
        before = machine.bytes_from_disk()
        seconds = timed(lambda: shardkeep.load({"model": state.tensors}, path, share_reads=_SHARE_READS[name]))
        read = torch.tensor(machine.bytes_from_disk() - before)
        dist.all_reduce(read)
        state.check(name)
        return {row: seconds, f"{row}-read": read.item() / size}

    turn(plan.contenders[0])  # imports modules and fills buffer pools
    return dict(interleave(plan, turn))
