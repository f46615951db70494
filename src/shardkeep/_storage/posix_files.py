"""Large reads and writes: direct I/O where the filesystem takes it, the page cache where it does not."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError
from shardkeep._lazy import cached_property
from shardkeep._storage import concurrency, descriptors, mounts
from shardkeep._storage.base import Span, align_down
from shardkeep._storage.mounts import USE_URL
from shardkeep._storage.page_cache import PageCache

Reporting = Callable[[str, str], contextlib.AbstractContextManager[None]]

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_DIRECT_FROM = 256 << 10  # below this size, a second descriptor costs more than it saves
_SYNC_EVERY = 256 << 20  # keeps the last sync of a buffered file short, so that slow storage still shows progress
_PIECE = 1 << 20  # of a read in place: it is hashed while it is still in the CPU's cache

_libc = ctypes.CDLL(None)
if hasattr(_libc, "fallocate"):
    _libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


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

    def _open_direct(self, mode: int) -> None:
        if _O_DIRECT:
            with contextlib.suppress(OSError):
                self._direct = descriptors.open(self._path, mode | _O_DIRECT)
                self._descriptors.append(self._direct)

    @cached_property
    def _mount(self) -> mounts.Mount:
        return mounts.mount_of(self._path)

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
        self._turn = threading.Lock()
        # tmpfs takes O_DIRECT and ignores it, and reserving its space would clear every page.
        if size >= _DIRECT_FROM and not self._mount.is_memory:
            self._open_direct(os.O_WRONLY)
        if self._direct is not None and hasattr(_libc, "fallocate"):
            # Writes that extend a file are serial; writes into reserved space run side by side. Failure is harmless.
            # `os.posix_fallocate` will not do: where the call is missing, it writes to every block.
            _libc.fallocate(self._buffered, 0, 0, size)

    @property
    def threads(self) -> int:
        if self._size < _DIRECT_FROM:
            return concurrency.chosen() or 1
        if self._mount.is_memory:  # one thread writes while the others copy and hash
            return concurrency.chosen() or min(3, concurrency.for_memory())
        return concurrency.for_storage(self._mount.latency)

    def write(self, offset: int, data: memoryview) -> None:
        # The last partial page goes through the page cache. Padding would stay on s3fs, which cannot shrink a file.
        data = data[: max(0, self._size - offset)]
        pages = data[: align_down(len(data))]
        with self._reporting("write", self._path):
            done = self._try_direct(lambda descriptor: os.pwrite(descriptor, pages, offset)) if pages else 0
            if done < len(data):
                # The kernel takes buffered writes to a local file one at a time, and threads that wait there spin.
                queues = len(data) >= _DIRECT_FROM and not self._mount.is_remote
                with self._turn if queues else contextlib.nullcontext():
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
    """Reads what the page cache holds from there. With `direct`, it reads the rest past the page cache."""

    def __init__(self, path: str, size: int, reporting: Reporting, direct: bool = True) -> None:
        super().__init__(path, size, reporting, os.O_RDONLY)
        if direct and size >= _DIRECT_FROM:
            self._open_direct(os.O_RDONLY)
        self._cache = PageCache(self._buffered, size)
        self._fills_cache, self._was_cached = not direct, False

    @property
    def is_local(self) -> bool:
        return not self._mount.is_remote

    def read_into(self, offset: int, buffer: memoryview) -> int:
        needed = min(len(buffer), self._size - offset)
        done = 0
        with self._reporting("read", self._path):
            if self._direct is not None and needed > 0 and not self._cache.has(offset, needed):
                done = self._try_direct(lambda descriptor: os.preadv(descriptor, [buffer], offset))
            elif self._fills_cache and needed >= _DIRECT_FROM:
                self._cache.fill(offset, needed)
            while done < needed:
                count = os.preadv(self._buffered, [buffer[done:needed]], offset + done)
                if not count:
                    break
                done += count
        return done

    def read_in_place(self, spans: Sequence[Span]) -> Iterator[int]:
        """Only what is in memory is read in place, since a read from a device or a server may stall."""
        start, stop = spans[0][0], spans[-1][0] + len(spans[-1][1])
        with self._reporting("read", self._path):
            if self._mount.is_memory:
                read = self._read_buffered
            elif self._cache.is_readable and self._fills_cache:
                self._cache.fill(start, stop - start)
                read = self._cache.read
            # Asking first costs a tenth of the read, and a miss starts a read-ahead. So a hit vouches for the next.
            elif self._cache.is_readable and (self._was_cached or self._cache.has(start, stop - start)):
                read = self._cache.read
            else:
                return
            yield (done := 0)
            for offset, target in spans:
                for at in range(0, len(target), _PIECE):
                    piece = target[at : at + _PIECE]
                    self._was_cached = is_whole = read(offset + at, piece) == len(piece)
                    if not is_whole:
                        return
                    yield (done := done + len(piece))

    def lend(self, offset: int, size: int) -> contextlib.AbstractContextManager[memoryview | None]:
        """As `PageCache.lend`. The memory stays valid if the file is closed meanwhile."""
        return self._cache.lend(offset, min(size, self._size - offset))

    def _read_buffered(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self._buffered, [buffer], offset)
