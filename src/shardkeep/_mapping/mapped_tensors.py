"""Tensors that are not in memory: row-major ranges of saved tensors, laid end to end and read on demand."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch

from shardkeep import _progress as progress
from shardkeep._core.boxes import Shape, flat_boxes, whole
from shardkeep._core.dtypes import ITEMSIZE, is_lossless
from shardkeep._core.tree import Tensor
from shardkeep._errors import StateError
from shardkeep._io.block_writes import Fill
from shardkeep._io.device_copy import Fence, copy_memory
from shardkeep._io.source import Source
from shardkeep._io.tensor_reads import ReadItem, Reads
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._storage import buffers

#: The types that `dtype=` takes and changes. Those of 8 bits come with scales, and mean nothing when cast alone.
FLOATS = ("float16", "bfloat16", "float32", "float64")

_WINDOW = 32 << 20
_MOST_REQUESTS = 6  # for one piece of a large tensor; more means that its shards are narrow
_CAST_STEP = 1 << 18


class Run(NamedTuple):
    """`size` elements of a saved tensor from `start` on, or as many zeros if there is no node."""

    key: str
    node: Tensor | None
    start: int
    size: int


class MappedTensor:
    def __init__(self, dtype: str, shape: Shape, runs: Iterable[Run], numpy: bool = False) -> None:
        self.dtype, self.shape = dtype, shape
        self.numpy = numpy and dtype != "bfloat16"  # which NumPy lacks
        self.runs = tuple(run for run in runs if run.size)
        self.numel = prod(shape)
        self.nbytes = self.numel * ITEMSIZE[dtype]
        self._ends = list(accumulate(run.size for run in self.runs))

    @classmethod
    def of(cls, key: str, node: Tensor, dtype: str | None) -> MappedTensor:
        """A saved tensor, cast to `dtype` if it has a floating-point type."""
        if node.dtype not in DTYPES:
            raise StateError(f"{key!r} has the dtype {node.dtype}, which this version of torch lacks.")
        cast = dtype if dtype and node.dtype in FLOATS else node.dtype
        return cls(cast, node.shape, [Run(key, node, 0, prod(node.shape))], node.numpy)

    def between(self, start: int, stop: int) -> Iterator[Run]:
        index = bisect_right(self._ends, start)
        while start < stop:
            run, end = self.runs[index], self._ends[index]
            yield Run(run.key, run.node, run.start + run.size - (end - start), min(stop, end) - start)
            start, index = end, index + 1

    def rows(self, start: int, stop: int) -> MappedTensor:
        width = prod(self.shape[1:])
        return MappedTensor(self.dtype, (stop - start, *self.shape[1:]), self.between(start * width, stop * width))

    def reshaped(self, shape: Shape) -> MappedTensor:
        return MappedTensor(self.dtype, shape, self.runs)

    def padded(self, rows: int) -> MappedTensor:
        zeros = Run("", None, 0, (rows - self.shape[0]) * prod(self.shape[1:]))
        return MappedTensor(self.dtype, (rows, *self.shape[1:]), [*self.runs, zeros])


def concatenate(views: Sequence[MappedTensor]) -> MappedTensor:
    """Along the first axis."""
    first = views[0]
    if other := next((view for view in views if view.dtype != first.dtype), None):
        raise StateError(
            f"{first.runs[0].key!r} is {first.dtype} and {other.runs[0].key!r} is {other.dtype}, but they become one "
            "tensor. Choose a dtype for the conversion."
        )
    shape = (sum(view.shape[0] for view in views), *first.shape[1:])
    return MappedTensor(first.dtype, shape, (run for view in views for run in view.runs))


class Reader:
    """Reads views for the threads of a writer."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.tensors = self.total = 0
        self._planning = threading.Lock()
        self._windowing = threading.Lock()
        self._windows: dict[tuple[MappedTensor, int], memoryview] = {}
        self._narrow: set[MappedTensor] = set()

    def expect(self, views: Sequence[MappedTensor]) -> None:
        self.tensors, self.total = len(views), sum(view.nbytes for view in views)
        progress.expect(self.total)

    def filler(self, view: MappedTensor) -> Fill:
        return partial(self._fill, view)

    def tensor(self, view: MappedTensor) -> torch.Tensor:
        result = torch.empty(view.shape, dtype=DTYPES[view.dtype], device="cpu")
        self._read(view, 0, buffers.view_of(result.data_ptr(), view.nbytes))
        return result

    def equal(self, a: MappedTensor, b: MappedTensor) -> bool:
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        for start in range(0, a.nbytes, _WINDOW // 4):
            size = min(_WINDOW // 4, a.nbytes - start)
            pieces = bytearray(size), bytearray(size)
            for view, piece in zip((a, b), pieces, strict=True):
                self._read(view, start, memoryview(piece))
            if pieces[0] != pieces[1]:
                return False
        return True

    def _fill(self, view: MappedTensor, start: int, buffer: memoryview) -> None:
        may_window = view.nbytes > 2 * len(buffer)
        if view in self._narrow or not self._read(view, start, buffer, give_up=may_window):
            self._narrow.add(view)
            self._through_windows(view, start, buffer)
        progress.advance(len(buffer))

    def _through_windows(self, view: MappedTensor, start: int, buffer: memoryview) -> None:
        """A few rows of a tensor cut into many columns cost a whole hashed block of each. So read far more at once."""
        stop = start + len(buffer)
        widest = max(ITEMSIZE[view.dtype], *(ITEMSIZE[run.node.dtype] for run in view.runs if run.node))
        step = _WINDOW * ITEMSIZE[view.dtype] // widest  # a cast is staged in the saved type
        with self._windowing:
            for base in range(start - start % step, stop, step):
                if (view, base) not in self._windows:
                    full = len(self._windows) == 2
                    spare = self._windows.pop(next(iter(self._windows))) if full else buffers.allocate(_WINDOW)
                    self._read(view, base, spare[: min(step, view.nbytes - base)])
                    self._windows[view, base] = spare
                first, last = max(start, base), min(stop, base + step)
                window = buffers.address_of(self._windows[view, base])
                copy_memory(buffers.address_of(buffer) + first - start, window + first - base, last - first)

    def _read(self, view: MappedTensor, start: int, buffer: memoryview, *, give_up: bool = False) -> bool:
        """With `give_up`, reads nothing and gives False if that would take many requests."""
        if not buffer:
            return True
        itemsize = ITEMSIZE[view.dtype]
        target = torch.frombuffer(buffer, dtype=DTYPES[view.dtype])
        read_items, casts, at = [], [], 0
        for key, node, first, size in view.between(start // itemsize, (start + len(buffer)) // itemsize):
            part = target[at : at + size]
            at += size
            if node is None:
                part.view(torch.uint8).zero_()
                continue
            if not is_lossless(node.dtype, view.dtype):
                wide = torch.frombuffer(buffers.allocate(size * ITEMSIZE[node.dtype]), dtype=DTYPES[node.dtype])[:size]
                casts.append((key, wide, part))
                part = wide
            for box in flat_boxes(whole(node.shape), first, first + size):
                read_items.append(ReadItem(key, node, box, part[: box.numel].view(box.shape)))
                part = part[box.numel :]
        with self._planning:  # a source reads and caches its headers as it goes
            reads = Reads(self.source, read_items)
        if give_up and len(reads.requests) > _MOST_REQUESTS:
            return False
        for request in list(reads.requests):  # one at a time: threads of threads would each take a slot of the ring
            reads.requests = [request]
            reads.run(Fence())
        for key, wide, part in casts:
            _narrow(key, wide, part, view.dtype)
        return True


def _narrow(key: str, wide: torch.Tensor, target: torch.Tensor, dtype: str) -> None:
    for before, after in zip(wide.split(_CAST_STEP), target.split(_CAST_STEP), strict=True):
        after.copy_(before)
        if not all(bound.isfinite() for bound in after.aminmax()):
            lost = before[after.isinf() & before.isfinite()]
            if len(lost):
                raise StateError(
                    f"{key!r} holds {lost[0].item():g}, which is infinite as {dtype}. Choose a dtype of a wider range."
                )
