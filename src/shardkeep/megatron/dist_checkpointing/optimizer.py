"""Shard an optimizer's state as the model's parameters are sharded."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import torch

from shardkeep._support import log
from shardkeep.megatron._kinds import FACTORY, TENSOR, kind_of

from .dict_utils import nested_values
from .mapping import LocalNonpersistentObject, ShardedStateDict, StateDict

__all__ = [
    "KEEP_VARS_HINT",
    "get_optim_param_to_id_map",
    "get_param_id_to_sharded_param_map",
    "make_sharded_optimizer_tensor",
    "optim_state_to_sharding_state",
]


KEEP_VARS_HINT = " Build the model's sharded state dict from state_dict(keep_vars=True), so that it has the parameters."


def get_optim_param_to_id_map(optim_params_iter: Iterable[torch.Tensor]) -> dict[int, int]:
    """From the `id` of each parameter to its first position."""
    positions: dict[int, int] = {}
    for position, parameter in enumerate(optim_params_iter):
        positions.setdefault(id(parameter), position)
    return positions


def get_param_id_to_sharded_param_map(
    model_sharded_state_dict: ShardedStateDict, optim_params_iter: Iterable[torch.Tensor]
) -> dict[int, Any]:
    """From a parameter's position in the optimizer to the shard or factory whose `data` is that very parameter."""
    positions = get_optim_param_to_id_map(optim_params_iter)
    shards = (leaf for leaf in nested_values(model_sharded_state_dict) if kind_of(leaf) in (TENSOR, FACTORY))
    found = {positions[id(shard.data)]: shard for shard in shards if id(shard.data) in positions}
    if not found:
        log.warning("No shard of the model holds one of the optimizer's parameters.%s", KEEP_VARS_HINT)
    return found


def make_sharded_optimizer_tensor(model_param: Any, optim_param: torch.Tensor, prefix: str) -> Any:
    """`optim_param`, sharded as `model_param` is, under the key `<prefix>.<its key>`."""
    key = f"{prefix}.{model_param.key}"
    if kind_of(model_param) == FACTORY:
        return replace(model_param, key=key, data=optim_param)
    assert tuple(optim_param.shape) == tuple(model_param.local_shape), (
        f"{key!r} has the shape {tuple(optim_param.shape)}, but its parameter has {model_param.local_shape}. "
        "List state that is not shaped like its parameter, such as Adam's 'step', in exclude_keys."
    )
    return replace(model_param, key=key, data=optim_param, dtype=optim_param.dtype)


def optim_state_to_sharding_state(
    optim_state_dict: StateDict, id_to_sharded_param_map: dict[int, Any], exclude_keys: Collection[str] = ()
) -> None:
    """Turn an optimizer's `state_dict()` into a sharded one. The optimizer itself is left as it is."""
    state: dict[int, dict[str, Any]] = {}
    for position, slots in optim_state_dict["state"].items():
        state[position] = {}
        for slot, tensor in slots.items():
            if slot in exclude_keys:
                continue
            if position not in id_to_sharded_param_map:
                raise ValueError(f"The optimizer's parameter {position} matches no shard of the model.{KEEP_VARS_HINT}")
            shard = id_to_sharded_param_map[position]
            state[position][slot] = make_sharded_optimizer_tensor(shard, tensor, f"optimizer.state.{slot}")
    optim_state_dict["state"] = state
    optim_state_dict["param_groups"] = [
        {**group, "params": LocalNonpersistentObject(list(group["params"]))}
        for group in optim_state_dict["param_groups"]
    ]
