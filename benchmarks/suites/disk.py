"""A Llama-shaped state of 2 GiB, saved to one disk and loaded back."""

from harness.contenders import CONTENDERS, DCP
from harness.ranks import launch
from harness.states import State, llama_shapes
from harness.suite import Ratio, Row, interleave
from harness.trials import on_first_rank, remove, time_load, time_save

SIZE = 2 << 30
REPEATS = 5

_LIBRARIES = ("shardkeep", *DCP, "safetensors", "torch.save")
ROWS = [
    Row("save", (*_LIBRARIES, "raw"), (Ratio("dcp", 2), Ratio("safetensors", 1), Ratio("raw", 0.8))),
    Row("cold-load", (*_LIBRARIES, "raw"), (Ratio("dcp", 2.2), Ratio("raw", 0.7))),
    Row("warm-load", _LIBRARIES, (Ratio("dcp", 2),)),
    Row("rows-to-columns", ("shardkeep", *DCP), (Ratio("dcp", 2),)),
]


def measure(plan):
    return launch(plan.ranks, _rank, plan)


def _rank(plan):
    shapes = llama_shapes(plan.scaled(SIZE))
    state = State(shapes).fill()
    loads = {"cold-load": (state, True), "warm-load": (state, False)}
    if any(row.name == "rows-to-columns" for row in plan.rows):
        loads["rows-to-columns"] = State(shapes, axis=-1), True
    contenders = {name: CONTENDERS[name]() for name in plan.contenders}
    path = plan.directory / "checkpoint"
    for contender in contenders.values():
        contender.save(state, path)  # fills plan caches and buffer pools
        on_first_rank(remove, path)

    def turn(name):
        figures = {"save": time_save(contenders[name], state.fill(), path)}
        for row, (target, cold) in loads.items():
            if row in plan.rows_of(name):
                figures[row] = time_load(contenders[name], target, path, cold=cold)
        return figures

    return interleave(plan, turn)
