"""Tensors that are not in memory, described in terms of saved tensors.

A `MappedTensor` turns a box of itself into the boxes of saved tensors that hold its elements. Slices, concatenations,
transposes and reshapes nest, so they can express a model's layout in either direction.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from math import prod

import torch

from shardkeep._core.boxes import Box, Shape, flat_boxes, flat_span, whole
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

    def select(self, index: int, axis: int = 0) -> MappedTensor:
        """Return one entry along an axis. This undoes `stack`."""
        return _Selected(self, axis, index)

    def unsqueezed(self, axis: int) -> MappedTensor:
        return _Unsqueezed(self, axis)

    def reshaped(self, shape: Shape) -> MappedTensor:
        """Return the same elements, in row-major order, in another shape."""
        if not self.numel:
            return zeros(self.dtype, shape)
        result: MappedTensor = self
        axis = 0
        while result.shape != shape:  # the axes before `axis` are as they should be
            have, want = result.shape[axis:], shape[axis:]
            if have[:1] == want[:1]:
                axis += 1
            elif have[:1] == (1,):
                result = result.select(0, axis)
            elif want[0] == 1:
                result = result.unsqueezed(axis)
            elif have[0] % want[0]:
                result = _Flattened(result, axis)
            else:
                result = _Unflattened(result, axis, want[0])
        return result

    def cast(self, dtype: str) -> MappedTensor:
        """Return this tensor in another floating-point type. A tensor of any other type stays as it is."""
        return _Cast(dtype, self.shape, [self]) if dtype != self.dtype in FLOATS else self

    def transposed(self, first: int, second: int) -> MappedTensor:
        return _Transposed(self, first, second)

    def padded(self, rows: int) -> MappedTensor:
        """Return this tensor with zeros after its last row, up to `rows` in all."""
        return concatenate([self, zeros(self.dtype, (rows - self.shape[0], *self.shape[1:]))])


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

    def cast(self, dtype: str) -> MappedTensor:
        return SavedTensor(self.key, self.node, dtype)


def zeros(dtype: str, shape: Shape) -> MappedTensor:
    return _Zeros(dtype, shape)


def concatenate(tensors: Sequence[MappedTensor], axis: int = 0) -> MappedTensor:
    first = tensors[0]
    if other := next((each for each in tensors if each.dtype != first.dtype), None):
        raise StateError(
            f"{next(first.saved()).key!r} is {first.dtype} and {next(other.saved()).key!r} is {other.dtype}, but they "
            "become one tensor. Choose a dtype for the conversion."
        )
    if other := next((each for each in tensors if _without(each.shape, axis) != _without(first.shape, axis)), None):
        raise StateError(
            f"The shapes of {next(first.saved()).key!r} and {next(other.saved()).key!r} do not fit together, and they "
            "become one tensor. Is one of its parts missing, or from another model?"
        )
    return first if len(tensors) == 1 else _Concatenated(tensors, axis)


def stack(tensors: Sequence[MappedTensor], axis: int = 0) -> MappedTensor:
    """Join tensors of one shape along a new axis."""
    return concatenate([each.unsqueezed(axis) for each in tensors], axis)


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


class _Cast(MappedTensor):
    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        return self._inputs[0].reads(box, target)


class _Unsqueezed(MappedTensor):
    def __init__(self, inner: MappedTensor, axis: int) -> None:
        super().__init__(inner.dtype, _spliced(inner.shape, axis, 0, 1), [inner])
        self._axis = axis

    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        inner = Box(_without(box.offset, self._axis), _without(box.shape, self._axis))
        return self._inputs[0].reads(inner, target.detach().squeeze(self._axis))


class _Selected(MappedTensor):
    def __init__(self, inner: MappedTensor, axis: int, index: int) -> None:
        super().__init__(inner.dtype, _without(inner.shape, axis), [inner])
        self._axis, self._index = axis, index

    def reads(self, box: Box, target: torch.Tensor) -> Iterable[ReadItem]:
        inner = Box(_spliced(box.offset, self._axis, 0, self._index), _spliced(box.shape, self._axis, 0, 1))
        return self._inputs[0].reads(inner, target.detach().unsqueeze(self._axis))


class _Flattened(MappedTensor):
    """An axis and the next, as one."""

    def __init__(self, inner: MappedTensor, axis: int) -> None:
        self._axis, self._pair = axis, whole(inner.shape[axis : axis + 2])
        super().__init__(inner.dtype, _spliced(inner.shape, axis, 2, self._pair.numel), [inner])

    def reads(self, box: Box, target: torch.Tensor) -> Iterator[ReadItem]:
        axis, at = self._axis, 0
        for part in flat_boxes(self._pair, box.offset[axis], box.offset[axis] + box.shape[axis]):
            inner = Box(_spliced(box.offset, axis, 1, *part.offset), _spliced(box.shape, axis, 1, *part.shape))
            yield from self._inputs[0].reads(inner, target.detach().narrow(axis, at, part.numel).view(inner.shape))
            at += part.numel


class _Unflattened(MappedTensor):
    """An axis as two, of which the first has `size` entries."""

    def __init__(self, inner: MappedTensor, axis: int, size: int) -> None:
        self._axis, self._pair = axis, whole((size, inner.shape[axis] // size))
        super().__init__(inner.dtype, _spliced(inner.shape, axis, 1, *self._pair.shape), [inner])

    def reads(self, box: Box, target: torch.Tensor) -> Iterator[ReadItem]:
        axis, target = self._axis, target.detach()
        part = Box(box.offset[axis : axis + 2], box.shape[axis : axis + 2])
        first, last = flat_span(part, self._pair)
        if last - first == part.numel and target.stride(axis) == target.stride(axis + 1) * part.shape[1]:
            runs = [target.flatten(axis, axis + 1)]
        else:
            runs = list(target.unbind(axis))
        for number, run in enumerate(runs):
            offset = _spliced(box.offset, axis, 2, first + number * self._pair.shape[1])
            yield from self._inputs[0].reads(Box(offset, tuple(run.shape)), run)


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


def _spliced(numbers: Shape, at: int, count: int, *new: int) -> Shape:
    return (*numbers[:at], *new, *numbers[at + count :])


def _without(numbers: Shape, axis: int) -> Shape:
    return _spliced(numbers, axis, 1)
