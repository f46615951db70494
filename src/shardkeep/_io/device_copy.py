"""Move bytes between tensors and a buffer of the pool, whatever their device, strides and dtype."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from math import prod
from types import TracebackType
from typing import Any

import numpy as np
import torch

from shardkeep._core.boxes import Box, flat_boxes, flat_span, whole
from shardkeep._errors import CheckpointError, log
from shardkeep._io.buffer_pool import Buffer
from shardkeep._torch_internals import has_cuda_context

#: For each size of element, a type in which its bits are copied as they are.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHORT_COPY = 64 << 10  # below this, letting go of the GIL costs more than the copy
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device

_short_copy = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.PyDLL(None))
)


def copy_memory(target: int, source: int, size: int) -> None:
    (_short_copy if size < _SHORT_COPY else ctypes.memmove)(target, source, size)


def _is_lazy(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor's memory, read front to back, is its elements in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether a tensor is dense, and the host can read it."""
    return tensor.is_cpu and is_dense(tensor)


def pin(address: int, size: int, device: torch.device) -> bool:
    """Page-lock memory so that copies to and from it are asynchronous. If this fails they are only slower."""
    with torch.cuda.device(device):  # or else CUDA would open a context on device 0
        status = int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
        if status:
            _say_unpinned(status)
            with contextlib.suppress(RuntimeError):
                torch.empty(1, device=device).fill_(1)  # the next launch reports the failure, and so clears it
    return not status


@functools.cache
def _say_unpinned(status: int) -> None:
    log.warning("Host memory cannot be pinned (CUDA error %d), so copies to and from the GPU are slower.", status)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor's memory as a flat uint8 tensor."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a dense tensor in host memory. The view keeps them alive."""
    data: memoryview = bytes_of(tensor).numpy().data
    return data


def send_with_gaps(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a strided tensor to a device in one flat copy. torch would first pack it in memory that is not pinned."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
    flat = source.as_strided((reach,), (1,)).to(device, non_blocking=True, copy=True)
    return flat.as_strided(source.shape, source.stride())


def wait_for_copies(tensors: Iterable[torch.Tensor]) -> None:
    """Wait, on the calling thread, for `to("cpu", non_blocking=True)`, which returns before the bytes have arrived."""
    if torch.cuda.is_initialized() and any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
        # Asking an unused device for its stream would open a context on it.
        for device in filter(has_cuda_context, range(torch.cuda.device_count())):
            torch.cuda.current_stream(device).synchronize()


@contextlib.contextmanager
def finishing_on(device: torch.device) -> Iterator[None]:
    """Wait, at the end of a `with` body, for the work that it has queued on a GPU."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):  # or else this thread would open a context on device 0
        yield
        torch.cuda.current_stream(device).synchronize()


class Fence:
    """The point that the caller's CUDA streams have reached. Make it on the calling thread; copies wait for it."""

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self.events: dict[torch.device, list[Any]] = {}
        if torch.cuda.is_initialized():
            tensors = list(tensors)
            for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
                if torch.cuda.is_current_stream_capturing():
                    raise CheckpointError("A CUDA graph is being captured. Save and load outside the capture.")
                # Our own threads allocate on the default stream.
                streams = {torch.cuda.current_stream(device), torch.cuda.default_stream(device)}
                self.events[device] = [stream.record_event() for stream in streams]
            wait_for_copies(tensors)


class Copier:
    """Copies for one job. Those of CUDA tensors run on a side stream, and are complete when the block ends."""

    def __init__(self, buffer: Buffer, fence: Fence) -> None:
        self._buffer, self._fence = buffer, fence
        self._busy: dict[torch.device, Any] = {}

    def __enter__(self) -> Copier:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        while self._busy:
            self._busy.popitem()[1].synchronize()

    def from_tensor(self, tensor: torch.Tensor, start: int, stop: int, at: int) -> None:
        """Copy a range of a tensor's row-major bytes to position `at` of the buffer."""
        if is_flat(tensor):
            copy_memory(self._buffer.address + at, tensor.data_ptr() + start, stop - start)
            return
        if is_dense(tensor):
            self.copy(self.tensor(at, torch.uint8, (stop - start,)), bytes_of(tensor)[start:stop])
            return
        itemsize, everything = tensor.element_size(), whole(tensor.shape)
        for sub_box in flat_boxes(everything, start // itemsize, stop // itemsize):
            self.copy(self.tensor(at, tensor.dtype, sub_box.shape), tensor.detach()[sub_box.within(everything)])
            at += sub_box.numel * itemsize

    def to_tensor(self, at: int, tensor: torch.Tensor, start: int, stop: int) -> None:
        """The reverse of `from_tensor`, for a dense tensor."""
        if is_flat(tensor):
            copy_memory(tensor.data_ptr() + start, self._buffer.address + at, stop - start)
        else:
            self.copy(bytes_of(tensor)[start:stop], self.tensor(at, torch.uint8, (stop - start,)))

    def to_box(self, at: int, dtype: torch.dtype, sub_box: Box, part: Box, target: torch.Tensor, held: Box) -> None:
        """Copy `part` of `sub_box`, which starts at position `at` of the buffer, to a tensor that holds the box `held`.

        Only `part` need lie within the buffer.
        """
        first, last = flat_span(part, sub_box)
        strides = [prod(sub_box.shape[axis + 1 :]) for axis in range(len(sub_box.shape))]
        source = self.tensor(at + first * dtype.itemsize, dtype, (last - first,)).as_strided(part.shape, strides)
        self.copy(target.detach()[part.within(held)], source)

    def tensor(self, at: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.frombuffer(self._buffer.view, dtype=dtype, count=prod(shape), offset=at).view(shape)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with torch.inference_mode():  # lets us write to tensors that were made in that mode
            lazy = _is_lazy(target) or _is_lazy(source)
            bits = INTEGERS.get(source.element_size()) if target.dtype == source.dtype and not lazy else None
            if bits is not None:
                target, source = target.view(bits), source.view(bits)  # some dtypes have no copy kernel
            if target.is_cuda or source.is_cuda:
                device = target.device if target.is_cuda else source.device
                # Without the device, leaving the stream would open a context on device 0.
                with torch.cuda.device(device), torch.cuda.stream(self._stream(device)):
                    if source.is_cpu and not source.is_contiguous():
                        source = send_with_gaps(source, device)
                    if lazy:  # between devices, torch conjugates ahead of the transfer, or twice if there are strides
                        source = source.resolve_conj().resolve_neg().to(target.device, target.dtype)
                    target.copy_(source, non_blocking=True)
            elif bits is not None and target.is_cpu and source.is_cpu:
                np.copyto(target.numpy(), source.numpy())  # torch would start a team of threads for each of ours
            else:
                target.copy_(source)

    def _stream(self, device: torch.device) -> Any:
        if device not in self._busy:
            streams = self._buffer.streams
            if not streams:
                pin(self._buffer.address, len(self._buffer.view), device)
            if device not in streams:
                streams[device] = torch.cuda.Stream(device)
            for event in self._fence.events.get(device, ()):
                streams[device].wait_event(event)
            self._busy[device] = streams[device]
        return self._busy[device]
