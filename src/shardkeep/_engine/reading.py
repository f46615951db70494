"""Fill tensors from a checkpoint, however it was cut."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from shardkeep._engine.copying import Copier, Fence, is_dense
from shardkeep._engine.ring import REQUEST, Slot
from shardkeep._engine.spans import Piece, Span, merge, read_spans
from shardkeep._errors import StateError
from shardkeep._formats.source import Chunk, Source
from shardkeep._plan.boxes import Box, flat_boxes, flat_span, intersect, slabs
from shardkeep._plan.dtypes import ITEMSIZE
from shardkeep._plan.tree import Tensor
from shardkeep._state.build import Wanted
from shardkeep._state.values import DTYPES

SLAB_BYTES = 8 << 20

# A piece's `use` is the tensor that its chunk is copied to as it is, or else a list of these: the position in the
# chunk of a slab, the slab, the part of it to copy, and where to. For a chunk with strides it is a part and where to.
_Copy = tuple[int, Box, Box, Wanted]


class Reads:
    """The requests that fill some tensors. Making it reads and checks headers; only `run` touches the tensors."""

    def __init__(self, source: Source, wanted: Sequence[Wanted], rank: int = 0) -> None:
        pieces: list[Piece] = []
        overlaps: dict[tuple[object, int], tuple[Chunk, list[Wanted]]] = {}
        source.look_up([want[:3] for want in wanted])
        for want in wanted:
            key, node, box, target = want
            if node.dtype not in DTYPES:
                raise StateError(f"{key!r} has the dtype {node.dtype}, which this version of torch lacks.")
            for chunk in source.chunks(key, node, box):
                if chunk.strides is not None:
                    pieces += _strided_pieces(chunk, want, intersect(box, chunk.box))
                elif chunk.box == box and target.dtype is DTYPES[node.dtype] and is_dense(target):
                    start = 0
                    while chunk.size - start > REQUEST:
                        pieces.append(Piece(key, chunk, start, start + REQUEST, target))
                        start += REQUEST
                    pieces.append(Piece(key, chunk, start, chunk.size, target))
                else:
                    overlaps.setdefault((chunk.file, chunk.offset), (chunk, []))[1].append(want)
        for chunk, wants in overlaps.values():
            pieces += _pieces_of(chunk, wants)
        self.spans = merge(pieces, rank)
        self.bytes = sum(piece.stop - piece.start for piece in pieces)
        self.touched = False

    def run(self, fence: Fence, progress: Callable[[], None]) -> None:
        def scatter(span: Span, slot: Slot) -> None:
            self.touched = True
            with Copier(slot, fence) as copier:
                for _, chunk, start, stop, use in span.pieces:
                    shift = chunk.offset - span.base
                    if isinstance(use, torch.Tensor):
                        copier.give_bytes(shift + start, use, start, stop)
                        continue
                    if chunk.strides is not None:
                        part, want = use
                        dtype = DTYPES[want.node.dtype]
                        flat = copier.tensor(shift + start, dtype, ((stop - start) // dtype.itemsize,))
                        target = want.target.detach()[part.within(want.box)]
                        copier.copy(target, flat.as_strided(part.shape, chunk.strides))
                        continue
                    for at, slab, part, want in use:
                        copier.give(shift + at, DTYPES[want.node.dtype], slab, part, want.target, want.box)

        read_spans(self.spans, scatter, progress)


def _pieces_of(chunk: Chunk, wants: list[Wanted]) -> Iterator[Piece]:
    """The blocks of a chunk that hold wanted elements. Each is read once, however many boxes want a part of it."""
    itemsize, block = ITEMSIZE[wants[0].node.dtype], chunk.block_size
    reach = [(want, flat_span(part, chunk.box)) for want in wants if (part := intersect(want.box, chunk.box))]
    first = min(span[0] for _, span in reach) * itemsize // block * block
    last = max(span[1] for _, span in reach) * itemsize
    step = REQUEST // block * block
    for start in range(first, last, step):
        copies: list[_Copy] = []
        low, high = chunk.size, 0
        at = start
        for slab in flat_boxes(chunk.box, start // itemsize, min(last, start + step) // itemsize):
            for want, _ in reach:
                if part := intersect(slab, want.box):
                    begin, end = flat_span(part, slab)
                    low, high = min(low, at + begin * itemsize), max(high, at + end * itemsize)
                    copies.append((at, slab, part, want))
            at += slab.numel * itemsize
        if copies:
            low, high = low // block * block, min(chunk.size, -(-high // block) * block)
            yield Piece(wants[0].key, chunk, low, high, copies)


def _strided_pieces(chunk: Chunk, want: Wanted, part: Box | None) -> Iterator[Piece]:
    """Halve a part of a chunk across its widest stride, until each half lies within one request."""
    assert chunk.strides is not None
    if part is None:
        return
    itemsize = ITEMSIZE[want.node.dtype]
    first = sum((at - base) * step for at, base, step in zip(part.offset, chunk.box.offset, chunk.strides, strict=True))
    reach = [(size - 1) * step for size, step in zip(part.shape, chunk.strides, strict=True)]
    if (sum(reach) + 1) * itemsize <= REQUEST:
        yield Piece(want.key, chunk, first * itemsize, (first + sum(reach) + 1) * itemsize, (part, want))
        return
    axis = reach.index(max(reach))
    at, size = part.offset[axis], part.shape[axis]
    for start, length in ((at, size // 2), (at + size // 2, size - size // 2)):
        offset, shape = list(part.offset), list(part.shape)
        offset[axis], shape[axis] = start, length
        yield from _strided_pieces(chunk, want, Box(tuple(offset), tuple(shape)))


def read_box(
    source: Source, key: str, node: Tensor, box: Box, dtype: torch.dtype, progress: Callable[[], None]
) -> torch.Tensor:
    target = torch.empty(box.shape, dtype=dtype, device="cpu")
    Reads(source, [Wanted(key, node, box, target)]).run(Fence(), progress)
    return target


def check_equal(source: Source, expected: Sequence[Wanted], progress: Callable[[], None]) -> None:
    """Raise unless tensors that were filled under another name also hold what was saved under this one."""
    for key, node, box, target in expected:
        for slab in slabs(box, SLAB_BYTES // target.element_size()):
            saved = read_box(source, key, node, slab, target.dtype, progress)
            held = torch.empty_like(saved).copy_(target.detach()[slab.within(box)])
            if not torch.equal(saved.view(-1).view(torch.uint8), held.view(-1).view(torch.uint8)):
                raise StateError(
                    f"{key!r} shares its memory with another tensor of the target, but the two differ in the "
                    "checkpoint. Untie them, or leave one out of the target."
                )
