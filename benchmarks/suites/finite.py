"""What `check_finite` adds to a Checkpointer's save: 1 GiB in 291 tensors, and 20,000 tensors of 4 KiB."""

import gc
import time
from dataclasses import replace

import torch
from harness.ranks import largest, launch
from harness.states import State, llama_shapes, small_shapes
from harness.suite import Ratio, Row, interleave
from harness.trials import on_first_rank, remove

import shardkeep

SIZE = 1 << 30
COUNT = 20_000
REPEATS = 41

_BOTH = ("shardkeep", "unchecked")
# The dtype, the standard deviation and the shapes. Blocks with numbers of 2 or more take the check two passes, not one.
_STATES = {
    "float32": (torch.float32, 0.02, lambda plan: llama_shapes(plan.scaled(SIZE // 2))),
    "bfloat16": (torch.bfloat16, 0.02, lambda plan: llama_shapes(plan.scaled(SIZE))),
    "wide": (torch.bfloat16, 10.0, lambda plan: llama_shapes(plan.scaled(SIZE))),
    "small": (torch.bfloat16, 0.02, lambda plan: small_shapes(plan.scaled(COUNT))),
}
ROWS = [
    row
    for name in _STATES
    for row in (Row(f"{name}-cpu", _BOTH, (Ratio("unchecked", 0.91),)), Row(f"{name}-pause", _BOTH))
]


def measure(plan):
    samples = {}
    for name in _STATES:
        if rows := [row for row in plan.rows if row.name.startswith(name)]:
            samples |= launch(plan.ranks, _rank, replace(plan, rows=rows), name)
    return samples


def _rank(plan, name):
    """The CPU time is that of all a rank's threads, from the call until the step is durable."""
    dtype, spread, shapes = _STATES[name]
    weights = {key: torch.nn.Parameter(tensor.to(dtype)) for key, tensor in State(shapes(plan)).tensors.items()}
    for weight in weights.values():
        weight.detach().to_local().normal_(0, spread)
    root = plan.directory / name

    def turn(contender):
        on_first_rank(remove, root)
        figures = []
        with shardkeep.Checkpointer(root, check_finite=contender == "shardkeep", on_save=figures.append) as ckpt:
            gc.collect()
            start = time.process_time()
            ckpt.save(1, {"model": weights}).wait()
            seconds = time.process_time() - start
        return {f"{name}-cpu": largest(seconds), f"{name}-pause": largest(figures[0].pause)}

    turn("shardkeep")  # fills plan caches and buffer pools
    return interleave(plan, turn)
