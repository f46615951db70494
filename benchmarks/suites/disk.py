"""A Llama-shaped state of 2 GiB, saved to one disk and loaded back."""

from harness.contenders import CONTENDERS, DCP
from harness.ranks import launch
from harness.states import State, llama_shapes
from harness.suite import Ratio, Row
from harness.trials import save_then_load, three_loads

SIZE = 2 << 30
REPEATS = 5

_PEERS = ("torch-checkpointing", "safetensors", "torch.save")
_LIBRARIES = ("shardkeep", *DCP, *_PEERS)
ROWS = [
    Row("save", (*_LIBRARIES, "raw"), (Ratio("raw", 0.9),)),
    Row("cold-load", (*_LIBRARIES, "raw"), (*(Ratio(peer, 1) for peer in ("dcp", *_PEERS)), Ratio("raw", 0.8))),
    Row("warm-load", _LIBRARIES, (Ratio("dcp", 2.3), Ratio("safetensors", 0.8))),
    Row("rows-to-columns", ("shardkeep", *DCP), (Ratio("dcp", 2),)),
]


def measure(plan):
    return launch(plan.ranks, _rank, plan)


def _rank(plan):
    shapes = llama_shapes(plan.scaled(SIZE))
    state = State(shapes).fill()
    contenders = {name: CONTENDERS[name]() for name in plan.contenders}
    return save_then_load(plan, contenders, state, "save", three_loads(plan, state, shapes))
