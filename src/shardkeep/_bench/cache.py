"""Put files out of the page cache, and check that they went."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable

import msgspec

from shardkeep import _progress as progress
from shardkeep._storage import buffers
from shardkeep._storage.base import ALIGN
from shardkeep._storage.posix import reporting

_WINDOW = 1 << 30

_libc = ctypes.CDLL(None)
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]


class Eviction(msgspec.Struct):
    """Bytes of files: in all, still in memory, of unknown whereabouts, and open to direct I/O."""

    size: int = 0
    resident: int = 0
    unknown: int = 0
    direct: int = 0


def evict(paths: Iterable[str]) -> Eviction:
    found = Eviction()
    for path in paths:
        progress.tick()
        with reporting("evict", path), contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            descriptor = file.fileno()
            status = os.fstat(descriptor)
            found.size += status.st_size
            found.direct += status.st_size * _takes_direct_reads(path)
            if hasattr(os, "posix_fadvise"):
                with contextlib.suppress(OSError):
                    os.fdatasync(descriptor)  # dirty pages stay, and a copy made by another tool may have some
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            # Linux tells what is cached only to those who could write the file.
            told = status.st_uid == os.geteuid() or os.access(path, os.W_OK)
            resident = _resident(descriptor, status.st_size) if told else None
            if resident is None:
                found.unknown += status.st_size
            else:
                found.resident += resident
    return found


def _takes_direct_reads(path: str) -> bool:
    if not hasattr(os, "O_DIRECT"):
        return False
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            file.readinto(buffers.allocate(ALIGN))
    except OSError:
        return False
    return True


def _resident(descriptor: int, size: int) -> int | None:
    count = 0
    for offset in range(0, size, _WINDOW):
        length = min(_WINDOW, size - offset)
        pages = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
        try:
            with mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=offset) as mapped:
                if _libc.mincore(buffers.address_of(memoryview(mapped)), length, pages):
                    return None
        except OSError:
            return None
        count += len(pages) - pages.raw.count(0)
    return min(size, count * mmap.PAGESIZE)
