"""Extra memory a rank in an export of a Llama of 6 GiB and in its load, and its growth from a tenth of the bytes."""

from harness import llama, machine
from harness.ranks import largest, launch
from harness.suite import Limit, Row, interleave
from harness.trials import remove

import shardkeep

SIZE = 6 << 30
REPEATS = 1

_CALLS = ("export", "hf-load")
ROWS = [
    *(Row(f"{call}-memory", ("shardkeep",), (Limit(128),), "MiB") for call in _CALLS),
    *(Row(f"{call}-memory-growth", ("shardkeep",), (Limit(4),), "MiB") for call in _CALLS),  # one buffer of the ring
]


def measure(plan):
    path = plan.directory / "model"

    def peaks(size):
        remove(path)
        return {call: launch(plan.ranks, _rank, call, plan.scaled(size), path) for call in _CALLS}

    def turn(_):
        tenth, full = peaks(SIZE // 10), peaks(SIZE)
        growth = {f"{call}-memory-growth": full[call] - tenth[call] for call in full}
        return {f"{call}-memory": full[call] for call in full} | growth

    return interleave(plan, turn)


def _rank(call, size, path):
    model, state = llama.allocated(size)
    if call == "export":
        state.fill()
        options = {"to": "hf", "files": {}, "max_shard_size": llama.shard_size(size)}
        return largest(machine.extra_memory(lambda: shardkeep.export(model, path, **options)))
    state.clear()
    extra = machine.extra_memory(shardkeep.load, model, path)
    state.check(call)
    return largest(extra)
