"""Large reads and writes: direct I/O where the filesystem takes it, the page cache where it does not."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Callable

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError
from shardkeep._storage import descriptors
from shardkeep._storage.base import align_down
from shardkeep._storage.mounts import USE_URL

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
            self._buffered = descriptors.open(path, mode | create)
        self._descriptors = [self._buffered]
        self._direct: int | None = None
        if _O_DIRECT and size >= _DIRECT_FROM:
            with contextlib.suppress(OSError):
                self._direct = descriptors.open(path, mode | _O_DIRECT)
                self._descriptors.append(self._direct)

    @property
    def is_direct(self) -> bool:
        """Whether the filesystem has taken direct I/O so far."""
        return self._direct is not None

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
            with contextlib.suppress(OSError):  # the file was only read, or its write has failed already
                descriptors.close(self._descriptors.pop())


class PosixWriter(_File):
    def __init__(self, path: str, size: int, reporting: Reporting) -> None:
        super().__init__(path, size, reporting, os.O_WRONLY, descriptors.CREATE)
        if self._direct is not None and hasattr(_libc, "fallocate"):
            # Writes that extend a file are serial; writes into reserved space run side by side. Failure is harmless.
            # `os.posix_fallocate` will not do: where the call is missing, it writes to every block.
            _libc.fallocate(self._buffered, 0, 0, size)

    def write(self, offset: int, data: memoryview) -> None:
        # The last partial page goes through the page cache. Padding would stay on s3fs, which cannot shrink a file.
        data = data[: max(0, self._size - offset)]
        pages = data[: align_down(len(data))]
        with self._reporting("write", self._path):
            done = self._try_direct(lambda descriptor: os.pwrite(descriptor, pages, offset)) if pages else 0
            write_all(self._buffered, offset + done, data[done:])
            if not done and offset // _SYNC_EVERY != (offset + len(data)) // _SYNC_EVERY:
                with self._flushing("fsync"):
                    os.fsync(self._buffered)

    def finish(self) -> None:
        with self._reporting("write", self._path):
            with self._flushing("fsync"):
                os.fsync(self._buffered)
            with self._flushing("close"):
                while self._descriptors:  # NFS and FUSE may report a full disk only now
                    descriptors.close(self._descriptors.pop())
            found = os.stat(self._path).st_size
        if found != self._size:
            raise CheckpointError(
                f"Cannot write {self._path}: the filesystem kept {found:,} bytes where {self._size:,} were written. "
                f"{USE_URL}"
            )

    def _flushing(self, call: str) -> contextlib.AbstractContextManager[None]:
        return progress.may_stall(
            f"The {call} of {self._path} has not returned. Either the storage is stalled, or it uploads the whole file "
            f"in that call, as gcsfuse and s3fs do, and needs a longer timeout. {USE_URL}"
        )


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
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        with descriptors.delaying_forks():  # a mapping keeps a file open too
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, self._buffered, offset)
            if address == _MAP_FAILED:
                return False
            failed = _libc.mincore(address, size, pages)
            _libc.munmap(address, size)
        return not failed and pages.raw.count(0) * 4 <= len(pages)
