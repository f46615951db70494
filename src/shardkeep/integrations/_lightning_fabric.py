"""The checkpoint methods of a Fabric strategy."""

from __future__ import annotations

import glob
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.strategies import Strategy
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import shardkeep as sk
from shardkeep._support import (
    Branch,
    Path,
    Policy,
    RankLocal,
    counts_own_data,
    current_state,
    is_stateful,
    keys,
    load_state,
    some,
)
from shardkeep.integrations import _lightning_state as states
from shardkeep.integrations._lightning_loading import Reading, Route, dig, name_of, route_of
from shardkeep.integrations._lightning_options import WithOptions
from shardkeep.integrations._lightning_paths import Found

_MARKERS = (sk.RNG, sk.PerRank, sk.Shard, sk.Parts, torch.Generator)


class FabricCheckpoints(WithOptions, Strategy):
    def save_checkpoint(
        self,
        path: Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        state, saved = _without_ddp(state), dict[str, Any]()
        for key, obj in state.items():
            data = _data_of(obj, state)
            if filter and key in filter and isinstance(data, dict):
                data = {name: value for name, value in data.items() if filter[key](name, value)}
            if isinstance(obj, nn.Module):
                saved[key] = states.Weights(data, obj)
            elif counts_own_data(obj):
                saved[key] = sk.PerRank(data)
            else:
                saved[key] = data if isinstance(obj, Optimizer) or _is_live(obj) else states.Own(data)
        self._paths(storage_options).save(saved, path)

    def load_checkpoint(
        self, path: Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        paths = self._paths()
        found = paths.find(path)
        if isinstance(state, nn.Module | Optimizer):
            self._load_raw(found, _without_ddp({"": state})[""], strict, weights_only)
            return {}
        asked = _without_ddp(state or {})
        present = {key: self._sharded_in(obj, asked) for key, obj in asked.items()}
        live = {key: obj for key, obj in asked.items() if _is_live(obj)}
        if any(isinstance(member, Optimizer) for obj in live.values() for member in _members(obj)):
            live |= {key: obj for key, obj in asked.items() if isinstance(obj, nn.Module)}  # they name its parameters

        def should_read(route: Route) -> bool:
            if self._is_replicated or not asked or route[0] in asked:
                return True
            return len(route) > 1 or not _is_model_or_optimizer(found, route[0])  # each rank would get the whole

        reading = Reading(found, lambda route: _like(asked, present, route), should_read, self._is_replicated)
        checkpoint = reading.run(paths, self._load_policies(found, asked), weights_only, live)
        saved = {*checkpoint, *(name_of(key) for key in found.tree if key and "/" not in key)}
        if strict and (absent := [repr(key) for key in asked if key not in saved]):
            raise sk.StateError(
                f"{found.path} lacks {some(absent)}. It has {some(sorted(map(repr, saved)))}. To keep the state's own "
                "values, pass strict=False."
            )
        for key, obj in asked.items():
            if key in checkpoint and not _restore(obj, data := checkpoint.pop(key), asked, strict):
                state[key] = data
        return checkpoint

    def _sharded_in(self, obj: Any, state: Mapping[str, Any]) -> Any:
        if self._is_replicated:
            return None
        if isinstance(obj, nn.Module):
            return states.sharded_weights(obj)
        if isinstance(obj, Optimizer):
            labelled = [states.labelled_groups(obj, names) for names in ({}, _names_for(obj, state))]
            return {label: parameter for groups in labelled for group in groups for label, parameter in group.items()}
        return None if isinstance(obj, DataLoader) else _data_of(obj, state)

    def _load_policies(self, found: Found, asked: Mapping[str, Any]) -> dict[str, Policy]:
        """Return the per-rank policies. At another world size, per-rank state that was not asked for is left out."""
        defaults: dict[str, Policy] = {}
        for key, node in found.tree.items() if asked and self._per_rank == "error" else ():
            if isinstance(node, RankLocal) and route_of(key)[0] not in asked:
                defaults[glob.escape(key)] = "keep"
        return self._policies(found, defaults)

    def _load_raw(self, found: Found, obj: nn.Module | Optimizer, strict: bool, weights_only: bool | None) -> None:
        """Load a checkpoint that is one object's `state_dict()` and nothing else."""
        state = {"": obj}
        present = {"": self._sharded_in(obj, state)}
        reading = Reading(found, lambda route: _like(state, present, ("", *route)), lambda _: True, self._is_replicated)
        _restore(obj, reading.run(self._paths(), self._per_rank, weights_only, {}), state, strict)


def _without_ddp(state: Mapping[str, Any]) -> dict[str, Any]:
    ddp = nn.parallel.DistributedDataParallel
    return {key: obj.module if isinstance(obj, ddp) else obj for key, obj in state.items()}


def _members(obj: object) -> Iterator[object]:
    """All that is inside plain containers, at any depth."""
    if isinstance(obj, dict | list | tuple) and not is_stateful(obj):
        for member in obj.values() if isinstance(obj, dict) else obj:
            yield member
            yield from _members(member)


def _is_live(obj: object) -> bool:
    """Whether only shardkeep knows how to save and restore this: a marker, or a container with objects in it."""
    return isinstance(obj, _MARKERS) or any(isinstance(each, _MARKERS) or is_stateful(each) for each in _members(obj))


def _names_for(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[int, str]:
    """Name an optimizer's parameters. A name starts with its module's key only if there are several modules."""
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    modules = {
        key: obj for key, obj in state.items() if isinstance(obj, nn.Module) and own & set(map(id, obj.parameters()))
    }
    names: dict[int, str] = {}
    for key in sorted(modules, key=str):
        names |= states.parameter_names(modules[key], f"{key}." if len(modules) > 1 else "")
    return names


def _data_of(obj: Any, state: Mapping[str, Any]) -> Any:
    if isinstance(obj, Optimizer):
        return states.named_state(obj, _names_for(obj, state))
    return current_state(obj) if is_stateful(obj) else obj


def _like(state: Mapping[str, Any], present: Mapping[str, Any], route: Route) -> object:
    is_optimizer = isinstance(state.get(route[0]), Optimizer)
    return dig(present, (route[0], *route[2:3]) if is_optimizer else route)


def _is_model_or_optimizer(found: Found, name: Any) -> bool:
    key = keys.component(name)
    node = found.tree.get(key)
    return found.kind == "distributed" or node == Branch("module") or keys.join(key, "param_groups") in found.tree


def _restore(obj: Any, data: Any, state: Mapping[str, Any], strict: bool) -> bool:
    """Load `data` into `obj`. Return False if `obj` is a plain value, which the caller must replace."""
    if data is obj:  # it was loaded in place
        return True
    if isinstance(obj, nn.Module):
        states.load_module(obj, data, strict)
    elif isinstance(obj, Optimizer):
        states.load_optimizer(obj, data, _names_for(obj, state))
    elif is_stateful(obj):
        load_state(obj, data)
    else:
        return False
    return True
