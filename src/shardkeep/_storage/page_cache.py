"""What the page cache holds of a file, and reads from it that never wait for the device."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import secrets
from functools import cached_property

from shardkeep._storage import descriptors

_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
_MAP_FAILED = ctypes.c_void_p(-1).value


class PageCache:
    """The cached pages of a file of `size` bytes, which the caller keeps open."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size = descriptor, size
        #: Whether `read` may work. Network filesystems, tmpfs and overlayfs have no read that cannot wait.
        self.is_readable = bool(_NO_WAIT)

    def has(self, offset: int, size: int) -> bool:
        """Whether most of a range is cached."""
        if not self._reports(offset, size):
            return False
        if self._reports_truly:
            return True
        # A miss brings its page in, so the next load must not ask about the same one.
        return self.read(offset + secrets.randbelow(size), memoryview(bytearray(1))) == 1

    def read(self, offset: int, buffer: memoryview) -> int:
        """Read up to the first page that is not cached, and return the count. An error counts as such a page."""
        try:
            return os.preadv(self._descriptor, [buffer], offset, _NO_WAIT) if self.is_readable else 0
        except (OSError, NotImplementedError) as error:
            self.is_readable = getattr(error, "errno", None) == errno.EAGAIN
            return 0

    @cached_property
    def _reports_truly(self) -> bool:
        """Of a file that the user may not write, Linux reports every page as cached, even those far past its end."""
        if not self._reports(self._size + (1 << 30), 1):
            return True
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # or each miss would read ahead
        return False

    def _reports(self, offset: int, size: int) -> bool:
        """Whether `mincore` reports most of a range as cached. The mapping is only asked about, never touched."""
        offset -= offset % mmap.PAGESIZE
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        with descriptors.delaying_forks():  # a mapping keeps a file open too
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, self._descriptor, offset)
            if address == _MAP_FAILED:
                return False
            failed = _libc.mincore(address, size, pages)
            _libc.munmap(address, size)
        return not failed and pages.raw.count(0) * 4 <= len(pages)
