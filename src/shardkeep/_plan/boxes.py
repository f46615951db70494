"""Boxes: rectangular parts of a tensor."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]

# A cover check visits up to 2**cuts corners a box. Real layouts cut few axes; a crafted one must not take forever.
_MAX_CORNERS = 1 << 22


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


def slabs(box: Box, limit: int) -> Iterator[Box]:
    """Cut `box` into boxes of at most `limit` elements, in row-major order."""
    if box.numel <= limit:
        if box.numel:
            yield box
        return
    row = Box(box.offset[1:], box.shape[1:])
    step = max(1, limit // row.numel)
    for index in range(0, box.shape[0], step):
        for at, shape in slabs(row, limit):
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


def cover_fault(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """Say how non-empty `boxes` fail to hold each element of `shape` exactly once, or give None.

    The count of boxes over each element is the running sum of +1 and -1 marks at the boxes' corners. So the cover is
    exact when all marks cancel but the one at the origin, and the first mark left over is a faulty element.
    """
    if not prod(shape):
        return None
    marks = {(0,) * len(shape): -1}
    budget = min(_MAX_CORNERS, (1 << 16) + 64 * len(boxes))
    for box in boxes:
        axes = zip(box.offset, box.shape, shape, strict=True)
        edges = [(at,) if at + n == size else (at, at + n) for at, n, size in axes]
        budget -= prod(map(len, edges))
        if budget < 0:
            return "too many shards, cut along too many axes"
        signs = map(prod, itertools.product(*[(1, -1)[: len(edge)] for edge in edges]))
        for corner, sign in zip(itertools.product(*edges), signs, strict=True):
            marks[corner] = marks.get(corner, 0) + sign
    faults = [corner for corner, mark in marks.items() if mark]
    if not faults:
        return None
    index = min(faults)
    if marks[index] < 0:
        return f"a gap: no shard holds element {list(index)}"
    element = Box(index, (1,) * len(shape))
    a, b = [box for box in boxes if intersect(box, element)][:2]
    return f"an overlap: shards {a} and {b} both hold element {list(index)}"


class BoxIndex:
    """Finds the boxes that touch a query without looking at all of them."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        self._axis = None
        if len(boxes) > 8:
            self._axis = axis = max(range(len(boxes[0].shape)), key=lambda i: len({box.offset[i] for box in boxes}))
            self._order = sorted(range(len(boxes)), key=lambda i: boxes[i].offset[axis])
            self._starts = [boxes[i].offset[axis] for i in self._order]
            self._longest = max(box.shape[axis] for box in boxes)

    def touching(self, query: Box) -> list[int]:
        candidates: Sequence[int] = range(len(self._boxes))
        if self._axis is not None:
            at, n = query.offset[self._axis], query.shape[self._axis]
            candidates = self._order[bisect_right(self._starts, at - self._longest) : bisect_left(self._starts, at + n)]
        return [i for i in candidates if intersect(self._boxes[i], query)]
