"""Fill tensors from a checkpoint, however it was cut."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardkeep._core.boxes import Box, flat_boxes, flat_span, intersect
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.tree import Tensor
from shardkeep._io.block_reads import BlockRange, ReadRequest, merge, run_reads
from shardkeep._io.buffer_pool import REQUEST, Buffer, run_each
from shardkeep._io.device_copy import Copier, Fence, finishing_on, is_dense, is_flat
from shardkeep._io.source import Chunk, Source
from shardkeep._io.torch_dtypes import DTYPES, torch_dtype
from shardkeep._storage import concurrency

STEP_BYTES = 8 << 20

# A `BlockRange.use` is the tensor that its chunk is copied to as it is, or else a list of these: a sub-box's position
# in the chunk, the sub-box, the part of it to copy, and the read item. For a strided chunk it is a part and an item.
_Copy = tuple[int, Box, Box, "ReadItem"]


class ReadItem(NamedTuple):
    """A box of a saved tensor, and the tensor of that shape which is to receive it.

    `adjust` changes the target in place, once this item and all that are read with it have arrived.
    """

    key: str
    node: Tensor
    box: Box
    target: torch.Tensor
    adjust: Callable[[torch.Tensor], None] | None = None


class Reads:
    """The requests that fill some tensors. Making it reads and checks headers; only `run` touches the tensors."""

    def __init__(self, source: Source, read_items: Sequence[ReadItem], rank: int = 0) -> None:
        ranges: list[BlockRange] = []
        overlaps: dict[tuple[object, int], tuple[Chunk, list[ReadItem]]] = {}
        source.look_up([item[:3] for item in read_items])
        for item in read_items:
            key, node, box, target, _ = item
            dtype = torch_dtype(key, node.dtype)
            for chunk in source.chunks(key, node, box):
                if chunk.strides is not None:
                    ranges += _strided_ranges(chunk, item, intersect(box, chunk.box))
                elif target.dtype is dtype and is_dense(target) and (same := _same_bytes(chunk, box, target)):
                    run, tensor = same
                    start, address = 0, tensor.data_ptr() if is_flat(tensor) else 0
                    while run.size - start > REQUEST:
                        ranges.append(BlockRange(key, run, start, start + REQUEST, tensor, address))
                        start += REQUEST
                    ranges.append(BlockRange(key, run, start, run.size, tensor, address))
                else:
                    overlaps.setdefault((chunk.file, chunk.offset), (chunk, []))[1].append(item)
        for chunk, items in overlaps.values():
            ranges += _ranges_of(chunk, items)
        self.requests = merge(ranges, rank)
        self.bytes = sum(block_range.stop - block_range.start for block_range in ranges)
        self.touched = False
        self._source, self._adjusted = source, [item for item in read_items if item.adjust]

    def check(self) -> None:
        """Read and verify everything, and touch no tensor."""
        run_reads(self.requests, lambda request, buffer: None, self._source.latency)

    def run(self, fence: Fence) -> None:
        def touch() -> None:
            self.touched = True

        def scatter(request: ReadRequest, buffer: Buffer) -> None:
            touch()
            with Copier(buffer, fence) as copier:
                for _, chunk, start, stop, use, _ in request.ranges:
                    shift = chunk.offset - request.base
                    if isinstance(use, torch.Tensor):
                        copier.to_tensor(shift + start, use, start, stop)
                        continue
                    if chunk.strides is not None:
                        part, item = use
                        dtype = DTYPES[item.node.dtype]
                        flat = copier.tensor(shift + start, dtype, ((stop - start) // dtype.itemsize,))
                        target = item.target.detach()[part.within(item.box)]
                        copier.copy(target, flat.as_strided(part.shape, chunk.strides))
                        continue
                    for at, sub_box, part, item in use:
                        copier.to_box(shift + at, DTYPES[item.node.dtype], sub_box, part, item.target, item.box)

        run_reads(self.requests, scatter, self._source.latency, touch)
        if self._adjusted:
            run_each(self._adjusted, _adjust, concurrency.for_memory())


def _adjust(item: ReadItem) -> None:
    assert item.adjust is not None
    with torch.inference_mode(), finishing_on(item.target.device):
        item.adjust(item.target.detach())


def _same_bytes(chunk: Chunk, box: Box, target: torch.Tensor) -> tuple[Chunk, torch.Tensor] | None:
    """Narrow a chunk and a dense target to their overlap, if that is one run of bytes in both, and of whole blocks."""
    if chunk.box == box:
        return chunk, target
    part = intersect(box, chunk.box)
    if part is None or not part.numel:
        return None
    (first, last), (begin, end) = flat_span(part, chunk.box), flat_span(part, box)
    start, stop, block = first * target.element_size(), last * target.element_size(), chunk.block_size
    if not last - first == end - begin == part.numel:
        return None
    if chunk.hashes and (start % block or (stop % block and stop != chunk.size)):
        return None
    run = chunk._replace(offset=chunk.offset + start, size=stop - start, box=part)
    return run._replace(first_block=chunk.first_block + start // block), target.detach()[part.within(box)]


def _ranges_of(chunk: Chunk, items: list[ReadItem]) -> Iterator[BlockRange]:
    """Yield the blocks of a chunk that the items need. Each is read once, however many items need a part of it."""
    itemsize, block = ITEMSIZE[items[0].node.dtype], chunk.block_size
    reach = [(item, flat_span(part, chunk.box)) for item in items if (part := intersect(item.box, chunk.box))]
    first = min(flat[0] for _, flat in reach) * itemsize // block * block
    last = max(flat[1] for _, flat in reach) * itemsize
    step = REQUEST // block * block
    for start in range(first, last, step):
        copies: list[_Copy] = []
        low, high = chunk.size, 0
        at = start
        for sub_box in flat_boxes(chunk.box, start // itemsize, min(last, start + step) // itemsize):
            for item, _ in reach:
                if part := intersect(sub_box, item.box):
                    begin, end = flat_span(part, sub_box)
                    low, high = min(low, at + begin * itemsize), max(high, at + end * itemsize)
                    copies.append((at, sub_box, part, item))
            at += sub_box.numel * itemsize
        if copies:
            low, high = low // block * block, min(chunk.size, -(-high // block) * block)
            yield BlockRange(items[0].key, chunk, low, high, copies)


def _strided_ranges(chunk: Chunk, item: ReadItem, part: Box | None) -> Iterator[BlockRange]:
    """Halve a part of a chunk across its widest stride, until each half lies within one request."""
    assert chunk.strides is not None
    if part is None:
        return
    itemsize = ITEMSIZE[item.node.dtype]
    first = sum((at - base) * step for at, base, step in zip(part.offset, chunk.box.offset, chunk.strides, strict=True))
    reach = [(size - 1) * step for size, step in zip(part.shape, chunk.strides, strict=True)]
    if (sum(reach) + 1) * itemsize <= REQUEST:
        yield BlockRange(item.key, chunk, first * itemsize, (first + sum(reach) + 1) * itemsize, (part, item))
        return
    axis = reach.index(max(reach))
    at, size = part.offset[axis], part.shape[axis]
    for start, length in ((at, size // 2), (at + size // 2, size - size // 2)):
        offset, shape = list(part.offset), list(part.shape)
        offset[axis], shape[axis] = start, length
        yield from _strided_ranges(chunk, item, Box(tuple(offset), tuple(shape)))


def read_box(source: Source, key: str, node: Tensor, box: Box, dtype: torch.dtype) -> torch.Tensor:
    target = torch.empty(box.shape, dtype=dtype, device="cpu")
    Reads(source, [ReadItem(key, node, box, target)]).run(Fence())
    return target
