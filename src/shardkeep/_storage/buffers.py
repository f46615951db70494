"""Page-aligned memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

from shardkeep._storage.base import align_up


def allocate(size: int) -> memoryview:
    """Zeroed, page-aligned, private memory of at least `size` bytes, returned to the system with its last view."""
    memory = mmap.mmap(-1, align_up(max(size, 1)), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= 2 << 20:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # makes the first touch several times faster
    return memoryview(memory)


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def view_of(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    return memoryview(_ANY_SIZE.from_address(address)).cast("B")[:size]


_ANY_SIZE = ctypes.c_char * (1 << 56)
