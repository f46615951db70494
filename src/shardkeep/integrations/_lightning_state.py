"""Convert between Lightning's checkpoints, plain dicts that hooks may edit, and states that shardkeep reshards."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from shardkeep import StateError
from shardkeep._support import internals, local_optimizer, plain_name, some, unwrapped

#: The name of each parameter, by its `id`.
Names = Mapping[int, str]


class Weights(nn.Module):
    """A module's `state_dict()`, perhaps edited, to be saved as a module is: its buffers may differ by rank."""

    def __init__(self, entries: Mapping[str, Any], module: nn.Module) -> None:
        super().__init__()
        learned = {plain_name(name) for name, _ in module.named_parameters(remove_duplicate=False)}
        self.entries = dict(entries)
        self.others = [name for name in entries if plain_name(name) not in learned]

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return self.entries

    def named_buffers(self, *_: object, **__: object) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self.entries[name]) for name in self.others)


class Own:
    """Data to be saved as an object's state is: once if the ranks agree, and whole for each rank if they do not."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def state_dict(self) -> Any:
        return self.data

    def load_state_dict(self, data: Any) -> None:
        self.data = data


def parameter_names(module: nn.Module, prefix: str = "") -> dict[int, str]:
    return {id(parameter): prefix + plain_name(name) for name, parameter in module.named_parameters()}


def sharded_weights(module: nn.Module) -> dict[Any, DTensor]:
    return {plain_name(name): value for name, value in module.state_dict().items() if isinstance(value, DTensor)}


def labelled_groups(optimizer: Any, names: Names) -> list[dict[Any, torch.Tensor]]:
    """Each group's parameters by name. One that no module names has its position, as in torch's own form."""
    positions = iter(range(sum(len(group["params"]) for group in optimizer.param_groups)))
    return [{names.get(id(p), next(positions)): p for p in group["params"]} for group in optimizer.param_groups]


def named_state(optimizer: Any, names: Names) -> dict[str, Any]:
    """This rank's part of `state_dict()`, with names for positions. torch's `load_state_dict` takes that as well."""
    optimizer = unwrapped(optimizer)
    local = local_optimizer(optimizer)
    packed: dict[str, Any] = local.state_dict()
    if not _has_groups(packed, local):
        return packed
    groups = labelled_groups(optimizer, names)
    labels = {id(parameter): label for group in groups for label, parameter in group.items()}
    label_of = {
        number: labels[id(parameter)]
        for group, numbered in zip(local.param_groups, packed["param_groups"], strict=True)
        for parameter, number in zip(group["params"], numbered["params"], strict=True)
    }
    # Under ZeRO, the inner groups have only this rank's parameters, and the last step's options.
    options = packed["param_groups"] if local is optimizer else optimizer.param_groups
    return packed | {
        "state": {label_of.get(number, number): slots for number, slots in packed["state"].items()},
        "param_groups": [{**given, "params": list(group)} for given, group in zip(options, groups, strict=True)],
    }


def load_optimizer(optimizer: Any, saved: dict[str, Any], names: Names) -> None:
    """Load optimizer state that is keyed by name or by position, with sharded tensors or whole ones."""
    optimizer = unwrapped(optimizer)
    if not _has_groups(saved, optimizer):
        optimizer.load_state_dict(saved)  # a form of its own, or other groups, which it refuses
        return
    groups = labelled_groups(optimizer, names)
    known = {label for group in groups for label in group if isinstance(label, str)}
    slots = dict(saved.get("state", {}))
    state, packed, number = {}, [], 0
    for group, given in zip(groups, saved["param_groups"], strict=True):
        order = list(group) if set(group) == set(given["params"]) else given["params"]
        if moved := [old for old, new in zip(order, group, strict=True) if old != new and old in known]:
            raise StateError(
                f"The optimizer has {some(map(repr, moved))} in another group or place than when it was saved. Group "
                "the parameters as before."
            )
        packed.append({**given, "params": list(range(number, number + len(group)))})
        if "param_names" in given:
            packed[-1]["param_names"] = list(
                map(dict(zip(given["params"], given["param_names"], strict=True)).get, order)
            )
        for label, parameter in zip(order, group.values(), strict=True):
            if found := slots.pop(label, None):
                state[number] = {
                    k: each if k == "step" else _sharded_like(parameter, each) for k, each in found.items()
                }
            number += 1
    optimizer.load_state_dict(saved | {"state": slots | state, "param_groups": packed})


def as_named_in(module: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Saved weights under the names that the module has for them with its present wrappers."""
    present = module.state_dict()
    own = {plain_name(name): name for name in present}
    weights = OrderedDict((own.get(plain_name(name), name), value) for name, value in saved.items())
    for source in (present, saved):  # the modules' versions: those saved, if it is a file of Lightning's
        internals.copy_metadata(source, weights)
    return weights


def load_module(module: nn.Module, saved: Mapping[str, Any], strict: bool) -> None:
    weights, present = as_named_in(module, saved), module.state_dict()
    for name in weights:
        weights[name] = _sharded_like(present.get(name), weights[name])
    module.load_state_dict(weights, strict=strict)


def _sharded_like(model: object, value: Any) -> Any:
    """This rank's shard of a whole tensor, if `model` is sharded. Every rank has the whole, so nothing is sent."""
    if not isinstance(model, DTensor) or type(value) not in (torch.Tensor, nn.Parameter) or value.shape != model.shape:
        return value
    shard = distribute_tensor(value.detach(), model.device_mesh, model.placements, src_data_rank=None)
    return shard.clone()  # or it may keep the whole alive


def _has_groups(packed: Any, optimizer: Any) -> bool:
    def sizes(groups: Iterable[Any]) -> list[int]:
        return [len(group["params"]) for group in groups]

    try:
        return sizes(packed["param_groups"]) == sizes(optimizer.param_groups)
    except (KeyError, TypeError):
        return False
