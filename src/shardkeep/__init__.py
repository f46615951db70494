"""Distributed checkpoints for PyTorch: save on any layout, load on any other."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardkeep._errors import CheckpointError, DamageError, ExistsError, NotFoundError, StateError

if TYPE_CHECKING:
    from shardkeep._api.load import load, read
    from shardkeep._api.save import save, save_async, warm_staging
    from shardkeep._publishing.publisher import Publisher
    from shardkeep._publishing.subscriber import Subscriber
    from shardkeep._runs.exists import exists
    from shardkeep._runs.following import follow
    from shardkeep._runs.strip import strip
    from shardkeep._state.markers import RNG, Parts, PerRank, Shard
    from shardkeep._state.records import Record, register
    from shardkeep._tools.average import average
    from shardkeep._tools.convert import convert
    from shardkeep._tools.diff import diff
    from shardkeep._tools.export import export
    from shardkeep._tools.inspect import inspect
    from shardkeep._tools.verify import verify
    from shardkeep._training.checkpointer import Checkpointer
    from shardkeep._training.sampler import BlendedSampler

__version__ = "0.1.0"

__all__ = [
    "RNG",
    "BlendedSampler",
    "CheckpointError",
    "Checkpointer",
    "DamageError",
    "ExistsError",
    "NotFoundError",
    "Parts",
    "PerRank",
    "Publisher",
    "Record",
    "Shard",
    "StateError",
    "Subscriber",
    "average",
    "convert",
    "diff",
    "exists",
    "export",
    "follow",
    "inspect",
    "load",
    "read",
    "register",
    "save",
    "save_async",
    "strip",
    "verify",
    "warm_staging",
]

# Names load on first use, so that the command starts without importing torch.
_HOMES = {
    "_publishing.publisher": ["Publisher"],
    "_publishing.subscriber": ["Subscriber"],
    "_tools.average": ["average"],
    "_tools.diff": ["diff"],
    "_runs.exists": ["exists"],
    "_runs.following": ["follow"],
    "_runs.strip": ["strip"],
    "_tools.inspect": ["inspect"],
    "_api.load": ["load", "read"],
    "_api.save": ["save", "save_async", "warm_staging"],
    "_tools.verify": ["verify"],
    "_tools.convert": ["convert"],
    "_tools.export": ["export"],
    "_state.markers": ["RNG", "Parts", "PerRank", "Shard"],
    "_state.records": ["Record", "register"],
    "_training.checkpointer": ["Checkpointer"],
    "_training.sampler": ["BlendedSampler"],
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"shardkeep.{home}"), name)
                return value
        raise AttributeError(f"module 'shardkeep' has no attribute {name!r}")
