"""What the page cache holds of a file, and reads from it that never wait for the device."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import secrets
import sys
from collections.abc import Iterator

from shardkeep._lazy import cached_property
from shardkeep._storage import buffers, descriptors
from shardkeep._storage.buffers import HUGE_PAGE

_NO_WAIT = 8  # RWF_NOWAIT
_POPULATE_READ = 22  # since Linux 5.14
_WINDOW = 1 << 30  # that is mapped at once
_IS_LINUX = sys.platform == "linux"

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
_MAP_FAILED = ctypes.c_void_p(-1).value


def _read_without_waiting(descriptor: int, offset: int, buffer: memoryview) -> int:
    if hasattr(os, "RWF_NOWAIT"):
        return os.preadv(descriptor, [buffer], offset, _NO_WAIT)
    # conda's builds of Python have no flags for `preadv`.
    vector = (ctypes.c_size_t * 2)(buffers.address_of(buffer), len(buffer))
    count: int = _libc.preadv2(descriptor, vector, 1, ctypes.c_int64(offset), _NO_WAIT)
    if count < 0:
        raise OSError(ctypes.get_errno(), "preadv2 failed")
    return count


class PageCache:
    """The cached pages of a file of `size` bytes, which the caller keeps open."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size = descriptor, size
        #: Whether `read` may work. Network filesystems, tmpfs and overlayfs have no read that cannot wait.
        self.is_readable = _IS_LINUX and (hasattr(os, "RWF_NOWAIT") or hasattr(_libc, "preadv2"))

    def has(self, offset: int, size: int) -> bool:
        """Whether most of a range is cached."""
        if not self._reports(offset, size):
            return False
        if self._reports_truly:
            return True
        # A miss brings its page in, so the next load must not ask about the same one.
        return self.read(offset + secrets.randbelow(size), memoryview(bytearray(1))) == 1

    def resident(self) -> int | None:
        """Return how many of the file's bytes are cached, or None if Linux does not tell this user."""
        count = 0
        for offset in range(0, self._size, _WINDOW):
            pages = self._pages(offset, min(_WINDOW, self._size - offset))
            if pages is None or not self._reports_truly:
                return None
            count += len(pages) - pages.count(0)
        return min(self._size, count * mmap.PAGESIZE)

    def read(self, offset: int, buffer: memoryview) -> int:
        """Read up to the first page that is not cached, and return the count. An error counts as such a page."""
        try:
            return _read_without_waiting(self._descriptor, offset, buffer) if self.is_readable else 0
        except OSError as error:
            self.is_readable = error.errno == errno.EAGAIN
            return 0

    def fill(self, offset: int, size: int) -> None:
        """Bring a range in, if Linux can, in pages of 2 MiB. An error is left for the read that follows.

        Plain reads from several threads defeat the read-ahead. They fill the cache page by page, at a third the speed.
        """
        with self._mapping(offset, size) as (address, length):
            if address and _IS_LINUX:
                _libc.madvise(address, length, buffers.USE_HUGE_PAGES)
                _libc.madvise(address, length, mmap.MADV_RANDOM)
                for at in range(0, length, HUGE_PAGE):  # one fault reads a huge page's worth
                    _libc.madvise(address + at, 1, _POPULATE_READ)

    @contextlib.contextmanager
    def lend(self, offset: int, size: int) -> Iterator[memoryview | None]:
        """Give a cached range as it lies in the cache, for a socket to send. Give None for any other."""
        if not (_IS_LINUX and size > 0 and self.has(offset, size)):
            yield None
            return
        with self._mapping(offset, size) as (address, _):
            start = address + offset % HUGE_PAGE
            is_whole = address and not _libc.madvise(
                start - start % mmap.PAGESIZE, start % mmap.PAGESIZE + size, _POPULATE_READ
            )
            # The last page of a file that has been cut reads as zeros past the new end.
            is_whole = is_whole and os.fstat(self._descriptor).st_size >= offset + size
            yield buffers.view_of(start, size) if is_whole else None

    @cached_property
    def _reports_truly(self) -> bool:
        """Of a file that the user may not write, Linux reports every page as cached, even those far past its end."""
        if not self._reports(self._size + (1 << 30), 1):
            return True
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # or each miss would read ahead
        return False

    def _reports(self, offset: int, size: int) -> bool:
        """Whether `mincore` reports most of a range as cached."""
        pages = self._pages(offset, size)
        return pages is not None and pages.count(0) * 4 <= len(pages)

    def _pages(self, offset: int, size: int) -> bytes | None:
        """Return what `mincore` reports of a range: a byte for each page, which is zero unless the page is cached."""
        offset -= offset % mmap.PAGESIZE
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        with self._mapping(offset, size) as (address, _):
            return None if not address or _libc.mincore(address + offset % HUGE_PAGE, size, pages) else pages.raw

    @contextlib.contextmanager
    def _mapping(self, offset: int, size: int) -> Iterator[tuple[int, int]]:
        """Map the huge pages that a range lies in, and give their address, or 0, and their length.

        Only the kernel may touch them. It gets an error for a page that it cannot read, where we would get SIGBUS.
        """
        lead = offset % HUGE_PAGE
        length = lead + size + -(lead + size) % HUGE_PAGE
        with descriptors.delaying_forks():  # a mapping keeps a file open too
            address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, self._descriptor, offset - lead)
            if address == _MAP_FAILED:
                address = 0
            elif _IS_LINUX:
                _libc.madvise(address, length, mmap.MADV_DONTFORK)
        try:
            yield address, length
        finally:
            if address:
                _libc.munmap(address, length)
