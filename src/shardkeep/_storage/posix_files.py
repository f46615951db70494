"""Large reads and writes: direct I/O where the filesystem takes it, the page cache where it does not."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Callable

from shardkeep._storage.base import ALIGN

Reporting = Callable[[str, str], contextlib.AbstractContextManager[None]]

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_DIRECT_FROM = 256 << 10  # below this size, a second descriptor costs more than it saves
_SYNC_EVERY = 256 << 20  # keeps the last sync of a buffered file short, so that slow storage still shows progress

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
if hasattr(_libc, "fallocate"):
    _libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_MAP_FAILED = ctypes.c_void_p(-1).value


def write_all(descriptor: int, offset: int, data: memoryview) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        if not count:
            raise OSError(errno.EIO, "the filesystem took no bytes")
        offset, data = offset + count, data[count:]


class _File:
    """A file with a buffered descriptor and, if the filesystem allows it, a direct one."""

    def __init__(self, path: str, size: int, reporting: Reporting, mode: int, create: int = 0) -> None:
        self._path, self._size, self._reporting = path, size, reporting
        with reporting("create" if create else "open", path):
            self._buffered = os.open(path, mode | create, 0o666)
        self._descriptors = [self._buffered]
        self._direct: int | None = None
        if _O_DIRECT and size >= _DIRECT_FROM:
            with contextlib.suppress(OSError):
                self._direct = os.open(path, mode | _O_DIRECT)
                self._descriptors.append(self._direct)

    def _try_direct(self, call: Callable[[int], int]) -> int:
        """The bytes that `call` moved by direct I/O. Some filesystems take the flag and then refuse the transfer."""
        descriptor = self._direct
        if descriptor is None:
            return 0
        try:
            return call(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EFAULT):
                raise
            self._direct = None
            return 0

    def close(self) -> None:
        while self._descriptors:
            with contextlib.suppress(OSError):  # whatever mattered was reported by the sync
                os.close(self._descriptors.pop())


class PosixWriter(_File):
    def __init__(self, path: str, size: int, reporting: Reporting) -> None:
        super().__init__(path, size, reporting, os.O_WRONLY, os.O_CREAT | os.O_EXCL)
        if self._direct is not None and hasattr(_libc, "fallocate"):
            # Writes that extend a file are serial; writes into reserved space run side by side. Failure is harmless.
            # `os.posix_fallocate` will not do: where the call is missing, it writes to every block.
            _libc.fallocate(self._buffered, 0, 0, size + -size % ALIGN)

    def write(self, offset: int, data: memoryview) -> None:
        with self._reporting("write", self._path):
            done = self._try_direct(lambda descriptor: os.pwrite(descriptor, data, offset))
            write_all(self._buffered, offset + done, data[done : self._size - offset])
            if not done and offset // _SYNC_EVERY != (offset + len(data)) // _SYNC_EVERY:
                os.fsync(self._buffered)

    def finish(self) -> None:
        with self._reporting("write", self._path):
            if len(self._descriptors) > 1:
                os.ftruncate(self._buffered, self._size)
            os.fsync(self._buffered)


class PosixReader(_File):
    def __init__(self, path: str, size: int, reporting: Reporting) -> None:
        super().__init__(path, size, reporting, os.O_RDONLY)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        needed = min(len(buffer), self._size - offset)
        done = 0
        with self._reporting("read", self._path):
            if self._direct is not None and needed > 0 and not self._is_cached(offset, needed):
                done = self._try_direct(lambda descriptor: os.preadv(descriptor, [buffer], offset))
            while done < needed:
                count = os.preadv(self._buffered, [buffer[done:needed]], offset + done)
                if not count:
                    break
                done += count
        return done

    def _is_cached(self, offset: int, size: int) -> bool:
        """Whether the page cache has most of a range. The mapping is only asked about, never touched."""
        offset -= offset % mmap.PAGESIZE
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, self._buffered, offset)
        if address == _MAP_FAILED:
            return False
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        failed = _libc.mincore(address, size, pages)
        _libc.munmap(address, size)
        return not failed and pages.raw.count(0) * 4 <= len(pages)
