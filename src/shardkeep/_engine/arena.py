"""The host memory that async saves copy into. There is one arena a process, and it is reused."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from shardkeep._engine.copying import Copier, Fence, copy_memory, is_flat, pin
from shardkeep._engine.ring import Slot, run_jobs
from shardkeep._plan.boxes import slabs, whole
from shardkeep._storage import buffers
from shardkeep._storage.base import ALIGN, align_up

_FLAT_PIECE = 256 << 20  # large, since `memmove` only bypasses the cache for copies that dwarf it
_STRIDED_PIECE = 16 << 20  # a GPU makes each contiguous before it sends it


def footprint(tensor: torch.Tensor) -> int:
    """The arena's bytes for a tensor. Whole pages keep their alignment, and so go to storage with no second copy."""
    return tensor.nbytes + -tensor.nbytes % 16


class Arena:
    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._pinned = False
        self._used = 0
        self._cap: int | None = None

    def reset(self, cap: int | None) -> None:
        """Start a save. Nothing may still need what the last one copied."""
        self._used, self._cap = 0, cap
        if cap is not None and len(self._memory) > align_up(cap + 2 * ALIGN):
            self._replace(0)

    @property
    def used(self) -> int:
        return self._used

    def reserve(self, tensors: Sequence[torch.Tensor]) -> None:
        """Make room for tensors, beyond what is used. Copies already made keep the old memory alive."""
        size = self._used + align_up(sum(map(footprint, tensors)))
        roomy = size + min(size // 64, 16 << 20) + 2 * ALIGN  # for a state that grows a little
        if self._cap is not None:
            size, roomy = (min(each, self._cap + 2 * ALIGN) for each in (size, roomy))
        if size > len(self._memory):
            self._replace(roomy)
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if device is not None and self._memory and not self._pinned:
            self._pinned = pin(buffers.address_of(self._memory), len(self._memory), device)

    def warm(self, share: Sequence[object], cap: int | None) -> None:
        """Make room for a share, and fault its pages in, which costs more than copying to them."""
        self.reset(cap)
        self.reserve([data for data in share if isinstance(data, torch.Tensor)])
        if self._memory:
            torch.frombuffer(self._memory, dtype=torch.uint8)[::ALIGN].zero_()

    def _replace(self, size: int) -> None:
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(buffers.address_of(self._memory))
        self._pinned = False
        self._memory = memoryview(b"")  # let go of the old memory first
        if size:
            self._memory = buffers.allocate(size)

    def copy(self, tensors: Sequence[torch.Tensor], fence: Fence, progress: Callable[[], None]) -> list[torch.Tensor]:
        """Contiguous copies of non-empty tensors."""
        self.reserve(tensors)
        copies: dict[int, torch.Tensor] = {}
        for number in sorted(range(len(tensors)), key=lambda number: tensors[number].nbytes % ALIGN > 0):
            tensor = tensors[number]
            flat = torch.frombuffer(self._memory, dtype=tensor.dtype, count=tensor.numel(), offset=self._used)
            copies[number] = flat.view(tensor.shape)
            self._used += footprint(tensor)
        self._used = align_up(self._used)

        def copy_batch(batch: list[tuple[torch.Tensor, torch.Tensor]], slot: Slot) -> None:
            with Copier(slot, fence) as copier:
                for target, source in batch:
                    progress()
                    if is_flat(source):
                        copy_memory(target.data_ptr(), source.data_ptr(), source.nbytes)
                    else:
                        copier.copy(target, source.detach())

        ordered = [copies[number] for number in range(len(tensors))]
        run_jobs(_batches(ordered, tensors), copy_batch)
        return ordered


def _batches(
    targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]
) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
    batches: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
    room = 0
    for target, source in zip(targets, sources, strict=True):
        pairs = [(target, source)]
        limit = _FLAT_PIECE if source.is_contiguous() and not source.is_conj() else _STRIDED_PIECE
        if source.nbytes > limit:
            box = whole(source.shape)
            indexes = [slab.within(box) for slab in slabs(box, limit // source.element_size())]
            pairs = [(target[index], source.detach()[index]) for index in indexes]
        for pair in pairs:
            if room <= 0:
                batches.append([])
                room = _STRIDED_PIECE
            batches[-1].append(pair)
            room -= pair[0].nbytes
    return batches


ARENA = Arena()
