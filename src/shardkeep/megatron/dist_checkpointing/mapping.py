"""The classes that say where a rank's data lies in the whole."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardkeep.megatron._kinds import FACTORY, kind_of

from .core import CheckpointingException
from .dict_utils import dict_list_map_inplace

__all__ = [
    "CommonStateDict",
    "LocalNonpersistentObject",
    "ReplicaId",
    "ShardedBase",
    "ShardedObject",
    "ShardedStateDict",
    "ShardedTensor",
    "ShardedTensorFactory",
    "StateDict",
    "apply_factories",
    "apply_factory_merges",
    "is_main_replica",
]


StateDict = dict[str, Any]
CommonStateDict = dict[str, Any]
ShardedStateDict = dict[str, Any]
ReplicaId = int | tuple[int, ...]


class ShardedBase(ABC):
    key: str
    data: Any
    replica_id: ReplicaId

    @abstractmethod
    def validate_metadata_integrity(self) -> None:
        """Raise `CheckpointingException` if the fields contradict each other."""

    @abstractmethod
    def without_data(self) -> ShardedBase:
        """A copy whose `data` is None."""


@dataclass
class ShardedTensor(ShardedBase):
    """A rank's block of a global tensor.

    Attributes:
        key: The name of the global tensor in the checkpoint.
        data: The block, or with `flattened_range` a 1-D slice of it. In a template, None allocates on the CPU.
        global_offset: The index of the block's first element.
        axis_fragmentations: The number of blocks along each axis, or None if their sizes differ.
        replica_id: Of the ranks that hold this block, the one with 0, or with all zeros, saves it.
        prepend_axis_num: How many leading axes of the global tensor the block lacks.
        allow_shape_mismatch: Load from another global shape: cut off what is too much, and fill the rest with zeros.
        flattened_range: The elements of the block, in row-major order, that `data` holds.
    """

    key: str
    data: torch.Tensor | None = field(repr=False)
    dtype: torch.dtype
    local_shape: tuple[int, ...]
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    axis_fragmentations: tuple[int, ...] | None
    replica_id: ReplicaId = 0
    prepend_axis_num: int = 0
    allow_shape_mismatch: bool = False
    flattened_range: slice | None = None

    def __post_init__(self) -> None:
        self.validate_metadata_integrity()

    def validate_metadata_integrity(self) -> None:
        if fault := self._fault():
            raise CheckpointingException(f"The ShardedTensor {self.key!r} {fault}.")

    def _fault(self) -> str | None:
        data, flat = self.data, self.flattened_range
        if flat is not None and flat.step is not None:
            return f"has the flattened_range {flat}, which must have no step"
        if data is not None and data.dtype != self.dtype:
            return f"declares {self.dtype}, but its data is {data.dtype}"
        if data is not None and tuple(data.shape) != self._data_shape():
            return f"declares data of shape {self._data_shape()}, but has {tuple(data.shape)}"
        if not len(self.global_shape) == len(self.global_offset) == len(self.local_shape) + self.prepend_axis_num:
            return (
                f"has the global shape {self.global_shape}, the offset {self.global_offset}, and the local shape "
                f"{self.local_shape} after {self.prepend_axis_num} prepended axes: the numbers of axes differ"
            )
        if self.has_regular_grid:
            for at, size in zip(self.global_offset[self.prepend_axis_num :], self.local_shape, strict=True):
                if at % size if size else at:
                    return (
                        f"has the offset {self.global_offset}, which is no multiple of its local shape "
                        f"{self.local_shape}. For blocks of different sizes, pass axis_fragmentations=None"
                    )
        return None

    def _data_shape(self) -> tuple[int, ...]:
        flat = self.flattened_range
        return tuple(self.local_shape) if flat is None else (len(range(math.prod(self.local_shape))[flat]),)

    @property
    def has_regular_grid(self) -> bool:
        return self.axis_fragmentations is not None

    def global_slice(self) -> tuple[int | slice, ...]:
        """The index that picks this block from the global tensor."""
        lead = self.prepend_axis_num
        spans = zip(self.global_offset[lead:], self.local_shape, strict=True)
        return (*self.global_offset[:lead], *(slice(at, at + size) for at, size in spans))

    def local_chunk_offset_in_global(self) -> tuple[int, ...]:
        """The block's position in the grid, counted in blocks."""
        sizes = (1,) * self.prepend_axis_num + tuple(self.local_shape)
        return tuple(at // size if size else 0 for at, size in zip(self.global_offset, sizes, strict=True))

    def without_data(self) -> ShardedTensor:
        return replace(self, data=None)

    @classmethod
    def from_rank_offsets(
        cls,
        key: str,
        data: torch.Tensor,
        *rank_offsets: tuple[int, int, int],
        replica_id: ReplicaId = 0,
        prepend_axis_num: int = 0,
        flattened_range: None = None,
        **init_kwargs: Any,
    ) -> ShardedTensor:
        """A block of a regular grid. Each offset is `(axis, index, parts)`, and axes count the prepended ones."""
        if flattened_range is not None:
            raise ValueError(f"{key!r} has a flattened_range, so make it with from_rank_offsets_flat.")
        block = (1,) * prepend_axis_num + tuple(data.shape)
        indices, grid = [0] * len(block), [1] * len(block)
        for axis, index, parts in rank_offsets:
            if not (0 <= axis < len(block) and 0 <= index < parts):
                raise CheckpointingException(
                    f"{key!r} has {len(block)} axes, and cannot be part {index} of {parts} along axis {axis}."
                )
            indices[axis], grid[axis] = index, parts
        shape, offset = (tuple(n * size for n, size in zip(ns, block, strict=True)) for ns in (grid, indices))
        local = tuple(data.shape)
        return cls(
            key, data, data.dtype, local, shape, offset, tuple(grid), replica_id, prepend_axis_num, **init_kwargs
        )

    @classmethod
    def from_rank_offsets_flat(
        cls,
        key: str,
        data: torch.Tensor,
        non_flat_local_shape: tuple[int, ...],
        *args: tuple[int, int, int],
        flattened_range: slice | None = None,
        **kwargs: Any,
    ) -> ShardedTensor:
        """As `from_rank_offsets`, for 1-D data that is a range of a block of shape `non_flat_local_shape`."""
        if flattened_range is None:
            raise CheckpointingException(f"{key!r} has no flattened_range, so make it with from_rank_offsets.")
        block = torch.empty(non_flat_local_shape, dtype=data.dtype, device="meta")
        return replace(cls.from_rank_offsets(key, block, *args, **kwargs), data=data, flattened_range=flattened_range)

    def init_data(self, device: str | torch.device, init_fn: Callable[..., torch.Tensor] = torch.empty) -> None:
        """Allocate `data`, unless it is there."""
        if self.data is None:
            self.data = init_fn(self._data_shape(), dtype=self.dtype, device=device)

    def narrow(self, dim: int, start: int, length: int) -> list[ShardedTensor]:
        """Shards of the global tensor that results when every block is narrowed alike along its axis `dim`."""
        axis, size = dim + self.prepend_axis_num, self.local_shape[dim]
        assert size and self.global_shape[axis] % size == 0 and self.global_offset[axis] % size == 0, (
            f"{self.key!r} can be narrowed only along an axis that is cut into equal blocks."
        )

        def scaled(numbers: tuple[int, ...], at: int) -> tuple[int, ...]:
            return (*numbers[:at], numbers[at] // size * length, *numbers[at + 1 :])

        narrowed = replace(
            self,
            data=None,
            local_shape=scaled(self.local_shape, dim),
            global_shape=scaled(self.global_shape, axis),
            global_offset=scaled(self.global_offset, axis),
        )
        data, flat = self.data, self.flattened_range
        if flat is None:
            return [replace(narrowed, data=None if data is None else data.narrow(dim, start, length))]
        # Each index of the axes before `dim` keeps one run of elements.
        step = math.prod(self.local_shape[dim + 1 :])
        shards = []
        for row in range(math.prod(self.local_shape[:dim])):
            run = (row * size + start) * step
            first, last = max(run, flat.start), min(run + length * step, flat.stop)
            if first < last:
                shift = row * length * step - run
                piece = None if data is None else data[first - flat.start : last - flat.start]
                shards.append(replace(narrowed, data=piece, flattened_range=slice(first + shift, last + shift)))
        return shards


def is_main_replica(replica_id: ReplicaId) -> bool:
    return replica_id == 0 if isinstance(replica_id, int) else not any(replica_id)


class LocalNonpersistentObject:
    """A leaf that is not saved. A load returns the template's `obj` at its path."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def unwrap(self) -> Any:
        return self.obj


@dataclass
class ShardedObject(ShardedBase):
    """One cell of a grid of Python values. It loads only into the same cell of the same grid."""

    key: str
    data: Any
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    replica_id: ReplicaId = 0

    def __post_init__(self) -> None:
        self.validate_metadata_integrity()

    def validate_metadata_integrity(self) -> None:
        if len(self.global_shape) != len(self.global_offset):
            raise CheckpointingException(
                f"The ShardedObject {self.key!r} has the global shape {self.global_shape} and the offset "
                f"{self.global_offset}: the numbers of axes differ."
            )

    def without_data(self) -> ShardedObject:
        return replace(self, data=None)

    @property
    def unique_key(self) -> str:
        """The cell's name in a checkpoint."""
        offset, shape = (".".join(map(str, numbers)) for numbers in (self.global_offset, self.global_shape))
        return f"{self.key}/shard_{offset}_{shape}"

    @classmethod
    def empty_from_unique_key(cls, unique_key: str, replica_id: ReplicaId = 0) -> ShardedObject:
        key, _, cell = unique_key.rpartition("/shard_")
        offset, shape = (tuple(int(n) for n in numbers.split(".") if n) for numbers in cell.split("_"))
        return cls(key, None, shape, offset, replica_id)


@dataclass
class ShardedTensorFactory(ShardedBase):
    """A tensor that is stored in another form: `build_fn` makes its shards, and `merge_fn` undoes that after a load."""

    key: str
    data: Any
    build_fn: Callable[[str, Any, ReplicaId, slice | None], Any]
    merge_fn: Callable[[Any], Any]
    replica_id: ReplicaId = 0
    flattened_range: slice | None = None

    def build(self) -> Any:
        return self.build_fn(self.key, self.data, self.replica_id, self.flattened_range)

    def validate_metadata_integrity(self) -> None:
        """The shards that a factory builds check themselves."""

    def without_data(self) -> ShardedTensorFactory:
        return replace(self, data=None)


def apply_factories(sharded_state_dict: ShardedStateDict) -> None:
    """Replace each factory with what it builds."""
    dict_list_map_inplace(lambda leaf: leaf.build() if kind_of(leaf) == FACTORY else leaf, sharded_state_dict)


def apply_factory_merges(x1: Any, x2: Any, key: tuple[Any, ...] = ()) -> Any:
    """Replace each subtree of the loaded `x1` with what the factory at its place in `x2` merges it into."""
    if kind_of(x2) == FACTORY:
        return x2.merge_fn(x1)
    if isinstance(x1, list) and isinstance(x2, list) and len(x1) == len(x2):
        x2 = dict(enumerate(x2))
    if not (isinstance(x1, dict | list) and isinstance(x2, dict)):
        raise ValueError(f"At {key}, the loaded {type(x1).__name__} does not fit the factories' {type(x2).__name__}.")
    for name, factories in x2.items():
        if name not in (x1 if isinstance(x1, dict) else range(len(x1))):
            raise ValueError(f"Nothing was loaded for the factory at {(*key, name)}.")
        x1[name] = apply_factory_merges(x1[name], factories, (*key, name))
    return x1
