"""Distributed checkpoints for PyTorch: save on any layout, load on any other."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardkeep._errors import CheckpointError, DamageError, ExistsError, NotFoundError, StateError

if TYPE_CHECKING:
    from shardkeep._api.load import load, read
    from shardkeep._api.save import save, save_async, warm_staging
    from shardkeep._io.source import PartInfo
    from shardkeep._load.pipeline import LoadReport
    from shardkeep._publishing.publisher import Publisher
    from shardkeep._publishing.subscriber import Subscriber
    from shardkeep._runs.exists import exists
    from shardkeep._runs.following import FollowedStep, follow
    from shardkeep._runs.strip import StripReport, strip
    from shardkeep._save.async_save import PendingSave
    from shardkeep._save.pipeline import SaveReport
    from shardkeep._state.markers import RNG, Parts, PerRank, Shard
    from shardkeep._state.records import Record, register
    from shardkeep._tools.average import average
    from shardkeep._tools.convert import ConvertReport, convert
    from shardkeep._tools.diff import Change, DiffReport, diff
    from shardkeep._tools.export import export
    from shardkeep._tools.inspect import CheckpointInfo, EntryInfo, inspect
    from shardkeep._tools.verify import NonFinite, VerifyReport, verify
    from shardkeep._training.checkpointer import Checkpointer
    from shardkeep._training.sampler import BlendedSampler
    from shardkeep._training.step_save import SaveMetrics

__version__ = "0.2.0"

__all__ = [
    "RNG",
    "BlendedSampler",
    "Change",
    "CheckpointError",
    "CheckpointInfo",
    "Checkpointer",
    "ConvertReport",
    "DamageError",
    "DiffReport",
    "EntryInfo",
    "ExistsError",
    "FollowedStep",
    "LoadReport",
    "NonFinite",
    "NotFoundError",
    "PartInfo",
    "Parts",
    "PendingSave",
    "PerRank",
    "Publisher",
    "Record",
    "SaveMetrics",
    "SaveReport",
    "Shard",
    "StateError",
    "StripReport",
    "Subscriber",
    "VerifyReport",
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
    "_api.load": ["load", "read"],
    "_api.save": ["save", "save_async", "warm_staging"],
    "_io.source": ["PartInfo"],
    "_load.pipeline": ["LoadReport"],
    "_publishing.publisher": ["Publisher"],
    "_publishing.subscriber": ["Subscriber"],
    "_runs.exists": ["exists"],
    "_runs.following": ["FollowedStep", "follow"],
    "_runs.strip": ["StripReport", "strip"],
    "_save.async_save": ["PendingSave"],
    "_save.pipeline": ["SaveReport"],
    "_state.markers": ["RNG", "Parts", "PerRank", "Shard"],
    "_state.records": ["Record", "register"],
    "_tools.average": ["average"],
    "_tools.convert": ["ConvertReport", "convert"],
    "_tools.diff": ["Change", "DiffReport", "diff"],
    "_tools.export": ["export"],
    "_tools.inspect": ["CheckpointInfo", "EntryInfo", "inspect"],
    "_tools.verify": ["NonFinite", "VerifyReport", "verify"],
    "_training.checkpointer": ["Checkpointer"],
    "_training.sampler": ["BlendedSampler"],
    "_training.step_save": ["SaveMetrics"],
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
