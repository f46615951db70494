"""Read mapped tensors front to back, a few megabytes at a time, for a format's writer."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from shardkeep import _progress as progress
from shardkeep._core.boxes import Box, flat_boxes, split_box, whole
from shardkeep._core.dtypes import ITEMSIZE, is_lossless
from shardkeep._errors import StateError
from shardkeep._io.device_copy import Fence, copy_memory
from shardkeep._io.source import Fill, Source
from shardkeep._io.tensor_reads import STEP_BYTES, Reads
from shardkeep._io.torch_dtypes import DTYPE_NAMES, DTYPES
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._storage import buffers

_WINDOW = 32 << 20
_MOST_REQUESTS = 6  # for one piece of a large tensor; more means that its shards are narrow
_CAST_STEP = 1 << 18


class Expected(NamedTuple):
    """A box of a mapped tensor, and a tensor of the target that must turn out to hold it."""

    key: str
    mapped: MappedTensor
    box: Box
    target: torch.Tensor


class TensorReader:
    """Reads mapped tensors for the threads of a writer."""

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
        """Fill `buffer` from a large window. With narrow shards, a few rows cost a whole hashed block of each."""
        stop = start + len(buffer)
        widest = max(ITEMSIZE[view.dtype], *(ITEMSIZE[each.node.dtype] for each in view.saved()))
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
        """Fill `buffer` from byte `start`. With `give_up`, read nothing and return False if it takes many requests."""
        if not buffer:
            return True
        itemsize = ITEMSIZE[view.dtype]
        target = torch.frombuffer(buffer, dtype=DTYPES[view.dtype])
        read_items, casts = [], []
        for box in flat_boxes(whole(view.shape), start // itemsize, (start + len(buffer)) // itemsize):
            for item in view.reads(box, target[: box.numel].view(box.shape)):
                if not is_lossless(item.node.dtype, DTYPE_NAMES[item.target.dtype]):
                    memory = buffers.allocate(item.box.numel * ITEMSIZE[item.node.dtype])
                    wide = torch.frombuffer(memory, dtype=DTYPES[item.node.dtype], count=item.box.numel)
                    part, item = item.target, item._replace(target=wide.view(item.box.shape))
                    casts.append((item, part))
                read_items.append(item)
            target = target[box.numel :]
        with self._planning:  # a source reads and caches its headers as it goes
            reads = Reads(self.source, read_items)
        if give_up and len(reads.requests) > _MOST_REQUESTS:
            return False
        for request in reads.requests:
            request.most_threads = 1  # nested threads would each take a buffer of the pool
            self.source.file_set.keep_open(request.file)  # opening it for each piece would cost more than the read
        reads.run(Fence())
        for item, part in casts:
            _narrow(item.key, item.target, part, view.dtype)
        return True


def check_equal(source: Source, expected: Iterable[Expected]) -> None:
    """Raise unless tensors that were filled under another name also hold what was saved under this one."""
    for key, mapped, box, target in expected:
        for sub_box in split_box(box, STEP_BYTES // target.element_size()):
            saved = torch.empty(sub_box.shape, dtype=target.dtype, device="cpu")
            Reads(source, list(mapped.reads(sub_box, saved))).run(Fence())
            held = torch.empty_like(saved).copy_(target.detach()[sub_box.within(box)])
            if not torch.equal(saved.view(-1).view(torch.uint8), held.view(-1).view(torch.uint8)):
                raise StateError(
                    f"{key!r} shares its memory with another tensor of the target, but the two differ in the "
                    "checkpoint. Untie them, or leave one out of the target."
                )


def _narrow(key: str, wide: torch.Tensor, target: torch.Tensor, dtype: str) -> None:
    """Cast to a type of a smaller range, and refuse a finite number that becomes infinite."""
    everything = whole(wide.shape)
    for box in split_box(everything, _CAST_STEP):
        before, after = wide[box.within(everything)], target[box.within(everything)]
        after.copy_(before)
        if not all(bound.isfinite() for bound in after.aminmax()):
            lost = before[after.isinf() & before.isfinite()]
            if len(lost):
                raise StateError(
                    f"{key!r} holds {lost[0].item():g}, which is infinite as {dtype}. Choose a dtype of a wider range."
                )
