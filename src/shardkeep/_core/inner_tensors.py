"""Where the inner tensors of a tensor subclass lie, when a rank holds one box of it.

If a class is known to quantize in blocks, each inner tensor is a box of a global one, and any layout that keeps the
blocks whole can load it. An unknown class may order its bytes in any way. Its shards' inner tensors are stacked along
a new first axis, and only shards of the same shape can load them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from shardkeep._core.boxes import Box, Shape, flat_span, whole

_BLOCKWISE = re.compile(
    r"torchao\..*:(OptimState(8bit|4bit|Fp8)|Float8Tensor|Int8Tensor|IntxUnpackedToInt8Tensor"
    r"|Int8QuantizedTrainingLinearWeight)|transformer_engine\..*:Float8Tensor"
)
#: Inner tensors of those classes that are the same in every shard: a table, one scale for all, and activations' scales.
_SHARED = re.compile(r"qmap|_scale_inv|act_.*")


class InnerLayout(NamedTuple):
    """The global shape of each inner tensor. `shard` is the shape of the shards whose inner tensors are stacked."""

    shape: Shape
    inner: dict[str, Shape]
    shard: Shape | None = None

    @classmethod
    def of(cls, class_name: str, shape: Shape, box: Box, local: Mapping[str, Shape]) -> InnerLayout | None:
        """Return the layout in which the shard `box` has inner tensors of the `local` shapes, if there is one."""
        if box.shape == shape:
            return cls(shape, dict(local))
        if not box.numel:
            return None
        if _BLOCKWISE.fullmatch(class_name) or all(each == box.shape for each in local.values()):
            layout = cls(shape, {name: _grown(name, each, box.shape, shape) for name, each in local.items()})
            if (boxes := layout.boxes(box)) is not None and all(boxes[name].shape == local[name] for name in local):
                return layout
        stacked = cls(shape, {name: (prod(shape) // box.numel, *each) for name, each in local.items()}, box.shape)
        return None if stacked.boxes(box) is None else stacked

    def boxes(self, box: Box) -> dict[str, Box] | None:
        """Return the box of each inner tensor that goes with a shard, or None if that shard would cut a block."""
        if self.shard is None:
            found = {name: _part(name, each, box, self.shape) for name, each in self.inner.items()}
            return None if None in found.values() else {name: each for name, each in found.items() if each}
        if box.shape != self.shard or not box.numel:
            return None
        index = 0
        for at, step, size in zip(*box, self.shape, strict=True):
            if at % step or size % step:
                return None
            index = index * (size // step) + at // step
        return {name: Box((index, *whole(each[1:]).offset), (1, *each[1:])) for name, each in self.inner.items()}

    def local_shape(self, box: Box) -> Shape:
        """Return the shape that a shard itself gives to one of `boxes`."""
        return box.shape if self.shard is None else box.shape[1:]


def _is_shared(name: str, inner: Shape) -> bool:
    return not inner or bool(_SHARED.fullmatch(name))


def _grown(name: str, inner: Shape, part: Shape, shape: Shape) -> Shape:
    if _is_shared(name, inner):
        return inner
    if len(inner) == len(shape):
        return tuple(count * size // own for count, size, own in zip(inner, shape, part, strict=True))
    return (inner[0] * prod(shape) // prod(part), *inner[1:])


def _part(name: str, inner: Shape, box: Box, shape: Shape) -> Box | None:
    if box.shape == shape or _is_shared(name, inner):
        return whole(inner)
    if not box.numel:
        return None
    if len(inner) != len(shape):  # its blocks are runs of the flattened tensor
        start, stop = flat_span(box, whole(shape))
        if len(inner) != 1 or stop - start != box.numel:
            return None
        box, shape = Box((start,), (box.numel,)), (prod(shape),)
    scaled = [[divmod(n * count, size) for n, count, size in zip(each, inner, shape, strict=True)] for each in box]
    if any(rest for each in scaled for _, rest in each):
        return None
    return Box(*(tuple(n for n, _ in each) for each in scaled))
