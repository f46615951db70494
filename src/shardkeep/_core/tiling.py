"""The boxes of one layout: whether they cover the tensor, and which of them touch a query.

A layout may have a box for each of thousands of ranks, so the work is done an axis at a time, and not box by box.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import prod
from operator import add, and_, itemgetter

from shardkeep._core.boxes import Box, Shape, intersect
from shardkeep._lazy import cached_property

_FEW = 8  # boxes, which are quicker to take one by one
_MOST_CUT_AXES = 4
# A cover check visits up to 2**cuts corners a box. Real layouts cut few axes; a crafted one must not take forever.
_MAX_CORNERS = 1 << 22


class Tiling:
    """The boxes of one tensor. They may come from a file, so call `touching` only if there is no `fault`."""

    def __init__(self, shape: Shape, offsets: Sequence[Shape], shapes: Sequence[Shape]) -> None:
        self._shape, self._offsets, self._shapes = shape, offsets, shapes

    @classmethod
    def of(cls, shape: Shape, boxes: Sequence[Box]) -> Tiling:
        return cls(shape, [box.offset for box in boxes], [box.shape for box in boxes])

    def fault(self) -> str | None:
        """Describe how the boxes fail to hold each element exactly once, or return None."""
        if len(self._offsets) > _FEW and self._is_exact():
            return None
        boxes = list(map(Box, self._offsets, self._shapes))
        if not all(box.fits(self._shape) and box.numel for box in boxes):
            return "a shard outside the tensor"
        return cover_fault(self._shape, boxes)

    def _is_exact(self) -> bool:
        """`cover_fault`'s test, with each corner as its row-major position. False also for too many cut axes."""
        if {*map(len, self._offsets), *map(len, self._shapes)} != {len(self._shape)}:
            return False
        count = len(self._offsets)
        # Each corner of all boxes: its sign, its positions, and which of them lie within the tensor.
        corners = [(0, [0] * count, [True] * count)]
        for axis, size in enumerate(self._shape):
            starts, sizes = _column(self._offsets, axis), _column(self._shapes, axis)
            if sizes.count(size) == count and size and not any(starts):
                continue
            stops = list(map(add, starts, sizes))
            if min(starts) < 0 or min(sizes) < 1 or max(stops) > size or len(corners) == 1 << _MOST_CUT_AXES:
                return False
            inner = [stop < size for stop in stops]
            for sign, positions, within in [corners.pop() for _ in range(len(corners))]:
                scaled = [position * size for position in positions]
                corners.append((sign, list(map(add, scaled, starts)), within))
                corners.append((1 - sign, list(map(add, scaled, stops)), list(map(and_, within, inner))))
        marks: list[list[int]] = [[], [0]]
        for sign, positions, within in corners:
            marks[sign] += itertools.compress(positions, within)
        return sorted(marks[0]) == sorted(marks[1])

    @cached_property
    def _index(self) -> tuple[int, list[int], list[int], int]:
        """The axis with the most cuts, the boxes in order along it, their starts, and the longest one's size."""
        columns = [_column(self._offsets, axis) for axis in range(len(self._shape))]
        axis = max(range(len(columns)), key=lambda axis: len(set(columns[axis])))
        order = sorted(range(len(self._offsets)), key=columns[axis].__getitem__)
        return axis, order, sorted(columns[axis]), max(_column(self._shapes, axis))

    def touching(self, query: Box) -> list[int]:
        candidates: Sequence[int] = range(len(self._offsets))
        if len(candidates) > _FEW:
            axis, order, starts, longest = self._index
            at, size = query.offset[axis], query.shape[axis]
            candidates = order[bisect_right(starts, at - longest) : bisect_left(starts, at + size)]
        return [each for each in candidates if intersect(Box(self._offsets[each], self._shapes[each]), query)]


def cover_fault(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """Describe how non-empty `boxes` fail to hold each element of `shape` exactly once, or return None.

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


def _column(rows: Sequence[Shape], axis: int) -> list[int]:
    return list(map(itemgetter(axis), rows))
