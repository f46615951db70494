"""Save and load, with Megatron's signatures."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch.distributed as dist

from shardkeep import load as load_state
from shardkeep._support import Path, decode_value, values
from shardkeep.megatron._catalog import Catalog, find_catalog, peek_catalog
from shardkeep.megatron._choosing import sharded_save
from shardkeep.megatron._claims import megatron_errors, side_collective
from shardkeep.megatron._loading import Loading, common_of
from shardkeep.megatron._lowering import register_classes
from shardkeep.megatron._removing import remove_keys

from .core import CheckpointingException
from .mapping import ShardedObject, ShardedStateDict, ShardedTensor, StateDict
from .strategies.async_utils import AsyncRequest, _request_for
from .strategies.base import StrategyAction, get_default_strategy
from .strategies.torch import TorchDistLoadShardedStrategy
from .validation import StrictHandling, parse_strict_flag

__all__ = [
    "get_default_load_sharded_strategy",
    "get_default_save_sharded_strategy",
    "load",
    "load_common_state_dict",
    "load_content_metadata",
    "load_plain_tensors",
    "load_sharded_metadata",
    "load_tensors_metadata",
    "remove_sharded_tensors",
    "save",
]


@megatron_errors()
def save(
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: Path,
    sharded_strategy: object = None,
    common_strategy: object = None,
    validate_access_integrity: bool = True,
    async_sharded_save: bool = False,
    preprocess_common_before_consistancy_check: Callable[[StateDict], StateDict] | None = None,
    content_metadata: dict[str, Any] | None = None,
    *,
    async_strategy: str = "mcore",
    verify_integrity: bool = False,
) -> AsyncRequest | None:
    """Save to a directory that exists on rank 0, and replace any checkpoint there. Every rank calls this.

    Leaves that are not shards are the common state, of which rank 0's is saved. The argument is modified: its
    factories are expanded, and it gains `content_metadata`.

    Args:
        validate_access_integrity: Refuse two main replicas of a shard, and log how the ranks' common states differ.
        async_sharded_save: Return a request. The tensors are copied when it is scheduled.
        async_strategy: For any but "mcore", the queue is not ours, and the tensors are copied at once.
        verify_integrity: Has no effect, since every byte is hashed.
    """
    if common_strategy is not None:
        raise NotImplementedError("The common state is always saved with the rest. Leave common_strategy out.")
    _check_strategy(sharded_strategy, StrategyAction.SAVE_SHARDED)
    if content_metadata is not None:
        sharded_state_dict["content_metadata"] = content_metadata
    preprocess = preprocess_common_before_consistancy_check
    saving = sharded_save(sharded_state_dict, checkpoint_dir, sharded_strategy, validate_access_integrity, preprocess)
    if async_sharded_save:
        return _request_for(saving, at_once=async_strategy != "mcore")
    saving.run()
    return None


@megatron_errors()
def load(
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: Path,
    sharded_strategy: object = None,
    common_strategy: object = None,
    validate_access_integrity: bool = True,
    strict: str | Enum = StrictHandling.ASSUME_OK_UNEXPECTED,
    *,
    verify_integrity: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> Any:
    """Return all of the saved common state, with the template's shards at their paths. Every rank calls this.

    The template's tensors are filled in place, and keep their dtype. With a `return_` mode of `strict`, the result is
    `(state, missing, unexpected)`. Every byte is verified, whatever `verify_integrity` is.
    """
    mode = parse_strict_flag(strict)
    _check_strategy(sharded_strategy, StrategyAction.LOAD_SHARDED)
    loading = Loading(sharded_state_dict, checkpoint_dir, validate_access_integrity, mode, process_group)
    state = loading.read(share_reads=hasattr(sharded_strategy, "parallelization_group") or None)
    return (state, loading.missing, loading.unexpected) if mode.value.startswith("return") else state


def _check_strategy(strategy: object, action: StrategyAction) -> None:
    """Refuse a strategy of the user's own, which would never be called."""
    if isinstance(strategy, tuple):
        get_default_strategy(action, *strategy)
    elif strategy is not None:
        if ".dist_checkpointing.strategies." not in type(strategy).__module__:
            raise CheckpointingException(f"shardkeep does the I/O, so it cannot use a {type(strategy).__name__}.")
        _check_strategy(getattr(strategy, "base_strategy", None), action)


@megatron_errors()
def load_common_state_dict(checkpoint_dir: Path) -> StateDict:
    """Return the saved common state. Any rank may call this by itself."""
    catalog = peek_catalog(checkpoint_dir)
    register_classes()
    if catalog.encoded_common is not None:
        return dict(decode_value(catalog.encoded_common.encode()))
    state = dict.fromkeys(catalog.common)
    load_state(state, checkpoint_dir, collective=False)
    return common_of(catalog, state)


def load_content_metadata(
    checkpoint_dir: Path | None = None, *, preloaded_state_dict: StateDict | None = None
) -> dict[str, Any] | None:
    if preloaded_state_dict is None:
        if checkpoint_dir is None:
            raise ValueError("Give checkpoint_dir or preloaded_state_dict.")
        preloaded_state_dict = load_common_state_dict(checkpoint_dir)
    return preloaded_state_dict.get("content_metadata")


@megatron_errors()
def load_tensors_metadata(checkpoint_dir: Path, sharded_strategy: object = None) -> dict[str, ShardedTensor]:
    """Each saved tensor, as one shard that has no data and covers all of it."""
    return _whole_tensors(peek_catalog(checkpoint_dir))


@megatron_errors()
def load_sharded_metadata(
    checkpoint_dir: Path, sharded_strategy: object = None, common_strategy: object = None
) -> dict[str, ShardedTensor | ShardedObject]:
    """As `load_tensors_metadata`, and each saved object under its unique key."""
    catalog = peek_catalog(checkpoint_dir)
    return {**_whole_tensors(catalog), **{name: ShardedObject.empty_from_unique_key(name) for name in catalog.objects}}


def _whole_tensors(catalog: Catalog) -> dict[str, ShardedTensor]:
    tensors = {}
    for key, node in catalog.tensors.items():
        shape, axes = node.shape, len(node.shape)
        tensors[key] = ShardedTensor(key, None, values.DTYPES[node.dtype], shape, shape, (0,) * axes, (1,) * axes)
    return tensors


@megatron_errors()
def load_plain_tensors(checkpoint_dir: Path) -> StateDict:
    """Each tensor, whole, under its key, beside the common state. Every rank calls this."""
    with side_collective("Megatron load") as call:
        catalog = find_catalog(call, checkpoint_dir)
    state = dict.fromkeys([*catalog.common, *catalog.tensors])
    register_classes()
    load_state(state, checkpoint_dir)
    return common_of(catalog, state) | {key: state[key] for key in catalog.tensors}


@megatron_errors()
def remove_sharded_tensors(checkpoint_dir: Path, key_prefix: str) -> None:
    """Replace the checkpoint by one without the shards whose keys start with `key_prefix`. One rank calls this."""
    remove_keys(peek_catalog(checkpoint_dir), checkpoint_dir, key_prefix)


def get_default_save_sharded_strategy(backend: str = "torch_dist", version: int = 1) -> Any:
    return get_default_strategy(StrategyAction.SAVE_SHARDED, backend, version)


def get_default_load_sharded_strategy(checkpoint_dir: Path) -> TorchDistLoadShardedStrategy:
    return TorchDistLoadShardedStrategy()
