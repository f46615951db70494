"""A Llama-shaped state of 2 GiB, saved to memory, where each library's own CPU work sets the pace."""

import tempfile
from dataclasses import replace
from pathlib import Path

from harness.contenders import CONTENDERS, DCP
from harness.ranks import launch
from harness.states import State, llama_shapes
from harness.suite import Ratio, Row
from harness.trials import save_then_load

SIZE = 2 << 30
REPEATS = 5

_LIBRARIES = ("shardkeep", *DCP, "torch-checkpointing", "safetensors", "torch.save")
ROWS = [
    Row("tmpfs-save", _LIBRARIES, (Ratio("dcp", 1.9), Ratio("torch-checkpointing", 1.2))),
    Row("tmpfs-load", _LIBRARIES),
]


def measure(plan):
    with tempfile.TemporaryDirectory(prefix="shardkeep-bench-", dir="/dev/shm") as scratch:
        return launch(plan.ranks, _rank, replace(plan, directory=Path(scratch)))


def _rank(plan):
    state = State(llama_shapes(plan.scaled(SIZE))).fill()
    contenders = {name: CONTENDERS[name]() for name in plan.contenders}
    for contender in contenders.values():
        contender.buffered = True
    return save_then_load(plan, contenders, state, "tmpfs-save", {"tmpfs-load": (state, False)})
