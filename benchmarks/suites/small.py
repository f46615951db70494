"""20,000 DTensors of 4 KiB, where the time goes to Python and not to the disk."""

from harness.contenders import CONTENDERS, DCP
from harness.ranks import launch
from harness.states import State, small_shapes
from harness.suite import Ratio, Row, interleave
from harness.trials import on_first_rank, remove, time_load, time_save

COUNT = 20_000
REPEATS = 3

_LIBRARIES = ("shardkeep", *DCP, "safetensors", "torch.save")
ROWS = [Row("small-save", _LIBRARIES, (Ratio("dcp", 15),)), Row("small-load", _LIBRARIES, (Ratio("dcp", 15),))]


def measure(plan):
    return launch(plan.ranks, _rank, plan)


def _rank(plan):
    state = State(small_shapes(plan.scaled(COUNT))).fill()
    contenders = {name: CONTENDERS[name]() for name in plan.contenders}
    path = plan.directory / "checkpoint"
    for contender in contenders.values():
        contender.save(state, path)  # fills plan caches and buffer pools
        on_first_rank(remove, path)

    def turn(name):
        figures = {"small-save": time_save(contenders[name], state, path)}
        if "small-load" in plan.rows_of(name):
            figures["small-load"] = time_load(contenders[name], state, path, cold=True)
        return figures

    return interleave(plan, turn)
