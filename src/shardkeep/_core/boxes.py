"""Boxes: rectangular parts of a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    offset: Shape
    shape: Shape

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def __str__(self) -> str:
        return "[" + ",".join([f"{at}:{at + n}" for at, n in zip(self.offset, self.shape, strict=True)]) + "]"

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index that picks this box from an array that holds `outer`."""
        spans = zip(self.offset, self.shape, outer.offset, strict=True)
        return tuple([slice(at - base, at - base + n) for at, n, base in spans])

    def fits(self, shape: Shape) -> bool:
        if not len(self.offset) == len(self.shape) == len(shape):
            return False
        return all(0 <= at <= at + n <= size for at, n, size in zip(self.offset, self.shape, shape, strict=True))


def whole(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape))


def intersect(a: Box, b: Box) -> Box | None:
    """The elements that both boxes hold, or None if there are none."""
    offset, shape = [], []
    for a_at, a_n, b_at, b_n in zip(a.offset, a.shape, b.offset, b.shape, strict=True):
        start, stop = max(a_at, b_at), min(a_at + a_n, b_at + b_n)
        if stop <= start:
            return None
        offset.append(start)
        shape.append(stop - start)
    return Box(tuple(offset), tuple(shape))


def flat_span(inner: Box, outer: Box) -> tuple[int, int]:
    """The row-major range of `outer` that runs from the first element of `inner` to its last."""
    first = last = 0
    for at, n, base, size in zip(inner.offset, inner.shape, outer.offset, outer.shape, strict=True):
        first = first * size + at - base
        last = last * size + at - base + n - 1
    return first, last + 1


def flat_boxes(box: Box, start: int, stop: int) -> list[Box]:
    """The few boxes that make up a row-major range of `box`, in order."""
    if start >= stop:
        return []
    if stop - start == box.numel:
        return [box]
    row = Box(box.offset[1:], box.shape[1:])
    width = row.numel

    def in_row(index: int, begin: int, end: int) -> list[Box]:
        return [Box((box.offset[0] + index, *at), (1, *shape)) for at, shape in flat_boxes(row, begin, end)]

    first, head = divmod(start, width)
    last, tail = divmod(stop, width)
    if first == last:
        return in_row(first, head, tail)
    boxes = []
    if head:
        boxes += in_row(first, head, width)
        first += 1
    if first < last:
        boxes.append(Box((box.offset[0] + first, *row.offset), (last - first, *row.shape)))
    return boxes + in_row(last, 0, tail)


def split_box(box: Box, limit: int) -> Iterator[Box]:
    """Cut `box` into boxes of at most `limit` elements, in row-major order."""
    if box.numel <= limit:
        if box.numel:
            yield box
        return
    row = Box(box.offset[1:], box.shape[1:])
    step = max(1, limit // row.numel)
    for index in range(0, box.shape[0], step):
        for at, shape in split_box(row, limit):
            yield Box((box.offset[0] + index, *at), (min(step, box.shape[0] - index), *shape))


def part(box: Box, index: int, count: int) -> Box:
    """Part `index` of `count` nearly equal parts of `box`, cut across its first axis longer than 1. May be empty."""
    if count == 1:
        return box
    axis = next((i for i, n in enumerate(box.shape) if n > 1), 0)
    start, stop = box.shape[axis] * index // count, box.shape[axis] * (index + 1) // count
    offset, shape = list(box.offset), list(box.shape)
    offset[axis] += start
    shape[axis] = stop - start
    return Box(tuple(offset), tuple(shape))
