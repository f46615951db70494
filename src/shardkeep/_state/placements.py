"""Which elements of a DTensor a rank holds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep._core.boxes import Box, Shape

Runs = list[tuple[int, int]]  # ranges of global indices along one axis, in the order of the local tensor


class Split(NamedTuple):
    """One mesh dimension's cut of an axis. With `stride`, the axis is first cut in that many, and each part is cut."""

    axis: int
    parts: int
    index: int  # type: ignore[assignment]
    stride: int = 1
    at_once: bool = False  # or it is cut in `parts * stride`, and the chunks are dealt out in turn


def local_boxes(shape: Shape, splits: Sequence[Split]) -> tuple[Shape, list[tuple[Box, Box]]]:
    """The shape of the local tensor, and its non-empty boxes: each in the global tensor and in the local one."""
    axes: list[Runs] = [[(0, size)] if size else [] for size in shape]
    for axis, parts, index, stride, at_once in splits:
        if at_once:
            chunks = [_chunk(axes[axis], parts * stride, index + parts * number) for number in range(stride)]
        else:
            chunks = [_chunk(_chunk(axes[axis], stride, number), parts, index) for number in range(stride)]
        axes[axis] = _merged([run for runs in chunks for run in runs])
    placed = [list(zip(runs, itertools.accumulate((b - a for a, b in runs), initial=0), strict=False)) for runs in axes]
    boxes = []
    for corner in itertools.product(*placed):
        size = tuple(stop - start for (start, stop), _ in corner)
        boxes.append((Box(tuple(run[0] for run, _ in corner), size), Box(tuple(at for _, at in corner), size)))
    return tuple(map(_length, axes)), boxes


def _length(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def _chunk(runs: Runs, parts: int, index: int) -> Runs:
    """Part `index` as `torch.chunk` cuts: full-sized parts first, then a short one, then empty ones."""
    size = -(-_length(runs) // parts)
    skip, chosen = size * index, []
    for start, stop in runs:
        begin, end = start + max(skip, 0), min(stop, start + skip + size)
        if begin < end:
            chosen.append((begin, end))
        skip -= stop - start
    return chosen


def _merged(runs: Runs) -> Runs:
    merged: Runs = []
    for start, stop in runs:
        merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
    return merged
