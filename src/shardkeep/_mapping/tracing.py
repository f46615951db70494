"""Run code that rearranges tensors on mapped tensors, which hold no data, and get its results as mapped tensors.

This is how the conversions that transformers has for each model type become mappings, with no table of our own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import torch

from shardkeep._errors import StateError
from shardkeep._io.torch_dtypes import DTYPE_NAMES, DTYPES
from shardkeep._mapping.mapped_tensors import FLOATS, MappedTensor, concatenate, stack, zeros
from shardkeep._torch_internals import tensor_without_data


class Inexpressible(StateError):
    """An operation that does more than move elements. Its message is the operation's name."""


class Traced(torch.Tensor):
    """A mapped tensor in the guise of a contiguous torch tensor."""

    mapped: MappedTensor

    def __new__(cls, mapped: MappedTensor) -> Traced:
        traced: Traced = tensor_without_data(cls, mapped.shape, DTYPES[mapped.dtype])
        traced.mapped = mapped
        return traced

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Traced({self.mapped.dtype}, {list(self.mapped.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name not in _OPERATIONS:
            raise Inexpressible(name)
        first, *rest = args
        is_list = isinstance(first, list | tuple)
        if not all(isinstance(each, Traced) for each in (first if is_list else [first])):
            raise Inexpressible(name)
        result = _OPERATIONS[name]([each.mapped for each in first] if is_list else first.mapped, *rest, **kwargs or {})
        return list(map(Traced, result)) if isinstance(result, list) else Traced(result)


def _same(tensor: MappedTensor, **_: object) -> MappedTensor:
    return tensor


def _cast(tensor: MappedTensor, dtype: torch.dtype | None = None, **_: object) -> MappedTensor:
    name = DTYPE_NAMES[dtype] if dtype else tensor.dtype
    if name != tensor.dtype and not (name in FLOATS and tensor.dtype in FLOATS):
        raise Inexpressible(f"a cast from {tensor.dtype} to {name}")
    return tensor  # a read casts to the type of whatever receives it


def _view(tensor: MappedTensor, shape: Sequence[int]) -> MappedTensor:
    if not isinstance(shape, Sequence):
        raise Inexpressible("a view as another dtype")
    known = prod(size for size in shape if size != -1)
    sizes = tuple(tensor.numel // max(1, known) if size == -1 else size for size in shape)
    if prod(sizes) != tensor.numel:
        raise ValueError(f"the shape {list(tensor.shape)} cannot be viewed as {list(shape)}")
    return tensor.reshaped(sizes)


def _squeeze(tensor: MappedTensor, axes: int | Sequence[int] | None = None) -> MappedTensor:
    count = len(tensor.shape)
    chosen = range(count) if axes is None else {axis % count for axis in ([axes] if isinstance(axes, int) else axes)}
    return tensor.reshaped(tuple(size for axis, size in enumerate(tensor.shape) if size != 1 or axis not in chosen))


def _slice(
    tensor: MappedTensor, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> MappedTensor:
    axis %= len(tensor.shape)
    chosen = range(tensor.shape[axis])[start:stop:step]
    if step != 1 and chosen:
        return concatenate([tensor.narrow(axis, index, index + 1) for index in chosen], axis)
    return tensor.narrow(axis, chosen.start, chosen.start + len(chosen))


def _select(tensor: MappedTensor, axis: int, index: int) -> MappedTensor:
    return tensor.select(range(tensor.shape[axis])[index], axis % len(tensor.shape))


def _index(tensor: MappedTensor, indexes: Sequence[torch.Tensor | None]) -> MappedTensor:
    *others, chosen = indexes
    if any(each is not None for each in others) or type(chosen) is not torch.Tensor:
        raise Inexpressible("index")
    if chosen.ndim != 1 or chosen.dtype != torch.int64:
        raise Inexpressible("index")
    return stack([_select(tensor, len(others), index) for index in chosen.tolist()], len(others))


def _split_with_sizes(tensor: MappedTensor, sizes: Sequence[int], axis: int = 0) -> list[MappedTensor]:
    if sum(sizes) != tensor.shape[axis]:
        raise ValueError(f"an axis of {tensor.shape[axis]} cannot be split into {list(sizes)}")
    return [_slice(tensor, axis, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _split(tensor: MappedTensor, size: int, axis: int = 0) -> list[MappedTensor]:
    return [_slice(tensor, axis, start, start + size) for start in range(0, tensor.shape[axis], size)]


def _transpose(tensor: MappedTensor, first: int, second: int) -> MappedTensor:
    axes = range(len(tensor.shape))
    return tensor.transposed(axes[first], axes[second])


def _permute(tensor: MappedTensor, axes: Sequence[int]) -> MappedTensor:
    order = list(range(len(axes)))
    for position, axis in enumerate(axes):
        if (found := order.index(axis % len(axes))) != position:
            tensor = tensor.transposed(position, found)
            order[position], order[found] = order[found], order[position]
    return tensor


#: By the names of ATen's operations, to which torch reduces `chunk`, `reshape`, `flatten`, indexing and the like.
_OPERATIONS: dict[str, Callable[..., MappedTensor | list[MappedTensor]]] = {
    "_to_copy": _cast,
    "_unsafe_view": _view,
    "alias": _same,
    "cat": lambda tensors, axis=0: concatenate(tensors, axis % len(tensors[0].shape)),
    "clone": _same,
    "detach": _same,
    "index": _index,
    "new_zeros": lambda tensor, shape, **_: zeros(tensor.dtype, tuple(shape)),
    "permute": _permute,
    "select": _select,
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "stack": lambda tensors, axis=0: stack(tensors, axis % (len(tensors[0].shape) + 1)),
    "t": lambda tensor: _transpose(tensor, 0, -1),
    "transpose": _transpose,
    "unbind": lambda tensor, axis=0: [_select(tensor, axis, index) for index in range(tensor.shape[axis])],
    "unsqueeze": lambda tensor, axis: tensor.unsqueezed(axis % (len(tensor.shape) + 1)),
    "view": _view,
}
