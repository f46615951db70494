"""Tensors that are not in memory, described in terms of saved tensors.

A `MappedTensor` turns a box of itself into the boxes of saved tensors that hold its elements. Slices, concatenations
and transposes nest, so they can express a model's layout in either direction.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from math import prod

import torch

from shardkeep._core.boxes import Box, Shape, whole
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.tree import Tensor
from shardkeep._errors import StateError
from shardkeep._io.tensor_reads import ReadItem

#: The types that `dtype=` takes and changes. Those of 8 bits come with scales, and mean nothing when cast alone.
FLOATS = ("float16", "bfloat16", "float32", "float64")


class MappedTensor(ABC):
    numpy = False

    def __init__(self, dtype: str, shape: Shape, inputs: Sequence[MappedTensor] = ()) -> None:
        self.dtype, self.shape, self._inputs = dtype, shape, inputs

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEMSIZE[self.dtype]

    @abstractmethod
    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        """Return the reads that put a non-empty `box` into `target`, which has its shape. Padding is zeroed at once."""

    def saved(self) -> Iterator[SavedTensor]:
        """Yield the saved tensors that this one is made of."""
        for each in self._inputs:
            yield from each.saved()

    def sliced(self, box: Box) -> MappedTensor:
        return self if box.shape == self.shape else _Slice(self, box)

    def narrow(self, axis: int, start: int, stop: int) -> MappedTensor:
        return self.sliced(_with_range(whole(self.shape), axis, start, stop))

    def select(self, index: int) -> MappedTensor:
        """Return one entry along the first axis. This undoes `stack`."""
        return _Selected(self, index)

    def transposed(self, first: int, second: int) -> MappedTensor:
        return _Transposed(self, first, second)

    def padded(self, rows: int) -> MappedTensor:
        """Return this tensor with zeros after its last row, up to `rows` in all."""
        return concatenate([self, _Zeros(self.dtype, (rows - self.shape[0], *self.shape[1:]))])


class SavedTensor(MappedTensor):
    """A tensor of the checkpoint, perhaps cast to another floating-point type. Tied tensors compare equal."""

    def __init__(self, key: str, node: Tensor, cast_to: str | None = None) -> None:
        self.key, self.node, self.shape = key, node, node.shape
        self.dtype = cast_to if cast_to and node.dtype in FLOATS else node.dtype
        self.numpy = node.numpy and self.dtype != "bfloat16"  # which NumPy lacks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SavedTensor) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.key, self.node.rank))

    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        return (ReadItem(self.key, self.node, box, target),)

    def saved(self) -> Iterator[SavedTensor]:
        yield self


def concatenate(tensors: Sequence[MappedTensor], axis: int = 0) -> MappedTensor:
    first = tensors[0]
    if other := next((each for each in tensors if each.dtype != first.dtype), None):
        raise StateError(
            f"{next(first.saved()).key!r} is {first.dtype} and {next(other.saved()).key!r} is {other.dtype}, but they "
            "become one tensor. Choose a dtype for the conversion."
        )
    return first if len(tensors) == 1 else _Concatenated(tensors, axis)


def stack(tensors: Sequence[MappedTensor]) -> MappedTensor:
    """Join tensors of one shape along a new first axis."""
    return concatenate([_Unsqueezed(each.dtype, (1, *each.shape), [each]) for each in tensors])


class _Slice(MappedTensor):
    def __init__(self, inner: MappedTensor, box: Box) -> None:
        super().__init__(inner.dtype, box.shape, [inner])
        self._offset = box.offset

    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        return self._inputs[0].reads(Box(tuple(map(int.__add__, box.offset, self._offset)), box.shape), target)


class _Concatenated(MappedTensor):
    def __init__(self, tensors: Sequence[MappedTensor], axis: int) -> None:
        self._axis, self._ends = axis, list(accumulate(each.shape[axis] for each in tensors))
        shape = _with_range(whole(tensors[0].shape), axis, 0, self._ends[-1]).shape
        super().__init__(tensors[0].dtype, shape, tensors)

    def reads(self, box: Box, target: torch.Tensor) -> Iterator[ReadItem]:
        axis = self._axis
        at, stop = box.offset[axis], box.offset[axis] + box.shape[axis]
        while at < stop:
            index = bisect_right(self._ends, at)
            part, end = self._inputs[index], min(stop, self._ends[index])
            base = self._ends[index] - part.shape[axis]
            view = target.detach().narrow(axis, at - box.offset[axis], end - at)
            yield from part.reads(_with_range(box, axis, at - base, end - base), view)
            at = end


class _Unsqueezed(MappedTensor):
    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        return self._inputs[0].reads(Box(box.offset[1:], box.shape[1:]), target.detach()[0])


class _Selected(MappedTensor):
    def __init__(self, inner: MappedTensor, index: int) -> None:
        super().__init__(inner.dtype, inner.shape[1:], [inner])
        self._index = index

    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        return self._inputs[0].reads(Box((self._index, *box.offset), (1, *box.shape)), target.detach()[None])


class _Transposed(MappedTensor):
    def __init__(self, inner: MappedTensor, first: int, second: int) -> None:
        self._axes = first, second
        super().__init__(inner.dtype, self._swapped(inner.shape), [inner])

    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        return self._inputs[0].reads(Box(*map(self._swapped, box)), target.detach().transpose(*self._axes))

    def _swapped(self, numbers: Shape) -> Shape:
        swapped, (first, second) = list(numbers), self._axes
        swapped[first], swapped[second] = numbers[second], numbers[first]
        return tuple(swapped)


class _Zeros(MappedTensor):
    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        target.detach().zero_()
        return ()


def _with_range(box: Box, axis: int, start: int, stop: int) -> Box:
    offset, shape = list(box.offset), list(box.shape)
    offset[axis], shape[axis] = start, stop - start
    return Box(tuple(offset), tuple(shape))
