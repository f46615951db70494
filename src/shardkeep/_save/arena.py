"""The host memory that async saves copy into. There is one arena a process, and it is reused."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence

import torch

from shardkeep import _progress as progress
from shardkeep._core.boxes import split_box, whole
from shardkeep._io.block_writes import order_in_file
from shardkeep._io.buffer_pool import Buffer, run_jobs
from shardkeep._io.device_copy import Copier, Fence, copy_memory, is_dense, is_flat, pin
from shardkeep._storage.base import ALIGN, align_up
from shardkeep._storage.buffers import address_of, allocate

_FLAT_PIECE = 256 << 20  # large, since `memmove` only bypasses the cache for copies that dwarf it
_STRIDED_PIECE = 16 << 20  # a GPU makes each contiguous before it sends it


def footprint(tensor: torch.Tensor) -> int:
    """Return the most bytes that a tensor takes in the arena."""
    return tensor.nbytes + -tensor.nbytes % 16


class Arena:
    """Host memory for staged tensors. It is not reused if a copy may still be running, which would spoil a save."""

    def __init__(self, pins: bool = True) -> None:
        self._memory = memoryview(b"")
        self._pins, self._may_pin = pins, False
        self._cap: int | None = None
        self.used = 0
        #: The bytes that this rank wrote in the last save.
        self.share = 0

    @classmethod
    def take(cls, cap: int | None) -> Arena:
        try:
            arena = _spare.pop()
        except IndexError:
            arena = cls()
        if cap is not None and arena.size > align_up(cap + 2 * ALIGN):
            arena = cls()
        arena.used, arena._cap = 0, cap
        return arena

    def release(self) -> None:
        _spare[:] = [self]

    @property
    def size(self) -> int:
        return len(self._memory)

    def reserve(self, tensors: Sequence[torch.Tensor], like: Sequence[torch.Tensor] = ()) -> None:
        """Make room for tensors, beyond what is used. Copies already made keep the old memory alive."""
        if not tensors:
            return
        size = self.used + align_up(sum(map(footprint, like or tensors)))
        roomy = size + min(size // 64, 16 << 20) + 2 * ALIGN  # for a state that grows a little
        if self._cap is not None:
            size, roomy = (min(each, self._cap + 2 * ALIGN) for each in (size, roomy))
        if size > self.size:
            self._memory = memoryview(b"")  # let go of the old memory first
            self._memory, self._may_pin = allocate(roomy), self._pins
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if device is not None and self._may_pin:
            address, self._may_pin = address_of(self._memory), False  # a failure would only repeat itself
            if pin(address, self.size, device):
                # Tensors refer to this very view, so it is freed after the last tensor, and before the mapping.
                weakref.finalize(self._memory, _unpin, self._memory.obj, address, device, os.getpid()).atexit = False

    def warm(self, share: Sequence[object]) -> None:
        """Make room for this rank's tensors, and fault the pages in, which costs more than copying to them."""
        tensors = [data for data in share if isinstance(data, torch.Tensor)]
        self.share = sum(tensor.nbytes for tensor in tensors)
        self.reserve(tensors)
        if self._memory:
            torch.frombuffer(self._memory, dtype=torch.uint8)[::ALIGN].zero_()

    def copy(
        self, tensors: Sequence[torch.Tensor], fence: Fence, like: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """Copy non-empty tensors into the arena, and return the contiguous copies, in the dtypes of `like` if given.

        They lie end to end as they will in their file, so that they go to storage with no second copy.
        """
        self.reserve(tensors, like := like or tensors)
        copies: dict[int, torch.Tensor] = {}
        for number in sorted(range(len(tensors)), key=lambda number: order_in_file(like[number].nbytes)):
            tensor = like[number]
            flat = torch.frombuffer(self._memory, dtype=tensor.dtype, count=tensor.numel(), offset=self.used)
            copies[number] = flat.view(tensor.shape)
            self.used += tensor.nbytes
        self.used = align_up(self.used)

        def copy_batch(batch: list[tuple[torch.Tensor, torch.Tensor]], buffer: Buffer) -> None:
            with Copier(buffer, fence) as copier:
                for target, source in batch:
                    progress.tick()
                    if is_flat(source) and source.dtype is target.dtype:
                        copy_memory(target.data_ptr(), source.data_ptr(), source.nbytes)
                    else:
                        copier.copy(target, source.detach())

        ordered = [copies[number] for number in range(len(tensors))]
        run_jobs(_batches(ordered, tensors), copy_batch)
        return ordered


_spare: list[Arena] = []
os.register_at_fork(after_in_child=_spare.clear)  # pinning is not inherited


def _unpin(mapping: object, address: int, device: torch.device, process: int) -> None:
    """Unpin an arena's memory. `mapping` is passed only to keep the memory mapped until now."""
    if os.getpid() == process:
        with torch.cuda.device(device):  # or else this thread would open a context on device 0
            torch.cuda.cudart().cudaHostUnregister(address)


def _batches(
    targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]
) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
    batches: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
    room = 0
    for target, source in zip(targets, sources, strict=True):
        pairs = [(target, source)]
        limit = _FLAT_PIECE if is_dense(source) and source.dtype is target.dtype else _STRIDED_PIECE
        if source.nbytes > limit:
            box = whole(source.shape)
            indexes = [sub_box.within(box) for sub_box in split_box(box, limit // source.element_size())]
            pairs = [(target[index], source.detach()[index]) for index in indexes]
        for pair in pairs:
            if room <= 0:
                batches.append([])
                room = _STRIDED_PIECE
            batches[-1].append(pair)
            room -= pair[0].nbytes
    return batches
