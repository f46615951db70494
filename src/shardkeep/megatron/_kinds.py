"""Tell the leaves of a sharded state dict apart, whether their classes are ours or a real Megatron's."""

from __future__ import annotations

import functools

TENSOR, OBJECT, FACTORY, LOCAL = "ShardedTensor", "ShardedObject", "ShardedTensorFactory", "LocalNonpersistentObject"
_BASE = "ShardedBase"


@functools.cache
def _kind_of_class(cls: type) -> str | None:
    names = (base.__name__ for base in cls.__mro__ if base.__module__.endswith("dist_checkpointing.mapping"))
    return next((name for name in names if name in (TENSOR, OBJECT, FACTORY, LOCAL, _BASE)), None)


def kind_of(leaf: object) -> str | None:
    """Return the name of a leaf's Megatron class, or None for a leaf of the common state."""
    cls: type = type(leaf)
    return _kind_of_class(cls)


def is_sharded(leaf: object) -> bool:
    return kind_of(leaf) not in (None, LOCAL)
