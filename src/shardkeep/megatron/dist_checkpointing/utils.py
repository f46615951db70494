"""Split a sharded state dict by kind of leaf, and edit the keys of its shards."""

from __future__ import annotations

from typing import Any

from shardkeep.megatron._kinds import FACTORY, LOCAL, TENSOR, is_sharded, kind_of

from .dict_utils import extract_matching_values, nested_values
from .mapping import ShardedStateDict

__all__ = [
    "add_prefix_for_sharding",
    "apply_prefix_mapping",
    "extract_nonpersistent",
    "extract_sharded_base",
    "extract_sharded_tensors",
    "extract_sharded_tensors_and_factories",
    "replace_prefix_for_sharding",
]


def extract_sharded_tensors(sharded_state_dict: ShardedStateDict) -> tuple[Any, Any]:
    return extract_matching_values(sharded_state_dict, lambda leaf: kind_of(leaf) == TENSOR)


def extract_sharded_tensors_and_factories(sharded_state_dict: ShardedStateDict) -> tuple[Any, Any]:
    return extract_matching_values(sharded_state_dict, lambda leaf: kind_of(leaf) in (TENSOR, FACTORY))


def extract_sharded_base(sharded_state_dict: ShardedStateDict) -> tuple[Any, Any]:
    return extract_matching_values(sharded_state_dict, is_sharded)


def extract_nonpersistent(sharded_state_dict: ShardedStateDict) -> tuple[Any, Any]:
    return extract_matching_values(sharded_state_dict, lambda leaf: kind_of(leaf) == LOCAL)


def add_prefix_for_sharding(sharded_state_dict: ShardedStateDict, prefix: str) -> None:
    apply_prefix_mapping(sharded_state_dict, {"": prefix})


def replace_prefix_for_sharding(sharded_state_dict: ShardedStateDict, old_prefix: str, new_prefix: str) -> None:
    """Replace the prefix of each shard's key. Every key must start with `old_prefix`."""
    for shard in filter(is_sharded, nested_values(sharded_state_dict)):
        if not shard.key.startswith(old_prefix):
            raise ValueError(f"The key {shard.key!r} does not start with {old_prefix!r}.")
    apply_prefix_mapping(sharded_state_dict, {old_prefix: new_prefix})


def apply_prefix_mapping(sharded_state_dict: ShardedStateDict, prefix_map: dict[str, str]) -> None:
    """In each shard's key, replace the first of the prefixes that it has."""
    for shard in filter(is_sharded, nested_values(sharded_state_dict)):
        old = next(filter(shard.key.startswith, prefix_map), None)
        if old is not None:
            shard.key = prefix_map[old] + shard.key.removeprefix(old)
