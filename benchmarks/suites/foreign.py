"""A DCP checkpoint of 1 GiB, loaded in place by shardkeep and by DCP itself."""

from harness.contenders import CONTENDERS
from harness.ranks import launch
from harness.states import State, llama_shapes
from harness.suite import Ratio, Row, interleave
from harness.trials import time_load

SIZE = 1 << 30
REPEATS = 5

_DCP = "dcp:1-thread"  # its threads are for writing only
ROWS = [
    Row(name, ("shardkeep", _DCP), (Ratio("dcp", 1),))
    for name in ("dcp-cold-load", "dcp-warm-load", "dcp-rows-to-columns")
]


def measure(plan):
    return launch(plan.ranks, _rank, plan)


def _rank(plan):
    shapes = llama_shapes(plan.scaled(SIZE))
    state = State(shapes).fill()
    loads = {"dcp-cold-load": (state, True), "dcp-warm-load": (state, False)}
    if any(row.name == "dcp-rows-to-columns" for row in plan.rows):
        loads["dcp-rows-to-columns"] = State(shapes, axis=-1), True
    path = plan.directory / "checkpoint"
    CONTENDERS[_DCP]().save(state, path)

    def turn(name):
        rows = {row: load for row, load in loads.items() if row in plan.rows_of(name)}
        return {row: time_load(CONTENDERS[name](), target, path, cold=cold) for row, (target, cold) in rows.items()}

    return interleave(plan, turn)
