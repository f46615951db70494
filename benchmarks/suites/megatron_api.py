"""A Llama-shaped state of 2 GiB, through Megatron's API: on Megatron Core, and on shardkeep."""

import importlib
import sys
from pathlib import Path

import torch.distributed as dist
from harness.contenders import Raw
from harness.ranks import launch
from harness.states import State, llama_shapes
from harness.suite import Ratio, Row
from harness.trials import save_then_load

SIZE = 2 << 30
REPEATS = 5

_PACKAGES = {"shardkeep": "shardkeep.megatron", "megatron": "megatron.core"}
ROWS = [
    Row("megatron-save", (*_PACKAGES, "raw"), (Ratio("raw", 0.9),)),
    *(Row(f"megatron-{name}", tuple(_PACKAGES), (Ratio("megatron", 2),)) for name in ("cold", "warm")),
]


class Api:
    """The same calls for both. As in the training loop, the save strategy is kept, and caches what it can."""

    keeps_data = True

    def __init__(self, name):
        self.buffered = name == "megatron"
        self._dc = importlib.import_module(f"{_PACKAGES[name]}.dist_checkpointing")
        strategies = importlib.import_module(f"{self._dc.__name__}.strategies.torch")
        self._strategy = strategies.TorchDistSaveShardedStrategy("torch_dist", 1, cached_metadata=True)

    def _sharded(self, state):
        shard, rows = self._dc.ShardedTensor.from_rank_offsets, (0, dist.get_rank(), dist.get_world_size())
        return {"model": {key: shard(key, local, rows) for key, local in state.local.items()}}

    def save(self, state, path):
        path.mkdir(exist_ok=True)
        self._dc.save(self._sharded(state), path, self._strategy)

    def load(self, state, path):
        self._dc.load(self._sharded(state), path)


def measure(plan):
    return launch(plan.ranks, _rank, plan)


def _rank(plan):
    sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
    import megatron_cpu

    with megatron_cpu.helper_processes():
        return _measure(plan)


def _measure(plan):
    state = State(llama_shapes(plan.scaled(SIZE))).fill()
    contenders = {name: Raw() if name == "raw" else Api(name) for name in plan.contenders}
    loads = {"megatron-cold": (state, True), "megatron-warm": (state, False)}
    return save_then_load(plan, contenders, state, "megatron-save", loads)
