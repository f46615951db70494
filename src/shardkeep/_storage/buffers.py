"""Page-aligned memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys

from shardkeep._storage.base import align_up

HUGE_PAGE = 2 << 20
# Linux's MADV_HUGEPAGE and MADV_WIPEONFORK. `mmap` has no name for the second, nor in conda's builds for the first.
USE_HUGE_PAGES, _WIPE_ON_FORK = 14, 18


def allocate(size: int) -> memoryview:
    """Zeroed, page-aligned, private memory of at least `size` bytes, returned to the system with its last view.

    A forked child sees zeros there.
    """
    size = align_up(max(size, 1))
    if size < HUGE_PAGE:
        return memoryview(_map(size))
    # Huge pages make the first touch several times faster, and let a direct request reach the device in one piece.
    # They need an aligned address. The slack is never touched, and so costs no memory.
    memory = _map(size + HUGE_PAGE)
    start = -address_of(memoryview(memory)) % HUGE_PAGE
    with contextlib.suppress(OSError):
        memory.madvise(USE_HUGE_PAGES, start, size - size % HUGE_PAGE)
    return memoryview(memory)[start : start + size]


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # A page shared with a data loader's worker is duplicated at our next write. That costs memory, and on older
        # kernels leaves a GPU or a direct read working in the page that we no longer see.
        with contextlib.suppress(OSError):
            memory.madvise(_WIPE_ON_FORK)
    return memory


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def view_of(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    return memoryview(_ANY_SIZE.from_address(address)).cast("B")[:size]


_ANY_SIZE = ctypes.c_char * (1 << 56)
