"""Stands in for `megatron.core.dist_checkpointing`, and needs no Megatron."""

from . import core, dict_utils, mapping, optimizer, serialization, strategies, utils, validation
from .core import check_is_distributed_checkpoint
from .mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from .serialization import (
    load,
    load_common_state_dict,
    load_content_metadata,
    load_plain_tensors,
    load_tensors_metadata,
    remove_sharded_tensors,
    save,
)

__all__ = [
    "LocalNonpersistentObject",
    "ShardedObject",
    "ShardedTensor",
    "check_is_distributed_checkpoint",
    "core",
    "dict_utils",
    "load",
    "load_common_state_dict",
    "load_content_metadata",
    "load_plain_tensors",
    "load_tensors_metadata",
    "mapping",
    "optimizer",
    "remove_sharded_tensors",
    "save",
    "serialization",
    "strategies",
    "utils",
    "validation",
]
