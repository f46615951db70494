"""The bases of the strategies, and the default ones."""

from __future__ import annotations

from enum import Enum

from ..core import CheckpointingException

__all__ = [
    "AsyncSaveShardedStrategy",
    "LoadShardedStrategy",
    "SaveShardedStrategy",
    "StrategyAction",
    "get_default_strategy",
]


class StrategyAction(Enum):
    LOAD_COMMON = "load_common"
    LOAD_SHARDED = "load_sharded"
    SAVE_COMMON = "save_common"
    SAVE_SHARDED = "save_sharded"


class LoadShardedStrategy:
    can_handle_sharded_objects = True


class SaveShardedStrategy:
    can_handle_sharded_objects = True

    def __init__(self, backend: str, version: int) -> None:
        self.backend, self.version = backend, version


class AsyncSaveShardedStrategy(SaveShardedStrategy):
    pass


def get_default_strategy(action: StrategyAction, backend: str, version: int) -> object:
    """Return the default strategy. For the common state's actions that is None, which `save` and `load` take."""
    from .torch import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy

    known = "torch" if action.name.endswith("COMMON") else "torch_dist"
    if (backend, version) != (known, 1):
        raise CheckpointingException(f"{action.name} has no strategy {backend!r}, version {version}. Use {known!r}, 1.")
    if action.name == "SAVE_SHARDED":
        return TorchDistSaveShardedStrategy(backend, version)
    return TorchDistLoadShardedStrategy() if action.name == "LOAD_SHARDED" else None
